"""A run's work in parts, each one entrant on one episode, which are saved and may fail alone."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxmem.data.episodes import Episode
from jaxmem.errors import InputError
from jaxmem.evaluation.entrants import Entrant
from jaxmem.evaluation.panel import Panel
from jaxmem.evaluation.plan import Plan
from jaxmem.evaluation.rows import marked_row, material_for
from jaxmem.evaluation.scoring import scored_row
from jaxmem.evaluation.sizes import batches_of, with_batches
from jaxmem.host.files import digest, read_json_object, write_text
from jaxmem.host.progress import Report, within
from jaxmem.host.resources import peak_memory, restart_peak
from jaxmem.models.checkpoint import load_model
from jaxmem.text.tokenizer import load_tokenizer

Part = dict[str, Any]
"""Its predictions, and its costs or its `error`."""

_log = logging.getLogger(__name__)


def run_parts(plan: Plan, fingerprint: str, scratch: Path, report: Report) -> Iterator[Part]:
    """Each part, from the scratch folder if it has already run."""
    report("loading the model", 0, 1)
    tokenizer, model = load_tokenizer(plan.model), load_model(plan.model, plan.settings.dtype)
    panel = Panel(model, tokenizer, fingerprint, plan.request.seed)
    entrants = plan.fitted_entrants(model.config, model.embedding[...].dtype.itemsize)
    for entrant in entrants:  # now, so that a wrong setting costs no reading
        panel.text_agent(entrant.agent, within(entrant.label, report))

    episodes, readings = plan.sound_episodes, scratch / "readings"
    last_use = {e.text_id(episode): n for n, episode in enumerate(episodes) for e in entrants}
    for number, episode in enumerate(episodes):
        place = f" ({number + 1} of {len(episodes)})" * (len(episodes) > 2)
        for index, entrant in enumerate(entrants):
            path = scratch / "parts" / f"{number}-{index}.json"
            if path.exists():
                yield read_json_object(path)
                continue
            progress = within(f"{episode.id}{place}, {entrant.label}", report)
            restart_peak()
            entrant = _read_ahead(panel, entrant, episodes, number, readings, progress)
            part, entrants[index] = _attempt(plan, panel, entrant, episode, readings, progress)
            if "error" not in part:
                write_text(path, json.dumps(part))
            yield part
        for name in (name for name, last in last_use.items() if last == number):
            shutil.rmtree(readings / digest(name), ignore_errors=True)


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


def _attempt(
    plan: Plan, panel: Panel, entrant: Entrant, episode: Episode, readings: Path, report: Report
) -> tuple[Part, Entrant]:
    """Also returns the entrant, whose batches are halved if the device runs out of memory."""
    part: Part = {"agent": entrant.label, "episode": episode.id}
    material = material_for(entrant, episode)
    try:
        outcomes, costs = panel.run(
            entrant.agent, material, readings / digest(material.name), report
        )
    except Exception as error:  # a user's rule or tool may raise anything
        smaller = with_batches(entrant.agent, (size // 2 for size in batches_of(entrant.agent)))
        if _out_of_memory(error) and smaller != entrant.agent:
            _log.warning("%s: out of memory, so the batches are halved.", entrant.label)
            again = _attempt(
                plan, panel, entrant._replace(agent=smaller), episode, readings, report
            )
            return (again[0], entrant) if "error" in again[0] else again
        cause = {"error": _cause(error)}
        _log.warning("%s, %s failed, and scores 0. %s", episode.id, entrant.label, cause["error"])
        blank = (scored_row(plan.benchmark, q, entrant.label, "") for q in episode.questions)
        return part | cause | {"predictions": [row | cause for row in blank]}, entrant
    marked = zip(episode.questions, outcomes, strict=True)
    rows = [marked_row(plan.benchmark, entrant, *answered) for answered in marked]
    return part | costs | {"peak_memory_bytes": peak_memory(), "predictions": rows}, entrant


def _out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    last = str(error).strip().rpartition("\n")[2]  # from a host callback it is a whole traceback
    return f"{type(error).__name__}: {last[:300]}"
