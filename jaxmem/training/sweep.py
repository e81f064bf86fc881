"""`sweep`: a training run for each combination of settings and each seed, and their summary."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from jaxmem.data.files import digest, write_text
from jaxmem.data.progress import Report, silent, within
from jaxmem.errors import require
from jaxmem.settings import override
from jaxmem.training.config import Training
from jaxmem.training.trainer import train

FORMAT = 1


def over_seeds(values: Sequence[float] | np.ndarray) -> dict[str, Any]:
    """The mean, with Student's 95% interval. A seed that is not finite leaves neither."""
    x = np.array(values, float)
    if not np.isfinite(x).all():
        return {"mean": None, "interval": None}
    if len(x) < 2:
        return {"mean": x.mean(), "interval": None}
    half = stats.t.ppf(0.975, len(x) - 1) * x.std(ddof=1) / math.sqrt(len(x))
    return {"mean": x.mean(), "interval": [x.mean() - half, x.mean() + half]}


def _folder_name(changes: Sequence[str]) -> str:
    label = ",".join(changes) or "base"
    name = re.sub(r"[^\w+=.,-]", "_", label)[:100]
    return name + f"-{digest(label)[:6]}" * (name != label)


def sweep(
    config: Training,
    out: str | Path,
    over: Mapping[str, Sequence[Any]],
    *,
    seeds: Sequence[int] = (0, 1, 2),
    report: Report = silent,
) -> dict[str, Any]:
    """Trains every combination of some settings under every seed. It resumes from `out`.

    Args:
        config: what all runs share. It needs held-out examples.
        out: the folder for `sweep.json`, and for a folder of each run.
        over: the values to try for each key. A string is read as it is after `--set KEY=`.
        seeds: each combination is trained once with each.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        The contents of `sweep.json`: the held-out `metric`, the `seeds`, and in `rows` each
            combination's `settings`, its last value for `each` seed, and the `mean` and `interval`
            of that `last` value, of its `change` since step 0, and of its lead `over_first` row.
    """
    out = Path(out).expanduser()
    require(0 < len(seeds) == len(set(seeds)), "Give one seed or more, and each only once.")
    require("seed" not in over, "Give the seeds as --seeds.")
    require(
        not config.checkpoints, "Each run of a sweep keeps its own checkpoints. Leave that out."
    )
    choices = [_assignments(key, values) for key, values in over.items()]
    # All of them first, so that a wrong value costs no training.
    grid = {changes: override(config, changes) for changes in product(*choices)}
    runs = {(c, seed): override(x, [f"seed={seed}"]) for c, x in grid.items() for seed in seeds}
    for x in grid.values():
        require(x.objective == config.objective, "A sweep compares runs of one objective.")
        generated = x.objective in ("meta", "grpo") and not x.data.train
        require(
            bool(
                generated or x.data.held_out or x.data.held_out_settings or x.data.held_out_episodes
            ),
            "A sweep compares held-out scores. Set data.held_out.",
        )

    metric, scores = "reward" if config.objective == "grpo" else "loss", []
    for number, ((changes, seed), run) in enumerate(runs.items(), 1):
        folder = out / _folder_name(changes) / f"seed={seed}"
        lines = train(run, folder, report=within(f"run {number} of {len(runs)}", report))[
            "held_out"
        ]
        require(bool(lines), "A sweep compares held-out scores. Set data.held_out.")
        scores.append((lines[0][metric], lines[-1][metric]))
    first, last = np.array(scores, float).T.reshape(2, len(grid), len(seeds))

    rows = [
        {
            "settings": list(changes),
            "each": [x if math.isfinite(x) else None for x in last[n]],
            "last": over_seeds(last[n]),
            "change": over_seeds(last[n] - first[n]),
            "over_first": over_seeds(last[n] - last[0]) if n else None,
        }
        for n, changes in enumerate(grid)
    ]
    summary = {"format": FORMAT, "metric": metric, "seeds": list(seeds), "rows": rows}
    write_text(out / "sweep.json", text := json.dumps(summary, indent=2) + "\n")
    return json.loads(text)


def _assignments(key: str, values: Sequence[Any]) -> list[str]:
    require(bool(values) and not isinstance(values, str), f"Give a list of values for {key}.")
    return [f"{key}={x if isinstance(x, str) else json.dumps(x)}" for x in values]
