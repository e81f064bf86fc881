"""The gated delta rule as matrix products over chunks of tokens.

With γ_i the decay from a chunk's start to its token i, and Γ_ij that from token j to token i:

    U = (I + A)⁻¹ β (V − γ K S)       A_ij = β_i Γ_ij k_i·k_j for j < i
    O = γ Q S + (Γ ∘ Q Kᵀ) U          S′ = γ_last S + (Γ_last K)ᵀ U

`within` and `advance` use nothing that a TPU kernel lacks, so that kernel calls them too.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmem_kernels.delta.reference import Steps

_dot = partial(jnp.matmul, precision="highest")


class Within(NamedTuple):
    """All of a chunk that does not depend on the state."""

    from_start: jax.Array
    """γ, [chunk, 1]."""
    to_end: jax.Array
    """Γ_last, [chunk, 1]."""
    scores: jax.Array
    """Γ ∘ Q Kᵀ"""
    untangle: jax.Array | None
    """(I + A)⁻¹, or None without erasing."""


def _places(size: int) -> list[jax.Array]:
    return [jax.lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1)]


def _inverse(a: jax.Array) -> jax.Array:
    """(I + A)⁻¹ for the part of A below its diagonal, from diagonal blocks that double in size.

    The shorter series (I − A)(I + A²)(I + A⁴)… cancels huge terms when keys repeat.
    """
    row, column = _places(len(a))

    def joining(level: int) -> jax.Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), a, 0)

    inverse = (row == column).astype(a.dtype) - joining(0)
    for level in range(1, (len(a) - 1).bit_length()):
        inverse -= _dot(_dot(inverse, joining(level)), inverse)
    return inverse


def within(chunk: Steps, erase: bool) -> Within:
    """For one head. Each decay is its own sum: a difference of running totals would lose a slow
    decay that follows a fast one."""
    keys, logs = chunk.keys, chunk.log_decays
    row, column = _places(len(keys))
    up_to, spread = (row >= column).astype(logs.dtype), jnp.broadcast_to(logs, row.shape)
    between = up_to * jnp.exp(_dot(up_to, jnp.where(row > column, spread, 0)))
    return Within(
        from_start=jnp.exp((up_to * spread.T).sum(1, keepdims=True)),
        to_end=jnp.exp(((1 - up_to) * spread.T).sum(1, keepdims=True)),
        scores=between * _dot(chunk.queries, keys.T),
        untangle=_inverse(chunk.strengths * between * _dot(keys, keys.T)) if erase else None,
    )


def advance(state: jax.Array, chunk: Steps, erase: bool) -> tuple[jax.Array, jax.Array]:
    """One head's state after a chunk, and its outputs."""
    from_start, to_end, scores, untangle = within(chunk, erase)
    if untangle is None:
        written = chunk.strengths * chunk.values
    else:
        news = chunk.values - from_start * _dot(chunk.keys, state)
        written = _dot(untangle, chunk.strengths * news)
    outputs = from_start * _dot(chunk.queries, state) + _dot(scores, written)
    decay = jnp.exp(jnp.broadcast_to(chunk.log_decays, written.shape).sum(0, keepdims=True))
    return decay * state + _dot(chunk.keys.T, to_end * written), outputs


def in_chunks(steps: Steps, size: int) -> Steps:
    """[chunks, size, heads, width]. The last chunk is filled with steps that change nothing."""

    def split(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, -len(x) % size), (0, 0), (0, 0)]).reshape(-1, size, *x.shape[1:])

    return Steps(*map(split, steps))


def chunked(steps: Steps, state: jax.Array, erase: bool) -> tuple[jax.Array, jax.Array]:
    # A longer chunk is more arithmetic in fewer steps, which only an accelerator gains by.
    time, size = len(steps.keys), 16 if jax.default_backend() == "cpu" else 64
    every_head = jax.vmap(partial(advance, erase=erase), in_axes=(0, 1), out_axes=(0, 1))
    state, outputs = jax.lax.scan(every_head, state, in_chunks(steps, min(size, time)))
    return outputs.reshape(-1, *outputs.shape[2:])[:time], state
