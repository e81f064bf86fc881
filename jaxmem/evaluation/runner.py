"""`evaluate`: agents on a benchmark, from its data file to a folder of results."""

import hashlib
import json
import shutil
import sys
import zlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmem.data.episodes import Episode
from jaxmem.errors import InputError, require
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.panel import Panel
from jaxmem.evaluation.run_folder import RunFolder
from jaxmem.evaluation.scoring import summarise
from jaxmem.host.files import read_json_object, write_text
from jaxmem.host.hub import DEFAULT_MODEL
from jaxmem.host.progress import Report, silent, within
from jaxmem.models.checkpoint import load_model
from jaxmem.rollout.agents import Settings, make_agent
from jaxmem.settings import flatten
from jaxmem.text.tokenizer import load_tokenizer

_TOTALS = ("seconds", "pairs", "rejected_writes", "evicted_slots")


def evaluate(
    benchmark: str,
    out: str | Path,
    *,
    data: str | Path | None = None,
    model: str | Path = DEFAULT_MODEL,
    agents: Sequence[str] = ("hybrid",),
    limit: int | None = None,
    max_questions: int | None = None,
    settings: Settings | None = None,
    seed: int = 0,
    report: Report = silent,
) -> dict[str, Any]:
    """Writes `results.json`, `predictions.jsonl` and `report.html` to `out`; returns the first.

    Called again with the same arguments, it resumes an interrupted run.

    Args:
        limit: take the first so many episodes.
        max_questions: sample so many questions from each.
    """
    found, settings = find_benchmark(benchmark), settings or Settings()
    members = [make_agent(name, settings) for name in dict.fromkeys(agents)]
    require(bool(members), "Name at least one agent.")
    if data is None:
        raise InputError(f"Get {found.source}, and pass its path as --data.")
    episodes = _select(found, Path(data), limit, max_questions, seed)

    config = {
        "data_sha256": hashlib.sha256(Path(data).read_bytes()).hexdigest(),
        "agents": [agent.name for agent in members],
        "limit": limit,
        "max_questions": max_questions,
        "seed": seed,
    }
    header = {"benchmark": benchmark, "model": str(model), "config": config | flatten(settings)}
    folder = RunFolder(Path(out))
    if (finished := folder.open(header)) is not None:
        return finished
    try:
        report("loading the model", 0, 1)
        tokenizer, decoder = load_tokenizer(model), load_model(model, settings.dtype)
        panel = Panel(members, decoder, tokenizer, jax.random.key(seed))
        parts = [
            part
            for number, episode in enumerate(episodes)
            for part in _run_episode(found, panel, episode, folder.scratch / str(number), report)
        ]
    except BaseException:
        folder.abandon_if_unused()
        raise

    results = header | {
        "agents": {
            agent.name: _agent_results(found, episodes, parts, agent.name) for agent in members
        },
        "peak_memory_bytes": max(part["peak_memory_bytes"] for part in parts),
        "device": jax.devices()[0].device_kind,
        "versions": {name: version(name) for name in ("jaxmem", "jax")},
    }
    return folder.finish(results, [row for part in parts for row in part["predictions"]])


def _select(
    benchmark: Benchmark, data: Path, limit: int | None, max_questions: int | None, seed: int
) -> list[Episode]:
    for name, value in (("--limit", limit), ("--max-questions", max_questions)):
        require(value is None or value > 0, f"{name} must be 1 or more.")
    episodes = [episode for episode in benchmark.read(data)[:limit] if episode.questions]
    require(bool(episodes), f"{data}: the chosen episodes have no questions.")
    if max_questions is None:
        return episodes
    return [benchmark.sample(episode, max_questions, seed) for episode in episodes]


def _run_episode(
    benchmark: Benchmark, panel: Panel, episode: Episode, scratch: Path, report: Report
) -> list[dict[str, Any]]:
    """One record for each agent, from the scratch folder if that agent has already run."""
    key = jax.random.fold_in(panel.key, zlib.crc32(episode.id.encode(errors="replace")))
    texts, readings, parts = [q.text for q in episode.questions], scratch / "readings", []
    for agent in panel.agents:
        path = scratch / f"{agent.name}.json"
        if not path.exists():
            progress = within(f"{episode.id}, {agent.name}", report)
            outcome = panel.run(agent, episode.turns, texts, key, readings, progress)
            predictions = [
                {
                    "id": question.id,
                    "agent": agent.name,
                    "question": question.text,
                    "prediction": answer.text,
                    "answer": question.answer,
                    "category": question.category,
                    "f1": benchmark.f1(answer.text, question),
                    "prompt_tokens": answer.prompt_tokens,
                    "evidence": answer.evidence,
                }
                for question, answer in zip(episode.questions, outcome.answers, strict=True)
            ]
            part = {name: getattr(outcome, name) for name in _TOTALS}
            part |= {"agent": agent.name, "peak_memory_bytes": _peak_memory()}
            write_text(path, json.dumps(part | {"predictions": predictions}))
        parts.append(read_json_object(path))
    shutil.rmtree(readings, ignore_errors=True)
    return parts


def _agent_results(
    benchmark: Benchmark, episodes: Sequence[Episode], parts: Sequence[dict[str, Any]], name: str
) -> dict[str, Any]:
    questions = {question.id: question for episode in episodes for question in episode.questions}
    mine = [part for part in parts if part["agent"] == name]
    rows = [row for part in mine for row in part["predictions"]]
    return (
        summarise(benchmark, {questions[row["id"]]: row["prediction"] for row in rows})
        | {"prompt_tokens": float(np.mean([row["prompt_tokens"] for row in rows]))}
        | {total: sum(part[total] for part in mine) for total in _TOTALS}
    )


def _peak_memory() -> int:
    """The most bytes that this process has held in RAM; 0 on Windows, which does not say."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
