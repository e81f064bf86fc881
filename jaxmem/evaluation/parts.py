"""Splits a run into parts, each one agent on one episode, which are saved and fail separately."""

import json
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax

from jaxmem.data.episodes import Episode
from jaxmem.data.files import digest, read_json_object, write_text
from jaxmem.data.progress import Report, within
from jaxmem.errors import InputError
from jaxmem.evaluation.agent_specs import AgentSpec
from jaxmem.evaluation.episode_runner import EpisodeRunner
from jaxmem.evaluation.plan import Plan
from jaxmem.evaluation.resources import peak_memory, restart_peak
from jaxmem.evaluation.rows import inputs_for, marked_row
from jaxmem.evaluation.scoring import Row, scored_row
from jaxmem.evaluation.settings import dialogue_plugin
from jaxmem.evaluation.sizes import batches_of, with_batches
from jaxmem.models.checkpoint import load_config, load_model
from jaxmem.models.mesh import local, make_mesh
from jaxmem.models.processes import from_all, from_leader, leads
from jaxmem.models.tokenizer import load_tokenizer
from jaxmem.rollout.params import require_fit

Part = dict[str, Any]
"""Its predictions, and its costs or its `error`."""

_log = logging.getLogger(__name__)


def run_parts(plan: Plan, fingerprint: str, scratch: Path, report: Report) -> list[Part]:
    """Every part, in order. The processes take the episodes in turn, and the leader saves."""
    folder, count = scratch / "parts", len(plan.sound_episodes)
    parts = from_leader(lambda: {p.stem: read_json_object(p) for p in folder.glob("[0-9]*.json")})
    numbers = range(jax.process_index(), count, jax.process_count())
    mine = _run(plan, numbers, parts, fingerprint, scratch, report)
    for _ in range(math.ceil(count / jax.process_count()) * len(plan.specs)):
        for name, part in from_all(lambda: islice(mine, 1)):
            if name not in parts and _is_final(part) and leads():
                write_text(folder / f"{name}.json", json.dumps(part))
            parts[name] = part
    return [parts[f"{n}-{index}"] for n in range(count) for index in range(len(plan.specs))]


def _is_final(part: Part) -> bool:
    """Whether a part needs no retry by a later call."""
    return "error" not in part and all(
        row.get("score", 0) is not None for row in part["predictions"]
    )


def _run(
    plan: Plan,
    numbers: range,
    done: Mapping[str, Part],
    fingerprint: str,
    scratch: Path,
    report: Report,
) -> Iterator[tuple[str, Part]]:
    """The parts of some episodes, with their names."""
    report("loading the model", 0, 1)
    readings, dialogues = scratch / "readings", None
    mesh, tokenizer = local(make_mesh(plan.settings.mesh)), load_tokenizer(plan.model)
    config = load_config(plan.model)
    for spec in plan.specs:
        require_fit(spec.agent, config)
    model = load_model(plan.model, plan.settings.dtype, mesh=mesh)
    runner = EpisodeRunner(
        model, tokenizer, fingerprint, plan.request.seed, plan.settings.extractor
    )
    specs = plan.fitted_specs(model.config, model.embedding[...].dtype.itemsize, mesh)
    if plan.benchmark.converses:
        dialogues = dialogue_plugin().make_runner(plan, runner, scratch / "verdicts")
    for spec in specs:  # now, so that a wrong setting costs no reading
        runner.text_agent(spec.agent, within(spec.label, report))
        if dialogues:
            dialogues.reader(spec.agent, plan.sound_episodes[0], report)

    episodes = plan.sound_episodes[numbers.start :: numbers.step]
    last_use = {e.text_id(episode): n for n, episode in enumerate(episodes) for e in specs}
    for n, episode in enumerate(episodes):
        place = f" ({n + 1} of {len(episodes)})" * (len(episodes) > 2)
        for index, spec in enumerate(specs):
            if (name := f"{numbers[n]}-{index}") in done:
                yield name, done[name]
                continue
            progress = within(f"{episode.id}{place}, {spec.label}", report)
            restart_peak()
            if dialogues:
                left = (m for m in range(n, len(episodes)) if f"{numbers[m]}-{index}" not in done)
                work = partial(dialogues.run, episodes=[episodes[m] for m in left], report=progress)
            else:
                spec = _read_ahead(runner, spec, episodes, n, readings, progress)
                work = partial(_answers, plan, runner, episode, readings, progress)
            part, specs[index] = _attempt(plan, spec, episode, work)
            yield name, part
        for text in (text for text, last in last_use.items() if last == n):
            shutil.rmtree(readings / digest(text), ignore_errors=True)


def _read_ahead(
    runner: EpisodeRunner,
    spec: AgentSpec,
    episodes: Sequence[Episode],
    number: int,
    readings: Path,
    report: Report,
) -> AgentSpec:
    """At the first episode of a group, reads the group. Returns the agent to go on with."""
    size = spec.agent.episode_batch
    count = max(size // max(map(spec.readings, episodes)), 1)
    if size == 1 or number % count:
        return spec
    group = episodes[number : number + count]
    places = [(inputs_for(spec, e), readings / digest(spec.text_id(e))) for e in group]
    try:
        runner.read_together(spec.agent, places, report)
    except Exception as error:
        _log.warning("%s: a group failed, so it is read singly. %s", spec.label, _cause(error))
        if _out_of_memory(error):
            return spec._replace(agent=replace(spec.agent, episode_batch=size // 2))
    return spec


def _answers(
    plan: Plan,
    runner: EpisodeRunner,
    episode: Episode,
    readings: Path,
    report: Report,
    spec: AgentSpec,
) -> tuple[list[Row], dict[str, Any]]:
    inputs = inputs_for(spec, episode)
    outcomes, costs = runner.run(spec.agent, inputs, readings / digest(inputs.name), report)
    marked = zip(episode.questions, outcomes, strict=True)
    return [marked_row(plan.benchmark, spec, *answered) for answered in marked], costs


def _attempt(
    plan: Plan,
    spec: AgentSpec,
    episode: Episode,
    work: Callable[[AgentSpec], tuple[list[Row], dict[str, Any]]],
) -> tuple[Part, AgentSpec]:
    """Also returns the agent, whose batches are halved if the device runs out of memory."""
    part: Part = {"agent": spec.label, "episode": episode.id}
    try:
        rows, costs = work(spec)
    except Exception as error:  # a user's rule or tool may raise anything
        smaller = with_batches(spec.agent, (size // 2 for size in batches_of(spec.agent)))
        if _out_of_memory(error) and smaller != spec.agent:
            _log.warning("%s: out of memory, so the batches are halved.", spec.label)
            again = _attempt(plan, spec._replace(agent=smaller), episode, work)
            return (again[0], spec) if "error" in again[0] else again
        cause = {"error": _cause(error)}
        _log.warning(
            "%s, %s failed, and scores the least. %s", episode.id, spec.label, cause["error"]
        )
        least = {"score": plan.benchmark.lowest_score} if plan.benchmark.converses else {}
        blank = (scored_row(plan.benchmark, q, spec.label, "") for q in episode.questions)
        return part | cause | {"predictions": [row | cause | least for row in blank]}, spec
    return part | costs | {"peak_memory_bytes": peak_memory(), "predictions": rows}, spec


def _out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    last = str(error).strip().rpartition("\n")[2]  # from a host callback it is a whole traceback
    return f"{type(error).__name__}: {last[:300]}"
