"""Progress on stderr: a live bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 5

Report = Callable[[str, int, int], None]
"""Told the stage that is running, and how many of its parts are done, of how many."""


def silent(stage: str, done: int, total: int) -> None:
    """Shows nothing."""


def within(name: str, report: Report) -> Report:
    return lambda stage, done, total: report(f"{name}: {stage}", done, total)


def _as_lines() -> Report:
    """Every new stage gets a line, but a stage's count only now and then."""
    start, shown, due = time.monotonic(), "", 0.0

    def line(stage: str, done: int, total: int) -> None:
        nonlocal shown, due
        if (seconds := time.monotonic() - start) >= due or stage != shown:
            count = f" {done}/{total}" if total > 1 else ""
            print(f"[{seconds:5.0f} s] {stage}{count}", file=sys.stderr)
            shown, due = stage, seconds + _SECONDS_BETWEEN_LINES

    return line


@contextmanager
def show_progress() -> Iterator[Report]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _as_lines()
        return

    label = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), label, BarColumn(), TimeElapsedColumn()
    shared = sys.stdout.isatty()  # or results that are piped would go to the terminal
    with Progress(*columns, console=console, transient=True, redirect_stdout=shared) as progress:
        task = progress.add_task("starting")
        # A finished task would stop the clock, so the bar always stays just short of full.
        yield lambda stage, done, total: progress.update(
            task, description=stage, completed=done, total=total + 1e-3
        )
