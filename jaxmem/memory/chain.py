"""A chain of writes and a quiz on the result: the two halves of a meta-learning loss."""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmem.batching import in_batches, take
from jaxmem.errors import require
from jaxmem.memory.objective import measure_fit, run_trunk, split_model
from jaxmem.memory.rows import Rows, WriteBatch, as_batch
from jaxmem.memory.rule import MemoryState, WriteReport, WriteRule, write
from jaxmem.memory.unrolling import EXACT, Unrolling
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights


@partial(jax.jit, static_argnames=("rule", "rows_per_write", "unrolling"))
def write_all(
    rule: WriteRule,
    model: Decoder,
    params: Any,
    lesson: WriteBatch,
    rows_per_write: int = 16,
    unrolling: Unrolling = EXACT,
) -> tuple[MemoryState, WriteReport]:
    """Writes a lesson into an empty memory, a few rows at a time, and reports on each write.

    The memory is differentiable in `model`, `params` and the lesson's weights.
    """
    require(rows_per_write > 0, "rows_per_write must be 1 or more.")
    _check(lesson)
    count = len(lesson.rows.real)
    writes = in_batches(lesson.rows, min(rows_per_write, count))
    empty = rule.init(model, params)

    def step(state: MemoryState, rows: Rows) -> tuple[MemoryState, WriteReport]:
        return write(rule, model, params, state, lesson.replace(rows=rows), unrolling)

    early = len(writes.real) - unrolling.last_writes
    if unrolling.mode != "truncated" or early <= 0:
        return unrolling.scan(step, empty, writes)

    # The early writes run without a gradient, so the backward pass keeps nothing of them.
    opening = lesson.replace(rows=take(lesson.rows, slice(early * rows_per_write)))
    constants = jax.lax.stop_gradient((model, params, opening))
    state, first = write_all(rule, *constants, rows_per_write)
    state = jax.tree.map(_as_offset, empty, state)
    state, last = unrolling.scan(step, state, take(writes, slice(early, None)))
    return state, jax.tree.map(lambda *parts: jnp.concatenate(parts), first, last)


def _check(lesson: WriteBatch) -> None:
    chex.assert_rank(lesson.rows.targets, 2, custom_message="for several lessons, use vmap")
    chex.assert_equal_shape([*lesson.rows.tokens, lesson.rows.targets])


def _as_offset(start: Array, value: Array) -> Array:
    """`value`, as `start` plus a constant: the subspace and B₀ keep their direct gradient."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return value + (start - jax.lax.stop_gradient(start))


class RecallScore(NamedTuple):
    loss: Float[Array, ""]
    """The mean cross-entropy of all answer tokens, each times its row's weight."""
    right: Bool[Array, "rows"]
    """Where greedy decoding would give exactly the answer, and then stop."""


@jax.jit
def quiz(model: Decoder, fast_weights: FastWeights, lesson: WriteBatch) -> RecallScore:
    """How well θ₀+Δ answers a lesson's questions."""
    _check(lesson)
    real = lesson.rows.real
    batch = as_batch(lesson.rows, len(real) * lesson.longest_answer)
    split = split_model(model, fast_weights, lesson.prefix)
    fit = measure_fit(split, batch, run_trunk(split, batch), fast_weights)
    missed = jnp.zeros_like(real).at[batch.rows].max(batch.targets.mask & ~fit.likeliest)
    return RecallScore(batch.mean(fit.losses), real & ~missed)
