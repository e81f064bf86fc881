"""Rotary positions, and grouped-query attention over a shared prefix and each row's own tokens."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import in_batches, take
from jaxmem.models.config import DecoderConfig

QUERY_BLOCK = 256
"""Queries are scored this many at a time, so memory is linear in the length of the context."""


class KV(NamedTuple):
    """The cached keys and values of attention."""

    keys: Float[Array, "*layers rows kv_heads slots head_width"]
    values: Float[Array, "*layers rows kv_heads slots head_width"]


class Layout(NamedTuple):
    """The positions and attention masks of one pass, which every layer shares."""

    cos: Float[Array, "rows 1 time pairs"]
    sin: Float[Array, "rows 1 time pairs"]
    start: Int[Array, ""] | int
    """The cache slot of the pass's first token."""
    mask: Bool[Array, "rows slots"]
    prefix_mask: Bool[Array, "1 prefix"] | None
    segments: Int[Array, "rows slots"] | None
    """Where a row packs several sequences, the one that each token belongs to."""


def at_least_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def positions_in(mask: Array, segments: Array | None) -> Int[Array, "rows slots"]:
    """The number of real tokens before each one in its sequence, so padding may sit anywhere."""
    before = mask.cumsum(1) - mask
    if segments is None:
        return before
    opens = segments != jnp.roll(segments, 1, axis=1)
    return before - jax.lax.cummax(before * opens, axis=1)


def rotary_frequencies(config: DecoderConfig) -> np.ndarray:
    """Radians per position, for each pair of a head's dimensions that turns."""
    turning = int(config.rotary_share * config.head_width)
    exponents = np.arange(0, turning, 2) / turning
    frequencies = 1 / (config.rope_theta**exponents).astype(np.float32)
    if (scaling := config.rope_scaling) is None:
        return frequencies
    # Pairs that turn often within the original context keep their speed, and the slow ones are
    # slowed by `factor`, with a linear blend between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return (frequencies * (kept + (1 - kept) / scaling.factor)).astype(np.float32)


def rotate(x: Float[Array, "rows heads time head_width"], layout: Layout) -> Array:
    half = layout.cos.shape[-1]
    first, second, still = jnp.split(x, [half, 2 * half], axis=-1)
    turned = [first * layout.cos - second * layout.sin, second * layout.cos + first * layout.sin]
    return jnp.concatenate([*turned, still], axis=-1).astype(x.dtype)


def attend(
    queries: Float[Array, "rows heads time head_width"], own: KV, prefix: KV | None, layout: Layout
) -> Float[Array, "rows heads time head_width"]:
    """Causal attention. All rows read the one copy of `prefix`, which comes before their own."""
    time = queries.shape[2]
    grouped = rearrange(queries, "r (h g) t d -> t r h g d", h=own.keys.shape[1])
    slots = layout.start + jnp.arange(time)
    if time <= QUERY_BLOCK:
        mixed = _attend_block(grouped, slots, own, prefix, layout)
    else:
        # Without the checkpoint a backward pass would keep every block's scores. Without the
        # barrier it would keep every block's mask, which a scan over layers hoists as a constant.
        grouped, slots = jax.lax.optimization_barrier((grouped, slots))
        block = jax.checkpoint(lambda x: _attend_block(x[0], x[1], own, prefix, layout))
        blocks = jax.lax.map(block, in_batches((grouped, slots), QUERY_BLOCK))
        mixed = rearrange(blocks, "blocks t ... -> (blocks t) ...")[:time]
    return rearrange(mixed, "t r h g d -> r (h g) t d")


def _attend_block(
    queries: Array, slots: Int[Array, "time"], own: KV, prefix: KV | None, layout: Layout
) -> Array:
    """Axes: t queries, r rows, h key-value heads, g queries per such head, s keys, d width."""
    time, rows, _, group, _ = queries.shape
    visible = layout.mask[:, None] & (jnp.arange(layout.mask.shape[1]) <= slots[:, None])
    if layout.segments is not None:
        visible &= layout.segments[:, slots, None] == layout.segments[:, None]
    by_row = rearrange(queries, "t r h g d -> r h (t g) d")
    mixed, log_total = (
        rearrange(x, "r h (t g) d -> t r h g d", t=time)
        for x in _softmax_mix(by_row, own, jnp.repeat(visible, group, 1)[:, None])
    )
    if prefix is None or layout.prefix_mask is None:
        return mixed

    # Each set of keys has a softmax of its own, and the two are blended by their totals.
    together = rearrange(queries, "t r h g d -> h (t r g) d")
    shared, log_shared = (
        rearrange(x, "h (t r g) d -> t r h g d", t=time, r=rows)
        for x in _softmax_mix(together, take(prefix, 0), layout.prefix_mask[0])
    )
    return mixed + jax.nn.sigmoid(log_shared - log_total) * (shared - mixed)


def _softmax_mix(
    queries: Float[Array, "*batch q d"], kv: KV, visible: Array
) -> tuple[Float[Array, "*batch q d"], Float[Array, "*batch q 1"]]:
    """The values mixed by a softmax of the scores, and the logarithm of that softmax's total."""
    product = partial(jnp.einsum, preferred_element_type=queries.dtype)
    scaled = (queries * queries.shape[-1] ** -0.5).astype(kv.keys.dtype)
    # A finite floor, not -inf: a row of padding sees nothing, and must not become NaN.
    scores = jnp.where(visible, product("...qd,...sd->...qs", scaled, kv.keys), -1e30)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-1e30))
    weights = jnp.exp(scores - top)
    total = jnp.maximum(weights.sum(-1, keepdims=True), 1e-30)
    mixed = product("...qs,...sd->...qd", weights.astype(kv.values.dtype), kv.values)
    return mixed / total, top + jnp.log(total)
