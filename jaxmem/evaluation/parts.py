"""A run's work in parts, each one entrant on one episode, which are saved and may fail alone."""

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
from jaxmem.errors import InputError
from jaxmem.evaluation.dialogues import Stage, make_cast
from jaxmem.evaluation.entrants import Entrant
from jaxmem.evaluation.panel import Panel
from jaxmem.evaluation.plan import Plan
from jaxmem.evaluation.rows import marked_row, material_for
from jaxmem.evaluation.scoring import Row, scored_row
from jaxmem.evaluation.sizes import batches_of, with_batches
from jaxmem.host.files import digest, read_json_object, write_text
from jaxmem.host.progress import Report, within
from jaxmem.host.resources import peak_memory, restart_peak
from jaxmem.models.checkpoint import load_model
from jaxmem.parallel.mesh import local, make_mesh
from jaxmem.parallel.processes import from_all, from_leader, leads
from jaxmem.text.tokenizer import load_tokenizer

Part = dict[str, Any]
"""Its predictions, and its costs or its `error`."""

_log = logging.getLogger(__name__)


def run_parts(plan: Plan, fingerprint: str, scratch: Path, report: Report) -> list[Part]:
    """Every part, in order. The processes take the episodes in turn, and the leader saves."""
    folder, count = scratch / "parts", len(plan.sound_episodes)
    parts = from_leader(lambda: {p.stem: read_json_object(p) for p in folder.glob("[0-9]*.json")})
    numbers = range(jax.process_index(), count, jax.process_count())
    mine = _run(plan, numbers, parts, fingerprint, scratch, report)
    for _ in range(math.ceil(count / jax.process_count()) * len(plan.entrants)):
        for name, part in from_all(lambda: islice(mine, 1)):
            if name not in parts and _is_final(part) and leads():
                write_text(folder / f"{name}.json", json.dumps(part))
            parts[name] = part
    return [parts[f"{n}-{index}"] for n in range(count) for index in range(len(plan.entrants))]


def _is_final(part: Part) -> bool:
    """If not, a later call tries it again."""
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
    readings, stage = scratch / "readings", None
    mesh, tokenizer = local(make_mesh(plan.settings.mesh)), load_tokenizer(plan.model)
    model = load_model(plan.model, plan.settings.dtype, mesh=mesh)
    panel = Panel(model, tokenizer, fingerprint, plan.request.seed)
    entrants = plan.fitted_entrants(model.config, model.embedding[...].dtype.itemsize, mesh)
    if plan.benchmark.converses:
        stage = Stage(
            plan.benchmark, panel, make_cast(plan.settings, plan.model, scratch / "verdicts")
        )
    for entrant in entrants:  # now, so that a wrong setting costs no reading
        panel.text_agent(entrant.agent, within(entrant.label, report))
        if stage:
            stage.reader(entrant.agent, plan.sound_episodes[0], report)

    episodes = plan.sound_episodes[numbers.start :: numbers.step]
    last_use = {e.text_id(episode): n for n, episode in enumerate(episodes) for e in entrants}
    for n, episode in enumerate(episodes):
        place = f" ({n + 1} of {len(episodes)})" * (len(episodes) > 2)
        for index, entrant in enumerate(entrants):
            if (name := f"{numbers[n]}-{index}") in done:
                yield name, done[name]
                continue
            progress = within(f"{episode.id}{place}, {entrant.label}", report)
            restart_peak()
            if stage:
                left = (m for m in range(n, len(episodes)) if f"{numbers[m]}-{index}" not in done)
                work = partial(stage.run, episodes=[episodes[m] for m in left], report=progress)
            else:
                entrant = _read_ahead(panel, entrant, episodes, n, readings, progress)
                work = partial(_answers, plan, panel, episode, readings, progress)
            part, entrants[index] = _attempt(plan, entrant, episode, work)
            yield name, part
        for text in (text for text, last in last_use.items() if last == n):
            shutil.rmtree(readings / digest(text), ignore_errors=True)


def _read_ahead(
    panel: Panel,
    entrant: Entrant,
    episodes: Sequence[Episode],
    number: int,
    readings: Path,
    report: Report,
) -> Entrant:
    """At the first episode of a group, reads the group. Returns the entrant to go on with."""
    size = entrant.agent.episode_batch
    count = max(size // max(map(entrant.readings, episodes)), 1)
    if size == 1 or number % count:
        return entrant
    group = episodes[number : number + count]
    places = [(material_for(entrant, e), readings / digest(entrant.text_id(e))) for e in group]
    try:
        panel.read_together(entrant.agent, places, report)
    except Exception as error:
        _log.warning("%s: a group failed, so it is read singly. %s", entrant.label, _cause(error))
        if _out_of_memory(error):
            return entrant._replace(agent=replace(entrant.agent, episode_batch=size // 2))
    return entrant


def _answers(
    plan: Plan, panel: Panel, episode: Episode, readings: Path, report: Report, entrant: Entrant
) -> tuple[list[Row], dict[str, Any]]:
    material = material_for(entrant, episode)
    outcomes, costs = panel.run(entrant.agent, material, readings / digest(material.name), report)
    marked = zip(episode.questions, outcomes, strict=True)
    return [marked_row(plan.benchmark, entrant, *answered) for answered in marked], costs


def _attempt(
    plan: Plan,
    entrant: Entrant,
    episode: Episode,
    work: Callable[[Entrant], tuple[list[Row], dict[str, Any]]],
) -> tuple[Part, Entrant]:
    """Also returns the entrant, whose batches are halved if the device runs out of memory."""
    part: Part = {"agent": entrant.label, "episode": episode.id}
    try:
        rows, costs = work(entrant)
    except Exception as error:  # a user's rule or tool may raise anything
        smaller = with_batches(entrant.agent, (size // 2 for size in batches_of(entrant.agent)))
        if _out_of_memory(error) and smaller != entrant.agent:
            _log.warning("%s: out of memory, so the batches are halved.", entrant.label)
            again = _attempt(plan, entrant._replace(agent=smaller), episode, work)
            return (again[0], entrant) if "error" in again[0] else again
        cause = {"error": _cause(error)}
        _log.warning(
            "%s, %s failed, and scores the least. %s", episode.id, entrant.label, cause["error"]
        )
        least = {"score": plan.benchmark.lowest_score} if plan.benchmark.converses else {}
        blank = (scored_row(plan.benchmark, q, entrant.label, "") for q in episode.questions)
        return part | cause | {"predictions": [row | cause | least for row in blank]}, entrant
    return part | costs | {"peak_memory_bytes": peak_memory(), "predictions": rows}, entrant


def _out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    last = str(error).strip().rpartition("\n")[2]  # from a host callback it is a whole traceback
    return f"{type(error).__name__}: {last[:300]}"
