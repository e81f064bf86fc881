"""The commands on a stored memory."""

import json as json_module
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from jaxmem.cli.options import Assignments, Extractor, with_extractor
from jaxmem.errors import require

if TYPE_CHECKING:
    from jaxmem.store.memory import Memory

Folder = Annotated[Path, tyro.conf.arg(metavar="DIR", help="The memory's folder.")]
Model = Annotated[
    str | None, tyro.conf.arg(help="A Hugging Face id or a folder. Without it, the memory's own.")
]
_STDIN = Path("-")
Rule = Literal["gated", "graft", "ridge", "sgd"]  # `RuleName`, whose module is slow to import
Seed = Annotated[
    int | None, tyro.conf.arg(help="Seeds all sampling. Without it, the memory's own.")
]


@contextmanager
def _opened(
    folder: Path, model: str | None, settings: Sequence[str], seed: int | None, *, new: bool = False
) -> Iterator["Memory"]:
    from jaxmem.store.folder import MemoryFolder

    place = MemoryFolder(folder.expanduser())
    if not (new and place.is_new()):
        place.read()  # now, so that a mistake is told before JAX is imported

    from jaxmem.data.cache import keep_compilations
    from jaxmem.data.progress import show_progress
    from jaxmem.store.memory import Memory

    keep_compilations()
    with show_progress() as report:
        report("loading the model", 0, 1)
        yield Memory.open(folder, model, settings=settings, seed=seed, report=report)


def _print_json(value: Any) -> None:
    print(json_module.dumps(value))


def learn(
    files: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="FILE")] = (),
    /,
    *,
    memory: Folder,
    text: str | None = None,
    model: Model = None,
    rule: Rule | None = None,
    extractor: Extractor = None,
    dry_run: bool = False,
    seed: Seed = None,
    set: Assignments = (),
) -> None:
    """Add documents, chats and question-answer pairs to a memory. Run it again to resume.

    Args:
        files: Text, Markdown, HTML, DOCX, PDF, JSON, CSV or TSV; a folder of them; or - for stdin.
        text: A text to learn, in place of a file.
        rule: The write rule of a new memory. Without it, gated.
        dry_run: Print what the files hold as JSON Lines, and load no model.
    """
    from jaxmem.data.files import decode
    from jaxmem.data.user_files import LARGEST_MEGABYTES, read_files, read_string
    from jaxmem.store.log import source_of, text_source

    require(bool(files) or text is not None, "Name at least one file to learn, or give --text.")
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

    settings = [*with_extractor(set, extractor), *[f"rule={rule}"] * bool(rule)]
    with _opened(memory, model, settings, seed, new=True) as opened:
        learned = opened.learn_records(sources)
    print_learned(learned, opened.show())


def ask(
    question: Annotated[str | None, tyro.conf.arg(metavar="QUESTION")] = None,
    /,
    *,
    memory: Folder,
    questions: Path | None = None,
    agent: Literal["hybrid", "weights", "text", "notes", "retrieval", "none"] = "hybrid",
    json: bool = False,
    model: Model = None,
    seed: Seed = None,
    set: Assignments = (),
) -> None:
    """Answer from a memory, and show the evidence.

    Args:
        questions: A file with a question on each line.
        agent: weights answers from the fast weights alone, and hybrid adds retrieved text.
        json: Print a line of JSON for each question.
    """
    from jaxmem.cli.printing import print_reply
    from jaxmem.data.user_files import read_questions

    require((question is None) != (questions is None), "Give either a question or --questions.")
    asked = read_questions(questions) if questions else [question or ""]
    with _opened(memory, model, set, None) as opened:
        replies = opened.ask(asked, agent=agent, seed=seed)
    for reply in replies:
        if json:
            _print_json(reply._asdict() | {"evidence": [e._asdict() for e in reply.evidence]})
        else:
            print_reply(reply, with_question=questions is not None)


def show(memory: Folder, json: bool = False) -> None:
    """List a memory's sources and pairs, and how full it is.

    Args:
        json: Print one JSON object.
    """
    from jaxmem.cli.printing import print_memory
    from jaxmem.store.folder import MemoryFolder
    from jaxmem.store.log import summarise

    (_print_json if json else print_memory)(summarise(MemoryFolder(memory.expanduser()).read()))


def forget(
    source: Annotated[str, tyro.conf.arg(metavar="SOURCE")],
    /,
    memory: Folder,
    model: Model = None,
    seed: Seed = None,
    set: Assignments = (),
) -> None:
    """Remove a source or a message from the notes and from the weights.

    Args:
        source: A file or a folder that was learned, or FILE#ID for one message. show lists both.
    """
    with _opened(memory, model, set, seed) as opened:
        forgotten = opened.forget(source)
    print(f"Forgot {forgotten}.")


def rewrite(memory: Folder, rule: Rule = "gated", model: Model = None) -> None:
    """Write a memory's pairs again with another rule, without extracting them again.

    Args:
        rule: The new write rule.
    """
    with _opened(memory, model, (), None) as opened:
        opened.rewrite(rule)
    print(f"{len(opened.show()['pairs'])} pairs are now written with {rule}.")


def export(
    memory: Folder,
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")],
    max_rank: int | None = None,
    model: Model = None,
    seed: Seed = None,
    set: Assignments = (),
) -> None:
    """Write a memory's fast weights as a PEFT adapter.

    Args:
        out: The folder for the adapter.
        max_rank: Compress the adapter to this rank, and report the recall that is lost.
    """
    with _opened(memory, model, set, seed) as opened:
        rank, asked, before, after, unrelated, unchanged = opened.export(out, max_rank=max_rank)
    print(f"An adapter of rank {rank} is in {out}. It recalls {after} of {asked} pairs as written.")
    if max_rank is not None or before != after:
        print(f"The memory recalls {before}: {(before - after) / asked:.0%} of them are lost.")
    print(f"It leaves the replies to {unchanged} of {unrelated} unrelated questions unchanged.")
