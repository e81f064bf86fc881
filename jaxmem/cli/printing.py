"""Results as tables on stdout."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from jaxmem.demo import Demo


def _console() -> Console:
    """Without markup, so that "[2 March]" and ":smile:" in users' text are printed as they are."""
    return Console(markup=False, emoji=False, highlight=False)


def _print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> str:
        return "-" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)

    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    _console().print(title, table)


def print_demo(demo: "Demo") -> None:
    chat = [
        (day * (index == 0), turn.speaker, turn.text)
        for day, turns in groupby(demo.episode.turns, lambda turn: turn.time)
        for index, turn in enumerate(turns)
    ]
    _print_table("The chat (model-written):", ["Day", "Speaker", "Message"], chat)
    _print_table(
        "The pairs that the model extracted and wrote into its fast weights:",
        ["Question", "Answer"],
        [(note.question, note.answer) for note in demo.notes],
    )

    def marked(replies: Sequence[str]) -> list[str]:
        return [
            f"{'✓' if ok else '✗'} {r}" for r, ok in zip(replies, demo.right(replies), strict=True)
        ]

    questions = [question.text for question in demo.episode.questions]
    _print_table(
        "Its answers, with no chat and no pairs in the prompt:",
        ["Question", "Before", "After"],
        zip(questions, marked(demo.before), marked(demo.after), strict=True),
    )
    before, after = sum(demo.right(demo.before)), sum(demo.right(demo.after))
    print(
        f"Right: {before} of {len(questions)} before the write, {after} of {len(questions)} after."
    )


def _interval(scores: dict[str, Any]) -> str | None:
    return scores["f1_interval"] and "{:.1f}-{:.1f}".format(*scores["f1_interval"])


def print_results(results: dict[str, Any], out: Path) -> None:
    agents = results["agents"]
    _print_table(
        f"{results['benchmark']}, {results['model']}",
        ["Agent", "n", "F1", "95% interval", "EM", "Prompt tokens", "Seconds"],
        [
            (
                name,
                a["n"],
                a["f1"],
                _interval(a),
                a["em"],
                round(a["prompt_tokens"]),
                round(a["seconds"]),
            )
            for name, a in agents.items()
        ],
    )
    categories = next(iter(agents.values()))["categories"]
    _print_table(
        "F1 by category:",
        ["Agent", *(f"{number} {c['name']}\nn = {c['n']}" for number, c in categories.items())],
        [(name, *(c["f1"] for c in a["categories"].values())) for name, a in agents.items()],
    )
    print(f"Peak memory {results['peak_memory_bytes'] / 1e9:.1f} GB. The results are in {out}.")


def print_scores(scores: dict[str, Any]) -> None:
    rows = [
        (f"{number} {c['name']}", c["n"], c["f1"]) for number, c in scores["categories"].items()
    ]
    _print_table("", ["Category", "n", "F1"], [*rows, ("headline", scores["n"], scores["f1"])])
