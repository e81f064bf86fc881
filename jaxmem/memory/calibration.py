"""Statistics of the keys of ordinary text, at the projections that a rule writes to."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmem.batching import in_batches, take
from jaxmem.memory.factorisations import cholesky, dot
from jaxmem.memory.objective import run_prefix, run_tail, run_trunk, split_model
from jaxmem.memory.rows import Batch, WriteBatch, pack_rows
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights, LowRank, Site
from jaxmem.models.parts import projection_shape
from jaxmem.tokens import Tokens

PROMPT_WEIGHT = 0.25  # so that the few keys that predict answers are about half of C
_TOKEN_DAMPING = 0.1
_HEAD_BLOCK = 4096  # rows
_LINE = 256  # tokens that go through the model at once


class Calibration(NamedTuple):
    """Key moments and the residual stream's norm, measured on ordinary text."""

    moments: dict[Site, Float[Array, "inputs inputs"]]
    """The weighted mean of k kᵀ over the keys k."""
    first_keys: dict[Site, Float[Array, "rows inputs"]]
    """For each row that was measured, the key that predicts the start of its answer."""
    residual_norm: Float[Array, ""]
    """The mean norm of the residual stream before the first site, where answers are predicted."""


def whitening(moment: Float[Array, "f f"], damping: float) -> Float[Array, "f f"]:
    """W with W Wᵀ = (C + damping · trace(C)/f · I)⁻¹: for ordinary keys, k·W is about white."""
    identity = jnp.eye(len(moment), dtype=moment.dtype)
    return cholesky(moment + damping * moment.diagonal().mean() * identity).inverse.T


class Moments(NamedTuple):
    mean: Float[Array, "width"]
    covariance: Float[Array, "width width"]


def moments(rows: Float[Array, "rows width"], weights: Float[Array, "rows"]) -> Moments:
    shares = weights / weights.sum()
    mean = dot(shares, rows)
    return Moments(mean, dot((rows - mean).T * shares, rows - mean))


def damped_solve(matrix: Float[Array, "n n"], right: Array, damping: float) -> Array:
    root = whitening(matrix, damping)
    return dot(root, dot(root.T, right))


@jax.jit
def token_statistics(
    model: Decoder, gain: Float[Array, "width"] | float = 1.0
) -> tuple[Float[Array, "width"], Float[Array, "width width"]]:
    """The mean of the head's rows times `gain`, and the inverse of their covariance.

    The head is read a block at a time: a large model's is gigabytes.
    """
    size, width, dtype = model.config.vocab_size, model.config.width, model.memory_dtype
    blocks = in_batches((jnp.arange(size), jnp.ones((size, 1), dtype)), min(size, _HEAD_BLOCK))

    def mean_of(total: Callable[[Array], Array], centre: Array) -> Array:
        def add(sums: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            ids, real = block
            return sums + total((model.readout(ids) * gain - centre) * real), None

        return jax.lax.scan(add, total(jnp.zeros((1, width), dtype)), blocks)[0] / size

    mean = mean_of(lambda rows: rows.sum(0), jnp.zeros(width, dtype))
    covariance = mean_of(lambda rows: dot(rows.T, rows), mean)
    return mean, damped_solve(covariance, jnp.eye(width, dtype=dtype), _TOKEN_DAMPING)


def output_gain(model: Decoder, down: Site, keys: Float[Array, "rows inputs"]) -> Array | float:
    """How far the residual stream moves for a unit of the MLP's output, at ordinary `keys`."""
    scale, norm = model.config.residual_scale, model.layer(down.layer).mlp_output_norm
    if norm is None:
        return scale
    lengths = jnp.linalg.norm(dot(keys, model.weight(down)), axis=1)
    return scale * jnp.linalg.norm(norm.gain.astype(keys.dtype)) / lengths.mean()


def scatter(keys: Float[Array, "rows f"], groups: Int[Array, "rows"]) -> Float[Array, "f f"]:
    """The covariance of keys within their groups. A group of one adds nothing."""
    same = (groups[:, None] == groups).astype(keys.dtype)
    shares = same / same.sum(1, keepdims=True)
    offsets = keys - dot(shares, keys)
    return dot(offsets.T, offsets) / jnp.maximum(len(keys) - shares.trace(), 1)


@jax.ensure_compile_time_eval()  # so that `jax.eval_shape` can calibrate
def first_lines(generic: WriteBatch, tokens: int, *, count_prompts: bool) -> tuple[Batch, int]:
    """The first rows that hold `tokens` tokens, packed into lines, and how many they are."""
    rows = generic.rows
    totals = np.cumsum(rows.tokens.length if count_prompts else rows.targets.sum(1))
    if totals[-1] < tokens:
        logging.getLogger(__name__).warning(
            "Calibrating on %d tokens, fewer than the %d asked for.", totals[-1], tokens
        )
    rows = take(rows, slice(int(np.searchsorted(totals, tokens)) + 1))
    line = max(_LINE, rows.tokens.width)
    lines = pack_rows(generic.replace(rows=rows), line, line)
    return take(lines, slice(int(lines.tokens.mask.any((1, 2)).sum()))), len(rows.real)


def probes(model: Decoder, sites: Sequence[Site]) -> FastWeights:
    """Fast weights of zero, so that the forward pass returns each site's keys."""
    zeros = partial(jnp.zeros, dtype=model.memory_dtype)
    shapes = {site: projection_shape(model.config, site.projection) for site in sites}
    return {site: LowRank(zeros((i, 1)), zeros((1, o))) for site, (i, o) in shapes.items()}


def calibrate(
    model: Decoder, sites: Sequence[Site], generic: WriteBatch, tokens: int, prompt_weight: float
) -> Calibration:
    """Measures the first rows of `generic` that hold `tokens` tokens of any weight.

    A key that predicts an answer token has the weight 1, and every other, the prefix's too,
    `prompt_weight`.
    """
    lines, rows = first_lines(generic, tokens, count_prompts=prompt_weight > 0)
    return _measure(model, tuple(sites), rows, generic.prefix, lines, prompt_weight)


@partial(jax.jit, static_argnames=("sites", "rows"))
def _measure(
    model: Decoder,
    sites: tuple[Site, ...],
    rows: int,
    prefix: Tokens,
    batches: Batch,
    prompt_weight: float,
) -> Calibration:
    dtype = model.memory_dtype
    split = split_model(model, sites, prefix)
    zero = probes(model, sites)
    opening = run_prefix(split, zero)

    def weighted_sum(keys: Float[Array, "1 time f"], weights: Float[Array, "time"]) -> Array:
        return dot(keys[0].T * weights, keys[0])

    def add(sums: Calibration, batch: Batch) -> tuple[Calibration, Array]:
        hidden = run_trunk(split, batch)
        keys = run_tail(split, batch, hidden, zero, opening.cache).keys
        real = batch.targets.mask
        weights = (prompt_weight * batch.tokens.mask[0]).astype(dtype)
        weights = weights.at[jnp.where(real, batch.places, len(weights))].set(1, mode="drop")
        row = jnp.where(batch.opens_answer, batch.rows, rows)
        return Calibration(
            {s: sums.moments[s] + weighted_sum(k, weights) for s, k in keys.items()},
            {
                s: sums.first_keys[s].at[row].set(k[0, batch.places], mode="drop")
                for s, k in keys.items()
            },
            sums.residual_norm + jnp.linalg.norm(hidden[0, batch.places], axis=-1).sum(where=real),
        ), weights.sum()

    prefix_weights = (prompt_weight * prefix.mask).astype(dtype)
    start = Calibration(
        {site: weighted_sum(keys, prefix_weights) for site, keys in opening.keys.items()},
        {site: jnp.zeros((rows, len(a)), dtype) for site, (a, _) in zero.items()},
        jnp.zeros((), dtype),
    )
    sums, weights = jax.lax.scan(add, start, batches)
    total = weights.sum() + prefix_weights.sum()
    means = {site: moment / total for site, moment in sums.moments.items()}
    return Calibration(means, sums.first_keys, sums.residual_norm / batches.targets.mask.sum())
