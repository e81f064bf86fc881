"""The read of a gated Δ: a memory layer from the middle of the residual stream to its end.

    a = softmaxⱼ(β cos(x − μ, kⱼ) + log gⱼ)        h′ = h + g Σⱼ aⱼ vⱼ

x is a token's state in the middle of the model, and h its last. The sum is over the tokens of the
slots that the row's question opened, gⱼ is the gate of token j's slot, and g is the gates' sum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

_SHARPNESS = 100.0  # β: two places in one answer differ by about 0.05 in their cosine, or more
_SHUT = 1e-12  # a smaller gate counts as 0, since the gradient of its logarithm may overflow


class OpenSlots(NamedTuple):
    """Δ for one batch of rows: the stored tokens that each row's question gives it access to."""

    keys: Float[Array, "rows tokens width"]
    values: Float[Array, "rows tokens width"]
    gates: Float[Array, "rows tokens"]
    """Of each token's slot."""
    openness: Float[Array, "rows"]
    """The sum of the slots' gates: exactly 0 where the gate is shut, and at most 1."""
    nearest: Float[Array, "rows"]
    """The nearest slot's score for the question, up to 1."""
    centres: Float[Array, "rows width"]
    """μ, the same in each row."""


def unit(x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
    """At length 1. Zeros stay zeros."""
    return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-24)


def token_keys(middle: Float[Array, "*rows width"], centre: Array) -> Float[Array, "*rows width"]:
    return unit(unit(middle) - centre)


def read_slots(slots: OpenSlots, middle: Float[Array, "batch time width"]) -> Array:
    """What Δ adds to the last residual stream. `batch` may hold the rows several times over."""
    states = rearrange(middle, "(copies rows) t d -> copies rows t d", rows=len(slots.gates))
    keys = token_keys(states, slots.centres[:, None])
    cosines = jnp.einsum("crtd,rkd->crtk", keys, slots.keys, precision="highest")
    is_open = slots.gates[:, None] > _SHUT
    scores = _SHARPNESS * cosines + jnp.log(jnp.where(is_open, slots.gates[:, None], 1))
    shares = jax.nn.softmax(jnp.where(is_open, scores, -1e9)) * slots.openness[:, None, None]
    added = jnp.einsum("crtk,rkd->crtd", shares, slots.values, precision="highest")
    return added.reshape(middle.shape).astype(middle.dtype)
