"""Metrics and samples to log from rollouts."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

from jaxmem.rollout.episode import Trajectory
from jaxmem.training.groups import PlayedEpisode

_PER_WRITE = ("pairs_per_write", "rejected_writes", "edits_per_write", "invalid_edits")


def tally(trajectory: Trajectory) -> dict[str, int]:
    """Sums over the steps, of the parts that the agent has."""
    steps, totals = trajectory.steps, {}
    if steps.pairs is not None:
        totals["pairs_per_write"] = int(steps.pairs.real.sum())
    if steps.write is not None:
        totals["rejected_writes"] = int(steps.write.rejected.sum())
    if steps.edits is not None and steps.valid is not None:
        totals["edits_per_write"] = int((steps.edits.operations > 0).sum())
        totals["invalid_edits"] = totals["edits_per_write"] - int(steps.valid.sum())
    return {"writes": int(steps.triggered.sum())} | totals if totals else {}


def of_writes(tallies: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    if "writes" not in tallies[0]:
        return {}
    writes = sum(tally["writes"] for tally in tallies)
    names = [name for name in _PER_WRITE if name in tallies[0]]
    shares = {n: sum(tally[n] for tally in tallies) / writes if writes else None for n in names}
    return {"writes": writes / len(tallies)} | shares


@cache
def warn_of_no_writes(agent: str) -> None:
    logging.getLogger(__name__).warning(
        "In a whole step, %s wrote nothing: the text fits context_budget. Lower that.", agent
    )


def as_text(played: PlayedEpisode, reward: float | None) -> dict[str, Any]:
    if played.result is not None:
        return {"reward": reward, "transcript": played.transcript, **played.result.details}
    answers = [
        {"question": question.text, "answer": question.answer, "prediction": reply}
        for question, reply in zip(played.episode.questions, played.replies, strict=True)
    ]
    known = played.known
    did = {
        "actions": list(known.actions),
        "pairs": [n.text for n in known.notes],
        "summary": known.summary,
    }
    return {"reward": reward, "answers": answers} | {k: v for k, v in did.items() if v}
