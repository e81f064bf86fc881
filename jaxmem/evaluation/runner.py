"""`evaluate`: agents on a benchmark, from its data file to a folder of results."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax

from jaxmem.data.files import exclusively
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.data.progress import Report, silent
from jaxmem.errors import InputError
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.estimate import estimate
from jaxmem.evaluation.experiment import settings_for
from jaxmem.evaluation.judge import Judge
from jaxmem.evaluation.parts import Part, run_parts
from jaxmem.evaluation.plan import MAY_CHANGE, Plan, make_plan
from jaxmem.evaluation.run_folder import RunFolder
from jaxmem.evaluation.scoring import judged_rows, standings
from jaxmem.evaluation.settings import Settings
from jaxmem.models.mesh import make_mesh
from jaxmem.models.processes import as_one_run, from_all, from_leader
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.upgrades import as_begun

_TOTALS = ("seconds", "pairs", "rejected_writes", "evicted_slots")
_TRIED_AGAIN = ("failed", "judge_failures", "simulator_failures")
_log = logging.getLogger(__name__)


def evaluate(
    benchmark: str | Benchmark,
    out: str | Path,
    *,
    data: str | Path | None = None,
    model: str | Path = DEFAULT_MODEL,
    agents: Sequence[str | Agent] = ("hybrid",),
    control: bool = False,
    limit: int | None = None,
    max_questions: int | None = None,
    settings: Settings | Sequence[str] = (),
    seed: int = 0,
    dry_run: bool = False,
    report: Report = silent,
) -> dict[str, Any]:
    """Runs agents on a benchmark and scores their answers.

    Called again with the same arguments, it resumes an interrupted run and retries what failed.

    Args:
        benchmark: a name, `module:factory` or a `Benchmark`.
        out: the folder for `results.json`, `predictions.jsonl` and `report.html`.
        data: the benchmark's file. Without it, the file is downloaded.
        model: a Hugging Face id or a checkpoint folder.
        agents: each an `Agent`, or `[LABEL=]NAME[-control][+KEY=VALUE]...`.
        control: run every agent again with a memory of unrelated text.
        limit: run only this many episodes, from the start.
        max_questions: sample this many questions from each episode.
        settings: `KEY=VALUE` strings change the benchmark's defaults; a `Settings` replaces them.
        seed: seeds all sampling, of questions too.
        dry_run: load no weights and write no results, but estimate the time and the memory.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        The contents of `results.json`, with the keys `format`, `benchmark`, `model`, `data`,
            `config`, `versions`, `official`, `caveat`, `failures`, `device`, `peak_memory_bytes`,
            `judge_agreement` and `agents`. That maps each label to its scores in percent (`f1`,
            `em`, `judged`), their intervals, its costs, and its paired differences (`over`). A dry
            run gives `benchmark`, `model`, `episodes`, `questions`, `agents`, `seconds`, `device`
            and `device_bytes`.
    """
    headers = RunFolder(Path(out).expanduser()).headers
    settings = as_begun(settings_for(find_benchmark(benchmark), settings), *headers)
    plan = make_plan(
        benchmark,
        data=data,
        model=model,
        agents=agents,
        control=control,
        limit=limit,
        max_questions=max_questions,
        settings=settings,
        seed=seed,
        report=report,
    )
    if dry_run:
        return estimate(plan)
    make_mesh(plan.settings.mesh)  # so that a wrong one starts no run
    with as_one_run(Path(out).expanduser()) as path, ExitStack() as stack:
        folder, header = RunFolder(path), plan.header()
        if (finished := from_all(lambda: [folder.open(header, MAY_CHANGE)])[0]) is not None:
            _log.warning("%s is finished: these are its stored results.", out)
            return finished
        if plan.benchmark.official == "judged" and not plan.settings.judge.model:
            message = "No judge.model is set, so the official score must wait for `jaxmem compare`."
            _log.warning(message)
        from_leader(lambda: stack.enter_context(exclusively(folder.scratch)))
        try:
            agreement = from_leader(
                lambda: plan.benchmark.check_judge(plan.settings, model, report)
            )
            parts = run_parts(plan, header["config"]["model_sha256"], folder.scratch, report)
            if all("error" in part for part in parts):
                raise InputError(f"No episode could be run. {parts[0]['error']}")
        except BaseException:
            folder.abandon_if_unused()
            raise
        header |= {"judge_agreement": agreement}
        results = from_leader(lambda: _finish(plan, folder, header, parts, report))
        stack.close()
        if not any(one[name] for one in results["agents"].values() for name in _TRIED_AGAIN):
            shutil.rmtree(folder.scratch)
    return results


def _finish(
    plan: Plan, folder: RunFolder, header: dict[str, Any], parts: Sequence[Part], report: Report
) -> dict[str, Any]:
    rows = [row for part in parts for row in part["predictions"]]
    if plan.settings.judge.model and not plan.benchmark.converses:
        judge = Judge(plan.settings.judge, folder.scratch / "verdicts")
        questions = {q.id: q for episode in plan.episodes for q in episode.questions}
        rows = judged_rows(plan.benchmark, rows, questions, judge, report)
    if (export := plan.benchmark.export) and plan.request.data:
        for label in (spec.label for spec in plan.specs):
            mine = {row["id"]: row["prediction"] for row in rows if row["agent"] == label}
            folder.export(label, *export(mine, plan.request.data))
    return folder.finish(header | _results(plan, parts, rows), rows)


def _results(plan: Plan, parts: Sequence[Part], rows: list[dict[str, Any]]) -> dict[str, Any]:
    agents = standings(plan.benchmark, rows)
    for label, agent in agents.items():
        mine = [part for part in parts if part["agent"] == label and "error" not in part]
        agent |= {total: sum(part[total] for part in mine) for total in _TOTALS}
        agent["peak_memory_bytes"] = max((part["peak_memory_bytes"] for part in mine), default=0)
    failures = [
        {"episode": e.id, "agent": None, "error": e.error} for e in plan.episodes if e.error
    ]
    failures += [{k: p[k] for k in ("episode", "agent", "error")} for p in parts if "error" in p]
    return {
        "data": plan.request.data and plan.request.data.name,
        "official": plan.benchmark.official,
        "caveat": plan.benchmark.caveat,
        "agents": agents,
        "failures": failures,
        "peak_memory_bytes": max(agent["peak_memory_bytes"] for agent in agents.values()),
        "device": jax.devices()[0].device_kind,
    }
