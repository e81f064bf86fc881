"""A memory as a PEFT adapter, at a lower rank if need be, with a measure of what that cost."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmem.errors import require
from jaxmem.host.files import require_free, write_text
from jaxmem.host.progress import Report
from jaxmem.memory import graft
from jaxmem.memory.chain import quiz
from jaxmem.memory.rule import MemoryState
from jaxmem.memory.subspace import truncated
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.peft import write_adapter
from jaxmem.personal.base import Base, writer_for
from jaxmem.personal.log import Log
from jaxmem.personal.recall import current_notes
from jaxmem.personal.settings import MemorySettings
from jaxmem.personal.weights import lesson_of
from jaxmem.rollout.params import Params

FORMAT = 1
_MARKER = "jaxmem.json"
_SAMPLE, _QUIZ_ROWS = 256, 16


class Exported(NamedTuple):
    rank: int
    asked: int
    """Pairs that were asked as they are written: all, or a sample."""
    right_before: int
    """Of those, how many the memory answers exactly."""
    right: int
    """And how many the adapter does."""


def _compressed(params: Params, state: MemoryState, rank: int) -> FastWeights:
    if isinstance(state.rule_state, graft.Store):
        return graft.shrunk(params.model, params.rule, state.rule_state, rank)
    return {site: truncated(change, rank) for site, change in state.fast_weights.items()}


def export_adapter(
    base: Base,
    settings: MemorySettings,
    log: Log,
    state: MemoryState,
    out: Path,
    max_rank: int | None,
    report: Report,
) -> Exported:
    require(bool(state.fast_weights), "The memory has written no pairs, so it has no adapter.")
    report("preparing", 0, 1)
    params, delta = writer_for(base, settings.of_agents(), log.seed), state.fast_weights
    if max_rank and any(jnp.any(b, 1).sum() > max_rank for _, b in delta.values()):
        delta = _compressed(params, state, max_rank)

    notes = current_notes(log)
    asked = [note[:2] for note in random.Random(log.seed).sample(notes, min(len(notes), _SAMPLE))]

    def count_right(delta: FastWeights, stage: str) -> int:
        right = 0
        for first in range(0, len(asked), _QUIZ_ROWS):
            report(stage, first, len(asked))
            pairs = asked[first : first + _QUIZ_ROWS]
            lesson = lesson_of(params, base.tokenizer, pairs, _QUIZ_ROWS)
            right += int(quiz(params.model, delta, lesson).right.sum())
        return right

    before = count_right(state.fast_weights, "checking the memory")
    after = before if delta is state.fast_weights else count_right(delta, "checking the adapter")

    about = {"format": FORMAT, "rule": settings.rule, "prefix": log.prefix}
    write_text(out / _MARKER, json.dumps(about, indent=2, ensure_ascii=False) + "\n")
    rows = [
        {"question": n.question, "answer": n.answer, "source": Path(n.source).name} for n in notes
    ]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write_text(out / "notes.jsonl", lines)
    rank = write_adapter(jax.device_get(delta), out, log.model.name, log.model.revision or None)
    return Exported(rank, len(asked), before, after)


def check_export(out: Path, max_rank: int | None) -> None:
    require(max_rank is None or max_rank > 0, "max_rank must be 1 or more.")
    require(not out.is_file(), f"{out} is a file. Name a folder for the adapter.")
    require_free(out, _MARKER, "export")
