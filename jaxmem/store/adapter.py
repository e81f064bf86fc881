"""Exports a memory as a PEFT adapter, optionally at a lower rank, and measures the recall lost."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmem.batching import take
from jaxmem.data.files import require_free, write_text
from jaxmem.data.progress import Report
from jaxmem.errors import require
from jaxmem.memory import graft
from jaxmem.memory.chain import quiz
from jaxmem.memory.factorisations import truncated
from jaxmem.memory.rows import make_lesson
from jaxmem.memory.rule import MemoryState
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.peft import write_adapter
from jaxmem.rollout.notes import current_notes
from jaxmem.rollout.params import Params
from jaxmem.store.entries import notes_of
from jaxmem.store.log import Log
from jaxmem.store.opening import LoadedModel, writer_for
from jaxmem.store.settings import MemorySettings
from jaxmem.store.weights import pairs_of

FORMAT = 1
_MARKER = "jaxmem.json"
_SAMPLE, _QUIZ_ROWS = 256, 16


class Exported(NamedTuple):
    """An exported adapter's rank, and its recall beside the memory's."""

    rank: int
    asked: int
    """Pairs that were asked as they are written: all, or a sample."""
    right_before: int
    """Of those, how many the memory answers exactly."""
    right: int
    """And how many the adapter does."""


def _compressed(params: Params, state: MemoryState, rank: int) -> FastWeights:
    if isinstance(state.rule_state, graft.GraftState):
        return graft.shrunk(params.model, params.rule, state.rule_state, rank)
    return {site: truncated(change, rank) for site, change in state.fast_weights.items()}


def export_adapter(
    base: LoadedModel,
    settings: MemorySettings,
    log: Log,
    state: MemoryState,
    out: Path,
    max_rank: int | None,
    report: Report,
) -> Exported:
    require(bool(state.fast_weights), "The memory has written no pairs, so it has no adapter.")
    report("preparing", 0, 1)
    params, delta = writer_for(base, settings.agent("weights"), log.seed).params, state.fast_weights
    if max_rank and any(jnp.any(b, 1).sum() > max_rank for _, b in delta.values()):
        delta = _compressed(params, state, max_rank)

    notes, sources = current_notes(notes_of(log)), [source for source, _ in log.entries()]
    asked = [note[:2] for note in random.Random(log.seed).sample(notes, min(len(notes), _SAMPLE))]

    def count_right(delta: FastWeights, stage: str) -> int:
        right = 0
        for first in range(0, len(asked), _QUIZ_ROWS):
            report(stage, first, len(asked))
            pairs = pairs_of(base.tokenizer, asked[first : first + _QUIZ_ROWS], _QUIZ_ROWS)
            lesson = jax.jit(make_lesson)(params.template, params.end, take(pairs, 0))
            right += int(quiz(params.model, delta, lesson).right.sum())
        return right

    before = count_right(state.fast_weights, "checking the memory")
    after = before if delta is state.fast_weights else count_right(delta, "checking the adapter")

    about = {"format": FORMAT, "rule": settings.rule, "prefix": log.prefix}
    write_text(out / _MARKER, json.dumps(about, indent=2, ensure_ascii=False) + "\n")
    rows = [
        {"question": n.question, "answer": n.answer, "source": Path(sources[n.turn]).name}
        for n in notes
    ]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write_text(out / "notes.jsonl", lines)
    rank = write_adapter(jax.device_get(delta), out, log.model.name, log.model.revision or None)
    return Exported(rank, len(asked), before, after)


def check_export(out: Path, max_rank: int | None) -> None:
    require(max_rank is None or max_rank > 0, "max_rank must be 1 or more.")
    require(not out.is_file(), f"{out} is a file. Name a folder for the adapter.")
    require_free(out, _MARKER, "export")
