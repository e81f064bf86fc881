"""The two halves of a meta-learning loss: a sequence of writes, then a recall test."""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxmem.batching import in_batches, take
from jaxmem.errors import require
from jaxmem.memory.bank import Bank, open_gate
from jaxmem.memory.rows import Rows, WriteBatch, as_batch
from jaxmem.memory.rule import MemoryState, WriteReport, WriteRule, empty_memory, write
from jaxmem.memory.unrolling import EXACT, Unrolling
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights, in_layers
from jaxmem.models.forward import forward
from jaxmem.models.layers import at_places


@partial(jax.jit, static_argnames=("rule", "rows_per_write", "unrolling"))
def write_all(
    rule: WriteRule,
    model: Decoder,
    params: Any,
    lesson: WriteBatch,
    rows_per_write: int = 16,
    unrolling: Unrolling = EXACT,
) -> tuple[MemoryState, WriteReport]:
    """Applies Δ ← T(Δ, rows) to an empty memory, for each group of rows in turn.

    The memory is differentiable in `model`, `params` and the rows' weights.

    Args:
        rule: the write rule T. It is static under `jit`.
        model: θ₀.
        params: the rule's parameters, from `rule.prepare`.
        lesson: the rows to write, as from `TextAgent.lesson`. For several batches, use `vmap`.
        rows_per_write: the size of a group.
        unrolling: how an outer gradient passes through the writes.

    Returns:
        The final memory, and a `WriteReport` whose arrays have the shape [writes].
    """
    require(rows_per_write > 0, "rows_per_write must be 1 or more.")
    _check(lesson)
    count = len(lesson.rows.real)
    writes = in_batches(lesson.rows, min(rows_per_write, count))
    empty = empty_memory(rule, model, params).with_room(count, count * lesson.longest_answer)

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
    if start.shape != value.shape:  # a bank that the later writes will fill further
        value = jnp.pad(value, [(0, a - b) for a, b in zip(start.shape, value.shape, strict=True)])
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return value + (start - jax.lax.stop_gradient(start))


class RecallScore(NamedTuple):
    """The loss and the exact matches that `quiz` measures."""

    loss: Float[Array, ""]
    """The mean cross-entropy of all answer tokens, each times its row's weight."""
    right: Bool[Array, "rows"]
    """Where greedy decoding would give exactly the answer, and then stop."""


@jax.jit
def quiz(model: Decoder, fast_weights: FastWeights | Bank, lesson: WriteBatch) -> RecallScore:
    """Measures how well θ₀+Δ predicts a batch's answers, with teacher forcing.

    Args:
        model: θ₀.
        fast_weights: Δ.
        lesson: the questions and their answers, as from `TextAgent.lesson`.

    Returns:
        The scalar `loss`, the weighted mean cross-entropy of the answer tokens, and `right` [rows],
            true where greedy decoding would give exactly the answer.
    """
    _check(lesson)
    real = lesson.rows.real
    batch = as_batch(lesson.rows, len(real) * lesson.longest_answer)
    delta = open_gate(model, fast_weights, lesson.rows.questions)
    prefix = forward(model, take(lesson.prefix, None), in_layers(delta)).cache
    [hidden] = at_places(forward(model, batch.tokens, delta, prefix=prefix).hidden, batch.places)
    logits, (targets, counts) = model.unembed(hidden), batch.targets
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets) * counts
    missed = jnp.zeros_like(real).at[batch.rows].max(counts & (logits.argmax(-1) != targets))
    return RecallScore(batch.mean(losses), real & ~missed)
