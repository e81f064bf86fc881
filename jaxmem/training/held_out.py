"""Scores on the held-out examples, and how they have changed since the run began."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxmem.data.progress import Report
from jaxmem.evaluation.scoring import bootstrap_interval
from jaxmem.models.processes import from_all, from_leader, my_share
from jaxmem.training.logs import MetricsLog
from jaxmem.training.objective import Arrays, Objective


class HeldOut:
    """Evaluates on the held-out examples, and logs the scores."""

    def __init__(
        self, objective: Objective, examples: Sequence[Any], key: Array, log: MetricsLog
    ) -> None:
        self._objective, self._examples, self._key, self._log = objective, examples, key, log
        self._began = time.monotonic() - (log.lines[-1]["seconds"] if log.lines else 0)

    def evaluate(
        self, step: int, arrays: Arrays, report: Report, stopped: Callable[[], bool]
    ) -> None:
        """Adds a line to the log, unless it has one for this step or the run is stopped."""
        lines, headline, count = self._log.lines, self._objective.headline, len(self._examples)
        if not count or from_leader(lambda: bool(lines) and lines[-1]["step"] == step):
            return

        def assessed() -> Iterator[Any]:
            results = self._objective.assess(arrays, self._examples, self._key)
            for number in range(mine := len(my_share(count))):
                report(f"evaluating step {step}", number, mine)
                yield None if stopped() else next(results)

        if None in (each := from_all(assessed)[:count]):
            return
        means = {name: _mean([row[name] for row in each]) for name in (headline, *each[0])}
        scores = np.array([row[headline] for row in each], float)
        changes = scores - (np.array(lines[0]["each"], float) if lines else scores)
        changes = changes[~np.isnan(changes)]
        percents = bootstrap_interval(changes.tolist()) if lines else None
        self._log.add(
            step,
            means
            | {
                "change": _mean(changes.tolist()),
                "change_interval": percents and [end / 100 for end in percents],
                "seconds": time.monotonic() - self._began,
                "each": scores.tolist(),
            },
        )


def _mean(values: Sequence[float | None]) -> float | None:
    """None is a value that could not be measured, as when a judge fails."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
