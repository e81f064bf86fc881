"""Rotary positions, and grouped-query attention over a shared prefix and each row's own tokens."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import in_batches, take
from jaxmem.models.config import DecoderConfig, LinearScaling
from jaxmem_kernels.attention import Attention, fused_attention
from jaxmem_kernels.choice import Problem, chosen
from jaxmem_kernels.reference import precision_for
from jaxmem_kernels.tuning import Trial

QUERY_BLOCK = 256
"""Queries are scored this many at a time, so memory is linear in the length of the context."""
FUSED_FROM = 1024
"""From so many tokens, a pass uses fused attention where the device has it."""


class KV(NamedTuple):
    """The cached keys and values of attention."""

    keys: Float[Array, "*layers rows kv_heads slots head_width"]
    values: Float[Array, "*layers rows kv_heads slots head_width"]


class Rotation(NamedTuple):
    """The rotary angles of a pass's tokens."""

    cos: Float[Array, "rows 1 time pairs"]
    sin: Float[Array, "rows 1 time pairs"]


class Layout(NamedTuple):
    """The positions and attention masks of one pass, which every layer shares."""

    rotation: Rotation
    sliding_rotation: Rotation | None
    positions: Int[Array, "rows slots"]
    """They count the prefix's tokens too."""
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
    if isinstance(scaling, LinearScaling):
        return frequencies / np.float32(scaling.factor)
    # Pairs that turn often within the original context keep their speed, and the slow ones are
    # slowed by `factor`, with a linear blend between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return (frequencies * (kept + (1 - kept) / scaling.factor)).astype(np.float32)


def make_layout(
    config: DecoderConfig,
    mask: Bool[Array, "rows slots"],
    start: Int[Array, ""] | int,
    time: int,
    prefix_mask: Array | None = None,
    segments: Array | None = None,
) -> Layout:
    """For a pass over the `time` slots from `start` on."""
    positions = positions_in(mask, segments) + (0 if prefix_mask is None else prefix_mask.sum())
    new = jax.lax.dynamic_slice_in_dim(positions, start, time, 1)[:, None]
    longest = mask.shape[1] + (0 if prefix_mask is None else prefix_mask.shape[1])

    def rotation(config: DecoderConfig) -> Rotation:
        """From a table: XLA would compute a cosine again for each head of each layer."""
        angles = np.arange(longest, dtype=np.float32)[:, None] * rotary_frequencies(config)
        return Rotation(*(jnp.take(f(angles), new, 0, mode="clip") for f in (np.cos, np.sin)))

    local = None
    if config.sliding:
        local = rotation(replace(config, rope_theta=config.sliding.rope_theta, rope_scaling=None))
    return Layout(rotation(config), local, positions, start, mask, prefix_mask, segments)


def rotate(x: Float[Array, "rows heads time head_width"], rotation: Rotation) -> Array:
    (cos, sin), half = rotation, rotation.cos.shape[-1]
    first, second, still = jnp.split(x, [half, 2 * half], axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*turned, still], axis=-1).astype(x.dtype)


def attend(
    queries: Float[Array, "rows heads time head_width"],
    own: KV,
    prefix: KV | None,
    layout: Layout,
    window: int | None = None,
) -> Float[Array, "rows heads time head_width"]:
    """Causal attention of scaled queries, to the last `window` tokens or to all.

    All rows read the one copy of `prefix`, which comes before their own.
    """
    time = queries.shape[2]
    whole = time == layout.mask.shape[1] and layout.segments is None
    if whole and time >= FUSED_FROM and (fused := _fused_for(queries, own, window)):
        return _attend_fused(fused, queries, own, prefix, layout, window)
    grouped = rearrange(queries, "r (h g) t d -> t r h g d", h=own.keys.shape[1])
    slots = layout.start + jnp.arange(time)
    if time <= QUERY_BLOCK:
        mixed = _attend_block(grouped, slots, own, prefix, layout, window)
    else:
        # Without the checkpoint a backward pass would keep every block's scores. Without the
        # barrier it would keep every block's mask, which a scan over layers hoists as a constant.
        grouped, slots = jax.lax.optimization_barrier((grouped, slots))
        block = jax.checkpoint(lambda x: _attend_block(x[0], x[1], own, prefix, layout, window))
        blocks = jax.lax.map(block, in_batches((grouped, slots), QUERY_BLOCK))
        mixed = rearrange(blocks, "blocks t ... -> (blocks t) ...")[:time]
    return rearrange(mixed, "t r h g d -> r (h g) t d")


def _fused_for(queries: Array, own: KV, window: int | None) -> Attention | None:
    (_, heads, time, width), stored = queries.shape, own.keys.dtype
    if stored != jnp.bfloat16:  # cuDNN refuses float32, and splash attention would round it
        return None

    def unpadded(kv: Array, queries: Array) -> Array:
        mask = jnp.ones((1, time), bool)
        layout = Layout(None, None, positions_in(mask, None), 0, mask, None, None)  # type: ignore[arg-type]
        return attend(queries * width**-0.5, KV(*kv), None, layout, window)

    kv = jax.ShapeDtypeStruct((2, 1, *own.keys.shape[1:]), stored)
    trial = Trial(unpadded, [kv, jax.ShapeDtypeStruct((1, heads, time, width), queries.dtype)], 2)
    problem = Problem(
        "attention", "window" if window else "causal", heads, width, time, stored.name
    )
    return fused_attention(chosen(problem, "auto", trial, queries))


def _attend_fused(
    fused: Attention,
    queries: Array,
    own: KV,
    prefix: KV | None,
    layout: Layout,
    window: int | None,
) -> Array:
    """With the prefix before each row and all padding moved after it, the mask is only causal."""
    (rows, _, time, _), mask = queries.shape, layout.mask
    if prefix is not None and layout.prefix_mask is not None:

        def after(shared: Array, x: Array, axis: int = 2) -> Array:
            return jnp.concatenate([jnp.repeat(shared, rows, 0), x], axis)

        own, mask = KV(*map(after, prefix, own)), after(layout.prefix_mask, mask, 1)
        queries = jnp.pad(queries, [(0, 0), (0, 0), (mask.shape[1] - time, 0), (0, 0)])

    def in_order(x: Array, order: Int[Array, "rows tokens"]) -> Array:
        return jax.vmap(lambda row, places: row[:, places])(x, order)

    order = jnp.argsort(~mask, axis=1, stable=True)
    q, k, v = (in_order(x.astype(own.keys.dtype), order) for x in (queries, *own))
    mixed = fused(q, k, v, window)
    return in_order(mixed, jnp.argsort(order, axis=1)[:, -time:]).astype(queries.dtype)


def _attend_block(
    queries: Array,
    slots: Int[Array, "time"],
    own: KV,
    prefix: KV | None,
    layout: Layout,
    window: int | None,
) -> Array:
    """Axes: t queries, r rows, h key-value heads, g queries per such head, s keys, d width."""
    time, rows, _, group, _ = queries.shape

    def distances(positions: Int[Array, "#rows keys"]) -> Int[Array, "rows time keys"]:
        return layout.positions[:, slots, None] - positions[:, None]

    visible = layout.mask[:, None] & (jnp.arange(layout.mask.shape[1]) <= slots[:, None])
    if layout.segments is not None:
        visible &= layout.segments[:, slots, None] == layout.segments[:, None]
    if window:
        visible &= distances(layout.positions) < window
    by_row = rearrange(queries, "t r h g d -> r h (t g) d")
    mixed, log_total = (
        rearrange(x, "r h (t g) d -> t r h g d", t=time)
        for x in _softmax_mix(by_row, own, jnp.repeat(visible, group, 1)[:, None])
    )
    if prefix is None or layout.prefix_mask is None:
        return mixed

    # Each set of keys has a softmax of its own, and the two are blended by their totals.
    visible = layout.prefix_mask[0]
    if window:
        near = distances(positions_in(layout.prefix_mask, None)) < window
        visible &= repeat(near, "r t s -> (t r g) s", g=group)
    together = rearrange(queries, "t r h g d -> h (t r g) d")
    shared, log_shared = (
        rearrange(x, "h (t r g) d -> t r h g d", t=time, r=rows)
        for x in _softmax_mix(together, take(prefix, 0), visible)
    )
    return mixed + jax.nn.sigmoid(log_shared - log_total) * (shared - mixed)


def _softmax_mix(
    queries: Float[Array, "*batch q d"], kv: KV, visible: Array
) -> tuple[Float[Array, "*batch q d"], Float[Array, "*batch q 1"]]:
    """The values mixed by a softmax of the scores, and the logarithm of that softmax's total."""
    stored = kv.keys.dtype
    product = partial(
        jnp.einsum, precision=precision_for(stored), preferred_element_type=queries.dtype
    )
    # A finite floor, not -inf: a row of padding sees nothing, and must not become NaN.
    scores = product("...qd,...sd->...qs", queries.astype(stored), kv.keys)
    scores = jnp.where(visible, scores, -1e30)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-1e30))
    weights = jnp.exp(scores - top)
    total = jnp.maximum(weights.sum(-1, keepdims=True), 1e-30)
    mixed = product("...qs,...sd->...qd", weights.astype(stored), kv.values)
    return mixed / total, top + jnp.log(total)
