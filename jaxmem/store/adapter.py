"""Exports a memory as a PEFT adapter, and measures what that holds and what else it changes."""

import json
import logging
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmem.batching import take
from jaxmem.data.bundled import general_knowledge
from jaxmem.data.files import require_free, write_text
from jaxmem.data.progress import Report, within
from jaxmem.data.topics import topic
from jaxmem.errors import require
from jaxmem.memory import graft
from jaxmem.memory.bank import Bank
from jaxmem.memory.chain import quiz
from jaxmem.memory.factorisations import truncated
from jaxmem.memory.objective import measure_fit, run_trunk, split_model
from jaxmem.memory.rows import Rows, as_batch, make_lesson
from jaxmem.memory.rule import MemoryState
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.peft import write_adapter
from jaxmem.rollout.notes import current_notes
from jaxmem.rollout.params import Params
from jaxmem.sampling.decode import generate, prefill
from jaxmem.store.database import topics_of
from jaxmem.store.entries import notes_of
from jaxmem.store.log import Header, Log
from jaxmem.store.opening import writer_for
from jaxmem.store.replay import Replay
from jaxmem.store.slots import read_bank
from jaxmem.store.spans import pair_contexts
from jaxmem.store.weights import pairs_of, written_notes
from jaxmem.tokens import Tokens, join

FORMAT = 1
_MARKER = "jaxmem.json"
_SAMPLE, _QUIZ_ROWS = 256, 16
_UNRELATED, _REPLY_TOKENS = 64, 12
_KEPT = 0.97  # of unrelated replies: a threshold is raised until so many are unchanged
_THRESHOLDS = (0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)


class Exported(NamedTuple):
    """An exported adapter's rank, its recall beside the memory's, and what else it changes."""

    rank: int
    asked: int
    """Pairs that were asked as they are written: all, or a sample."""
    right_before: int
    """Of those, how many the memory answers exactly."""
    right: int
    """And how many the adapter does."""
    unrelated: int
    """Questions of general knowledge that were asked, on which nothing was chosen."""
    unchanged: int
    """Of those, how many get the model's own reply under the adapter, for its first 12 tokens."""


def _unchanged_replies(
    params: Params, encode: Callable[[str], list[int]], sites: FastWeights, *, held_out: bool
) -> Callable[[FastWeights], int]:
    """A function that counts the general questions whose greedy reply a Δ at `sites` keeps."""
    model, template = params.model, params.template
    texts = [question for question, _ in general_knowledge(held_out=held_out)[:_UNRELATED]]
    prompts = template.fill(question=Tokens.batch(list(map(encode, texts))))
    prompts = prompts.pack(int(prompts.length.max()))
    replies = generate(
        model,
        prompts,
        jax.random.key(0),
        max_tokens=_REPLY_TOKENS,
        constraint=params.stop,
        prefix=prefill(model, template.head),
    ).tokens
    tokens, ones = join(prompts, replies).pack(), jnp.ones(len(texts))
    targets = jnp.arange(tokens.width) >= prompts.length[:, None]
    batch = as_batch(Rows(tokens, targets, ones, ones), replies.ids.size)
    hidden = jax.jit(lambda m: run_trunk(split_model(m, sites, template.head), batch))(model)

    @jax.jit
    def unchanged(params: Params, hidden: jax.Array, delta: FastWeights) -> jax.Array:
        fit = measure_fit(split_model(params.model, sites, template.head), batch, hidden, delta)
        differs = batch.targets.mask & ~fit.likeliest
        return (~jnp.zeros(len(texts), bool).at[batch.rows].max(differs)).sum()

    return lambda delta: int(unchanged(params, hidden, delta))


def as_low_rank(
    replay: Replay,
    header: Header,
    log: Log,
    state: MemoryState,
    max_rank: int | None,
    report: Report,
) -> FastWeights:
    """Δ as a plain LoRA. A bank has no such form, so its pairs are written again by `graft`.

    Neurons that fire together disturb other answers, so those get the lowest threshold that spares
    nearly all of a set of unrelated questions.
    """
    if not any(row.entry.pairs for row in log):
        return {}
    if max_rank and replay.base.model.config.fused_mlp:  # `gate` and `up` will share the rank
        require(max_rank > 1, "max_rank must be 2 or more for a model that fuses gate and up.")
        max_rank //= 2
    gated = replay.settings.rule == "gated"
    if gated:
        replay = replace(replay, settings=replace(replay.settings, rule="graft"))
        state = replay.from_nothing(header, log, within("as graft", report)).state
    delta, store = state.fast_weights, state.rule_state
    too_large = max_rank and any(jnp.any(b, 1).sum() > max_rank for _, b in delta.values())
    if not (gated or too_large):
        return delta
    if not isinstance(store, graft.GraftState):
        return {site: truncated(change, max_rank or 0) for site, change in delta.items()}

    params = writer_for(replay.base, replay.settings.agent("weights"), header.seed).params
    neurons = max_rank if too_large else len(store.order) // 2
    delta = graft.shrunk(params.model, params.rule, store, neurons) if too_large else delta
    if gated:
        unchanged = _unchanged_replies(params, replay.base.tokenizer.encode, delta, held_out=False)
        for threshold in (x for x in _THRESHOLDS if x > params.rule.threshold):
            report("sparing unrelated answers", 0, 1)
            if unchanged(delta) >= _KEPT * _UNRELATED:
                break
            stricter = params.rule._replace(
                threshold=jnp.full_like(params.rule.threshold, threshold)
            )
            delta = graft.shrunk(params.model, stricter, store, neurons)
    return delta


def export_adapter(
    replay: Replay,
    header: Header,
    log: Log,
    state: MemoryState,
    out: Path,
    max_rank: int | None,
    report: Report,
) -> Exported:
    require(
        any(row.entry.pairs for row in log),
        "The memory has written no pairs, so it has no adapter.",
    )
    report("preparing", 0, 1)
    base, settings = replay.base, replay.settings
    params = writer_for(base, settings.agent("weights"), header.seed).params
    delta = as_low_rank(replay, header, log, state, max_rank, report)

    notes, sources = current_notes(notes_of(log)), [row.source for row in log]
    written = list({topic(note.question): note[:2] for note in written_notes(log)}.values())
    asked = random.Random(header.seed).sample(written, min(len(written), _SAMPLE))

    def count_right(delta: FastWeights | Bank, stage: str) -> int:
        right = 0
        for first in range(0, len(asked), _QUIZ_ROWS):
            report(stage, first, len(asked))
            pairs = pairs_of(base.tokenizer, asked[first : first + _QUIZ_ROWS], _QUIZ_ROWS)
            lesson = jax.jit(make_lesson)(params.template, params.end, take(pairs, 0))
            right += int(quiz(params.model, delta, lesson).right.sum())
        return right

    own = state.fast_weights
    if settings.rule == "gated":
        with replay.folder.reading() as db:
            contexts = pair_contexts(log, base.tokenizer, settings)
            own = read_bank(db, topics_of(row.entry for row in log), base.tokenizer, contexts)
    before = count_right(own, "checking the memory")
    after = before if delta is own else count_right(delta, "checking the adapter")
    report("checking unrelated answers", 0, 1)
    unchanged = _unchanged_replies(params, base.tokenizer.encode, delta, held_out=True)(delta)
    if unchanged < 0.9 * _UNRELATED:
        logging.getLogger(__name__).warning(
            "The adapter changes the replies to %d of %d unrelated questions.%s",
            *(_UNRELATED - unchanged, _UNRELATED),
            " The rule gated exports with more care: see `jaxmem rewrite`."
            * (settings.rule != "gated"),
        )

    about = {"format": FORMAT, "rule": settings.rule, "prefix": header.prefix}
    write_text(out / _MARKER, json.dumps(about, indent=2, ensure_ascii=False) + "\n")
    rows = [
        {"question": n.question, "answer": n.answer, "source": Path(sources[n.turn]).name}
        for n in notes
    ]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write_text(out / "notes.jsonl", lines)
    write_text(out / "chat_template.jinja", base.tokenizer.pinned_template)
    rank = write_adapter(delta, out, base.folder, header.model.name, header.model.revision or None)
    return Exported(rank, len(asked), before, after, _UNRELATED, unchanged)


def check_export(out: Path, max_rank: int | None) -> None:
    require(max_rank is None or max_rank > 0, "max_rank must be 1 or more.")
    require(not out.is_file(), f"{out} is a file. Name a folder for the adapter.")
    require_free(out, _MARKER, "export")
