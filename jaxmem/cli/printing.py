"""Results as tables on stdout."""

import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from jaxmem.store.log import label

if TYPE_CHECKING:
    from jaxmem.cli.demo import Demo
    from jaxmem.store.memory import Learned
    from jaxmem.store.recalling import Evidence
    from jaxmem.store.replies import Reply

_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)], "\ufffd")


def printable(text: str) -> str:
    """Stored text must not act on the terminal."""
    return text.replace("\r\n", "\n").translate(_CONTROLS)


def _console() -> Console:
    """Without markup, so that "[2 March]" and ":smile:" in users' text are printed as they are."""
    return Console(markup=False, emoji=False, highlight=False)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> str:
        return (
            "-"
            if value is None
            else f"{value:.1f}"
            if isinstance(value, float)
            else printable(str(value))
        )

    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, overflow="fold", no_wrap=column == "Agent")
    for row in rows:
        table.add_row(*map(cell, row))
    _console().print(title, soft_wrap=True)  # a path in it stays whole
    _console().print(table)


def print_demo(demo: "Demo") -> None:
    chat = [
        (day * (index == 0), turn.speaker, turn.text)
        for day, turns in groupby(demo.episode.turns, lambda turn: turn.time)
        for index, turn in enumerate(turns)
    ]
    print_table("The chat (model-written):", ["Day", "Speaker", "Message"], chat)
    print_table(
        "The pairs that the model extracted and wrote into its fast weights:",
        ["Question", "Answer"],
        [(note.question, note.answer) for note in demo.notes],
    )

    def marked(replies: Sequence[str]) -> list[str]:
        return [
            f"{'✓' if ok else '✗'} {r}" for r, ok in zip(replies, demo.right(replies), strict=True)
        ]

    questions = [question.text for question in demo.episode.questions]
    print_table(
        "Its answers, with no chat and no pairs in the prompt:",
        ["Question", "Before", "After"],
        zip(questions, marked(demo.before), marked(demo.after), strict=True),
    )
    before, after = sum(demo.right(demo.before)), sum(demo.right(demo.after))
    print(
        f"Right: {before} of {len(questions)} before the write, {after} of {len(questions)} after."
    )


def print_training(result: dict[str, Any], out: Path) -> None:
    if held_out := result["held_out"]:
        hidden = ("step", "seconds", "each", "change", "change_interval")
        columns = [key for key in held_out[0] if key not in hidden]
        print_table(
            "Held out:",
            ["step", *columns],
            [(line["step"], *(line[c] and f"{line[c]:.4g}" for c in columns)) for line in held_out],
        )
        if ends := (last := held_out[-1])["change_interval"]:
            print(
                f"Change in {columns[0]} since step 0: {last['change']:+.3f} "
                f"({ends[0]:+.3f} to {ends[1]:+.3f}, paired, 95%)."
            )
    skipped = f", {result['skipped']} of them skipped" * bool(result["skipped"])
    print(f"{result['step']} steps{skipped}. The results are in {out}.")


def print_sweep(summary: dict[str, Any], out: Path) -> None:
    def cell(figure: dict[str, Any] | None) -> str | None:
        if figure is None or figure["mean"] is None:
            return "not finite" if figure else None
        ends = figure["interval"]
        return f"{figure['mean']:.3f}" + (f" ({ends[0]:.3f} to {ends[1]:.3f})" if ends else "")

    print_table(
        f"Held-out {summary['metric']}: mean and 95% interval over {len(summary['seeds'])} seeds",
        ["Settings", "Last step", "Change since step 0", "Minus the first row"],
        [
            (" ".join(row["settings"]), *(cell(row[x]) for x in ("last", "change", "over_first")))
            for row in summary["rows"]
        ],
    )
    print(f"The results are in {out}.")


def _source(source: str, message: str = "") -> str:
    path, here = Path(source), Path.cwd()
    return label(str(path.relative_to(here)) if path.is_relative_to(here) else source, message)


def _fullness(memory: dict[str, Any]) -> str:
    used, capacity, evicted = memory["slots"].values()
    share = (
        f" of {capacity} ({used / capacity:.0%})" if capacity and memory["rule"] != "gated" else ""
    )
    slots = f"Slots in use: {used}{share}." * bool(capacity)
    dropped = f"{evicted} older slots were dropped; their pairs stay as notes." * bool(evicted)
    pending = f"Messages not yet flushed: {memory['pending']}." * bool(memory["pending"])
    return " ".join(filter(None, [slots, dropped, pending]))


def print_learned(learned: Sequence["Learned"], memory: dict[str, Any]) -> None:
    for source, outcome, pairs in learned:
        print(f"{_source(source)}: {outcome}, {pairs} pair{'s' * (pairs != 1)}")
    if fullness := _fullness(memory):
        print(fullness)


def print_evidence(evidence: Iterable["Evidence"]) -> None:
    for text, source, id_ in evidence:
        print(printable(f"  from {_source(source, id_)}: {text}").replace("\n", "\n    "))


def print_reply(reply: "Reply", *, with_question: bool) -> None:
    print(printable(f"> {reply.question}\n" * with_question + reply.answer))
    print_evidence(reply.evidence)
    sys.stdout.flush()


def print_memory(memory: dict[str, Any]) -> None:
    revision = f" at {memory['revision'][:8]}" * bool(memory["revision"])
    print_table(
        f"{memory['model']}{revision}, written with {memory['rule']}",
        ["Source", "Messages", "Pairs"],
        [(_source(s["source"]), s["messages"], s["pairs"]) for s in memory["sources"]],
    )
    print_table(
        "",
        ["Question", "Answer", "Id", "From"],
        [
            (p["question"], p["answer"], p["pair_id"], _source(p["source"], p["id"]))
            for p in memory["pairs"]
        ],
    )
    with_pairs = {(pair["source"], pair["id"]) for pair in memory["pairs"]}
    texts = *memory["messages"], *memory["passages"]
    if others := [x for x in texts if (x["source"], x["id"]) not in with_pairs]:
        rows = [(shorten(x["content"], 80), _source(x["source"], x["id"])) for x in others]
        print_table("", ["Text without pairs", "From"], rows)
    print(f"Pairs in the memory: {len(memory['pairs'])}. {_fullness(memory)}".strip())
