"""`bench`: the speed of this device on jaxmem's work, with random weights."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxmem.data.files import write_bytes
from jaxmem.data.progress import Report, silent
from jaxmem.errors import require, unknown
from jaxmem.evaluation.settings import Settings
from jaxmem.hardware import model_cases
from jaxmem.hardware.bank_cases import SLOTS, bank_cases
from jaxmem.hardware.ceilings import Ceilings, measure_ceilings, plot_roofline
from jaxmem.hardware.delta_cases import delta_cases
from jaxmem.hardware.kernel_cases import kernel_cases
from jaxmem.hardware.shapes import named_shape
from jaxmem.hardware.timing import measure
from jaxmem.models.checkpoint import resolve_dtype
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import random_model
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.models.toy import write_toy_tokenizer
from jaxmem.rollout.agents import seed_key
from jaxmem_kernels.choice import Problem, candidates, remember
from jaxmem_kernels.tuning import fastest

_OF_MODELS = {
    "write": model_cases.write_cases,
    "prefill": model_cases.prefill_cases,
    "decode": model_cases.decode_cases,
    "rollout": model_cases.rollout_cases,
}
_SUITES = ("all", "kernels", "read", "delta", *_OF_MODELS)
_PICTURES = (".png", ".svg", ".pdf")
Row = dict[str, Any]


def bench(
    suite: str = "all",
    *,
    shape: str = "smollm2-135m",
    settings: Settings = model_cases.BENCH_SETTINGS,
    implementation: str = "auto",
    tune: bool = False,
    repeats: int = 5,
    plot: str | Path | None = None,
    seed: int = 0,
    report: Report = silent,
) -> list[Row]:
    """Times `kernels`, `read`, `delta`, `write`, `prefill`, `decode`, `rollout` or `all`.

    Args:
        suite: one of those.
        shape: the model whose sizes are used with random weights, such as `qwen3-4b`.
        settings: of the write rules and the episodes.
        implementation: of the kernels in a model. The first three suites try all.
        tune: replace what `auto` chose at first use by the fastest in each of their cases.
        repeats: timed runs of each case.
        plot: a `.png`, `.svg` or `.pdf` file for the roofline.
        seed: seeds the weights.
        report: is told of progress.

    Returns:
        A row for each case and implementation: its `seconds`, its `error` against a reference,
        any `failure`, and its `share_of_ceiling`.
    """
    if suite not in _SUITES:
        raise unknown("suite", suite, _SUITES)
    if implementation not in (runnable := ["auto", *candidates(), *candidates("attention")[1:]]):
        raise unknown("implementation for this device", implementation, runnable)
    require(settings.dtype != "int8", "bench measures float32 and bfloat16, and not int8.")
    require(repeats > 0, "repeats must be 1 or more.")
    require(
        not (tune and suite in _OF_MODELS),
        "Only `kernels`, `read` and `delta` can tune.",
    )
    if plot is not None:
        require(Path(plot).suffix in _PICTURES, f"{plot} must end in {' or '.join(_PICTURES)}.")
        write_bytes(trial := Path(plot).with_suffix(".trial"), b"")  # now, and not after the work
        trial.unlink()
    config, dtype, key = named_shape(shape), resolve_dtype(settings.dtype), seed_key(seed)

    report("measuring the ceilings", 0, 1)
    ceilings = measure_ceilings(dtype)
    rows: list[Row] = []
    if suite in ("all", "kernels"):
        rows += _kernel_rows(config, settings, key, repeats, tune, report)
    if suite in ("all", "read"):
        rows += _read_rows(shape, key, repeats, tune, report)
    if suite in ("all", "delta"):
        rows += _delta_rows(shape, seed, repeats, tune, report)
    if suite in ("all", *_OF_MODELS):
        report("making the model", 0, 1)
        model = random_model(config, key, dtype, scan_layers=jax.default_backend() != "cpu")
        tokenizer = word_tokenizer(settings)
        for name, cases in _OF_MODELS.items():
            for case in cases(model, tokenizer, settings, key) if suite in ("all", name) else ():
                report(case.name, 0, 1)
                rows.append(measure(case, implementation, repeats))
    # A shared machine's speed drifts, so each ceiling is the better of two.
    ceilings = Ceilings(*map(max, ceilings, measure_ceilings(dtype)))
    rows = [row | {"shape": shape, "dtype": dtype.name} | ceilings.against(row) for row in rows]
    if plot is not None:
        plot_roofline(Path(plot), rows, ceilings)
    return rows


def _kernel_rows(
    config: DecoderConfig,
    settings: Settings,
    key: jax.Array,
    repeats: int,
    tune: bool,
    report: Report,
) -> Iterator[Row]:
    measured = {}
    for problem, case in kernel_cases(config, settings, resolve_dtype(settings.dtype), key):
        report(case.name, 0, 1)
        measured[problem] = [measure(case, name, repeats) for name in candidates()]
        yield from measured[problem]
    if tune:
        remember({problem: _winner(_with_gradient(problem, measured)) for problem in measured})


def _read_rows(
    shape: str, key: jax.Array, repeats: int, tune: bool, report: Report
) -> Iterator[Row]:
    for problem, case in bank_cases(SLOTS[:1] if shape == "tiny" else SLOTS, key):
        report(case.name, 0, 1)
        yield from (rows := [measure(case, name, repeats) for name in candidates("nearest")])
        if tune:
            remember({problem: _winner(rows)})


def _delta_rows(shape: str, seed: int, repeats: int, tune: bool, report: Report) -> list[Row]:
    """The named shapes have no such heads, so all but the tiny one get Qwen3-Next's."""
    problem, chunked, naive, probe = delta_cases(*((2, 16) if shape == "tiny" else (32, 128)), seed)
    report(chunked.name, 0, 1)
    rows = [measure(chunked, name, repeats) for name in candidates("delta")]
    if tune:
        remember({problem: _winner(rows)})
    report(naive.name, 0, 1)
    rows.append(measure(naive, "xla", repeats))
    report(probe.name, 0, 1)
    return rows + [measure(probe, name, repeats) for name in candidates("delta")]


def _with_gradient(problem: Problem, measured: dict[Problem, list[Row]]) -> list[Row]:
    """A projection's backward pass runs the update, by the same implementation."""
    updates = (rows for p, rows in measured.items() if p[:-1] == ("update", *problem[1:-1]))
    backward = next(updates, []) if problem.operation == "projection" else []
    return measured[problem] + backward


def _winner(rows: list[Row]) -> str:
    """By the sum of its rows."""
    seconds: dict[str, float] = defaultdict(float)
    for row in rows:
        seconds[row["implementation"]] += row["seconds"] or math.inf
    return fastest(seconds)


def word_tokenizer(settings: Settings) -> Tokenizer:
    """A token for each word that a case uses, so texts are about as long as for a real model."""
    turns, extract = model_cases.bench_turns(), settings.prompts.extract
    texts = [f"{turn.text} {' '.join(turn.pair or ())}" for turn in turns]
    texts += [extract.system, *(" ".join(example) for example in extract.examples)]
    with tempfile.TemporaryDirectory() as folder:
        write_toy_tokenizer(Path(folder), texts)
        return load_tokenizer(folder)
