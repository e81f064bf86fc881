"""The commands on a stored memory."""

import json as json_module
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from jaxmem.cli.options import Assignments, Extractor, Rule, with_extractor, with_rule
from jaxmem.errors import require

if TYPE_CHECKING:
    from jaxmem.store.folder import MemoryFolder
    from jaxmem.store.memory import Memory
    from jaxmem.store.recalling import Evidence

Folder = Annotated[Path, tyro.conf.arg(metavar="DIR", help="The memory's folder.")]
Model = Annotated[
    str | None, tyro.conf.arg(help="A Hugging Face id or a folder. Without it, the memory's own.")
]
_STDIN = Path("-")
_LARGEST_RANK = 512  # `peft.LARGEST_RANK`, whose module is slow to import
Seed = Annotated[
    int | None, tyro.conf.arg(help="Seeds all sampling. Without it, the memory's own.")
]


Agent = Annotated[
    Literal["hybrid", "weights", "text", "notes", "retrieval", "none"],
    tyro.conf.arg(
        help="weights answers from the fast weights alone, and hybrid adds retrieved text."
    ),
]
User = Annotated[
    str | None,
    tyro.conf.arg(metavar="NAME", help="Use this user's memory under the folder, as serve does."),
]


def _folder(memory: Path, user: str | None) -> "MemoryFolder":
    from jaxmem.store.folder import MemoryFolder

    root = MemoryFolder(memory.expanduser())
    if user is not None:
        require(not root.of_user(user).is_new(), f"{memory} has no memory of the user {user!r}.")
    return root if user is None else root.of_user(user)


def _own_rule(memory: Path, user: str | None, settings: Sequence[str]) -> list[str]:
    """The settings that name a memory's custom rule, without which it does not open."""
    with _folder(memory, user).reading() as db:
        rule = db.header().settings.get("rule", "")
    return [x for x in settings if ":" in rule and x == f"rule={rule}"]


@contextmanager
def opened_memory(
    folder: Path,
    model: str | None,
    settings: Sequence[str],
    seed: int | None = None,
    *,
    user: str | None = None,
    new: bool = False,
) -> Iterator["Memory"]:
    if not new:
        _folder(
            folder, user
        ).require_memory()  # now, so that a mistake is told before JAX is imported

    from jaxmem.data.cache import keep_compilations
    from jaxmem.data.progress import show_progress
    from jaxmem.store.memory import Memory

    keep_compilations()
    with show_progress() as report:
        report("loading the model", 0, 1)
        if user is not None:
            own = settings if _folder(folder, None).is_new() else _own_rule(folder, None, settings)
            folder = Memory.open(folder, model, settings=own).user(user).opened.folder.path
        yield Memory.open(folder, model, settings=settings, seed=seed, report=report)


def _refuse(settings: Sequence[str], start: str | tuple[str, ...], command: str) -> None:
    for key in (x.partition("=")[0].strip() for x in settings):
        require(not key.startswith(start), f"{key} would have no effect on {command}.")


def confirmed(found: Sequence["Evidence"], yes: bool = False) -> bool:
    """Shows what would be forgotten, and asks."""
    from jaxmem.cli.printing import print_evidence

    print_evidence(found)
    return yes or agrees(f"Forget {'this' if len(found) == 1 else f'these {len(found)}'}?")


def agrees(question: str) -> bool:
    with suppress(EOFError):
        if input(f"{question} [y/N] ").strip().lower() in ("y", "yes"):
            return True
    print("Nothing was forgotten.")
    return False


def _print_json(value: Any) -> None:
    print(json_module.dumps(value), flush=True)


def learn(
    files: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="FILE")] = (),
    /,
    *,
    memory: Folder,
    text: str | None = None,
    user: User = None,
    model: Model = None,
    rule: Rule = None,
    extractor: Extractor = None,
    dry_run: bool = False,
    seed: Seed = None,
    set: Assignments = (),
) -> None:
    """Add documents, chats and question-answer pairs to a memory. Run it again to resume.

    Args:
        files: Text, Markdown, HTML, DOCX, PDF, JSON, CSV or TSV; a folder of them; or - for stdin.
        text: A text to learn, in place of a file.
        dry_run: Print what the files hold as JSON Lines, and load no model.
    """
    from jaxmem.data.files import decode
    from jaxmem.data.user_files import LARGEST_MEGABYTES, read_files, read_string
    from jaxmem.store.log import source_of, text_source

    require(bool(files) or text is not None, "Name at least one file to learn, or give --text.")
    _refuse(set, "answering.", "learn")
    read = read_files(file for file in files if file != _STDIN)  # so a bad one starts no memory
    texts = [] if text is None else [read_string(text, "--text")]
    if _STDIN in files:
        data = sys.stdin.buffer.read(LARGEST_MEGABYTES * 10**6 + 1)
        texts.append(read_string(decode(Path("stdin"), data), "stdin"))
    sources = {str(file) if dry_run else source_of(file): found for file, found in read.items()}
    sources |= {text_source(records): records for records in texts}
    if dry_run:
        for source, records in sources.items():
            for record in records:
                fields = dict(zip(record._fields[:2], record, strict=False))
                kind = type(record).__name__.lower().removeprefix("detailed").removeprefix("table")
                _print_json({"source": source, "kind": kind} | fields)
        return

    from jaxmem.cli.printing import print_learned
    from jaxmem.store.database import fullness

    settings = with_rule(with_extractor(set, extractor), rule)
    with opened_memory(memory, model, settings, seed, user=user, new=True) as opened:
        learned = opened.learn_records(sources)
    with opened.opened.reading() as db:
        print_learned(learned, fullness(db))


def ask(
    question: Annotated[str | None, tyro.conf.arg(metavar="QUESTION")] = None,
    /,
    *,
    memory: Folder,
    questions: Path | None = None,
    user: User = None,
    agent: Agent = "hybrid",
    json: bool = False,
    model: Model = None,
    seed: Seed = None,
    set: Assignments = (),
) -> None:
    """Answer from a memory, and show the evidence.

    Args:
        questions: A file with a question on each line.
        json: Print a line of JSON for each question.
    """
    from jaxmem.cli.printing import print_reply
    from jaxmem.data.user_files import read_questions

    require((question is None) != (questions is None), "Give either a question or --questions.")
    asked = read_questions(questions) if questions else [question or ""]
    _refuse(set, "extractor.", "ask")
    with opened_memory(memory, model, set, user=user) as opened:
        for reply in opened.ask_each(asked, agent=agent, seed=seed):
            if json:
                _print_json(reply._asdict() | {"evidence": [e._asdict() for e in reply.evidence]})
            else:
                print_reply(reply, with_question=questions is not None)


def show(memory: Folder, user: User = None, json: bool = False) -> None:
    """List a memory's sources, pairs and ids, and how full it is.

    Args:
        json: Print one JSON object.
    """
    from jaxmem.cli.printing import print_memory
    from jaxmem.store.database import summarise

    with _folder(memory, user).reading() as db:
        summary = summarise(db)
    (_print_json if json else print_memory)(summary)


def forget(
    source: Annotated[str | None, tyro.conf.arg(metavar="SOURCE")] = None,
    /,
    *,
    memory: Folder,
    about: Annotated[str | None, tyro.conf.arg(metavar="TEXT")] = None,
    yes: bool = False,
    user: User = None,
    model: Model = None,
    seed: Seed = None,
    set: Assignments = (),
) -> None:
    """Remove a source, a message, a passage or a pair from the notes and from the weights.

    Args:
        source: A file or a folder that was learned, or an ID or FILE#ID. show lists them.
        about: Show all that has every word of this text, and ask whether to forget it.
        yes: Do not ask.
    """
    require((source is None) != (about is None), "Give either a source or --about.")
    _refuse(set, ("answering.", "extractor."), "forget")
    with opened_memory(memory, model, set, seed, user=user) as opened:
        found = opened.about(about) if about is not None else []
    require(bool(found) or about is None, f"Nothing in the memory has every word of {about!r}.")
    if about is None or confirmed(found, yes):
        from jaxmem.data.progress import show_progress

        with show_progress() as report:
            names: list[Any] = found or [source]
            forgotten = opened.with_report(report).forget(*names)
        print(f"Forgot {forgotten}.")


def rewrite(
    memory: Folder,
    rule: str = "gated",
    user: User = None,
    model: Model = None,
    set: Assignments = (),
) -> None:
    """Write a memory's pairs again with another rule, without extracting them again.

    Args:
        rule: The new write rule: gated, graft, ridge, sgd, or your own as module:Name.
    """
    _folder(memory, user).require_memory()
    present = _own_rule(memory, user, with_rule(set, rule))
    with opened_memory(memory, model, present, user=user) as opened:
        opened.rewrite(rule, [x for x in set if x not in present])
    print(f"{len(opened.show()['pairs'])} pairs are now written with {rule}.")


def export(
    memory: Folder,
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")],
    max_rank: int = _LARGEST_RANK,
    user: User = None,
    model: Model = None,
    seed: Seed = None,
    set: Assignments = (),
) -> None:
    """Write a memory's fast weights as a PEFT adapter.

    Args:
        out: The folder for the adapter.
        max_rank: Compress the adapter to this rank, and report the recall that is lost.
    """
    _refuse(set, ("answering.", "extractor."), "export")
    with _folder(memory, user).reading() as db:
        gated = db.header().settings["rule"] == "gated"
    own = [x for x in set if gated and x.strip().startswith("graft.")]
    with opened_memory(memory, model, [x for x in set if x not in own], seed, user=user) as opened:
        exported = opened.export(out, max_rank=max_rank, settings=own)
    rank, asked, before, after, unrelated, unchanged = exported
    print(f"An adapter of rank {rank} is in {out}. It recalls {after} of {asked} pairs as written.")
    if max_rank != _LARGEST_RANK or before != after:
        print(f"The memory recalls {before}: {(before - after) / asked:.0%} of them are lost.")
    print(f"It leaves the replies to {unchanged} of {unrelated} unrelated questions unchanged.")
