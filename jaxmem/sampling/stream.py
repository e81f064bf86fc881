"""Decoding that hands over each token as it comes, for several users with a Δ each.

The cache has a fixed size and prompts go in by chunks, so their length costs no compilation.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmem.models.attention import KV
from jaxmem.models.decoder import Decoder, Run
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.forward import Cache, forward
from jaxmem.models.layers import LayerCache
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens

_CHUNK = 64


def _empty_cache(model: Decoder, delta: FastWeights, users: int, rows: int, slots: int) -> Cache:
    def empty(run: Run) -> LayerCache:
        leading = (users, *(len(run.layers),) * (len(run.layers) > 1), rows)
        if run.params.delta_net is not None:
            return run.params.delta_net.empty(*leading)
        shape = (*leading, model.config.kv_heads, slots, model.config.head_width)
        return KV(*(jnp.zeros(shape, model.embedding[...].dtype) for _ in KV._fields))

    runs = tuple(map(empty, model.runs_for(delta)))
    return Cache(runs, jnp.zeros((users, rows, slots), bool))


@partial(jax.jit, donate_argnames="cache")
def _feed(
    model: Decoder,
    sampler: Sampler,
    start: Int[Array, ""],
    fast_weights: FastWeights,
    cache: Cache,
    tokens: Tokens,
    seeds: Int[Array, "users rows"],
) -> tuple[Int[Array, "users rows"], Cache]:
    """Puts `tokens` in the cache from the slot `start`, and draws the token after them."""

    def draw(seed: Array, position: Array, logits: Array) -> Array:
        return sampler.draw(jax.random.fold_in(jax.random.key(seed), position), logits)[0]

    def user(delta: FastWeights, cache: Cache, tokens: Tokens, seeds: Array) -> tuple[Array, Cache]:
        after = forward(model, tokens, delta, cache=cache, start=start)
        logits = model.unembed(after.hidden[:, -1])
        return jax.vmap(draw)(seeds, after.cache.mask.sum(1), logits), after.cache

    return jax.vmap(user)(fast_weights, cache, tokens, seeds)


def stream_tokens(
    model: Decoder,
    fast_weights: FastWeights,
    prompts: Sequence[Sequence[Sequence[int]]],
    seeds: np.ndarray,
    *,
    context: int,
    max_tokens: int,
    stops: Sequence[int],
    sampler: Sampler,
) -> Iterator[np.ndarray]:
    """Yields each row's next token, [users, rows], or -1 once the row has stopped.

    Args:
        fast_weights: with a leading axis of users.
        prompts: [users][rows] token ids. An empty one is padding.
        seeds: [users, rows]. A row's sample depends on its seed, and not on the other rows.
        context: no prompt and its reply are longer than this together.
    """
    lengths = np.array([[len(row) for row in rows] for rows in prompts])
    width = -(-int(lengths.max()) // _CHUNK) * _CHUNK
    mask = np.arange(width) >= width - lengths[..., None]  # every prompt ends in the last column
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = [token for rows in prompts for row in rows for token in row]
    cache = _empty_cache(model, fast_weights, len(prompts), len(prompts[0]), context + _CHUNK)

    def feed(start: int, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        nonlocal cache
        tokens = Tokens(jnp.asarray(ids), jnp.asarray(mask))
        drawn, cache = _feed(model, sampler, start, fast_weights, cache, tokens, seeds)
        return np.asarray(drawn)

    for start in range(0, width, _CHUNK):
        drawn = feed(start, ids[..., start : start + _CHUNK], mask[..., start : start + _CHUNK])
    active = lengths > 0
    for step in range(max_tokens if width else 0):
        if step:
            drawn = feed(width + step - 1, drawn[..., None], active[..., None])
        active = active & ~np.isin(drawn, stops)
        if not active.any():
            return
        yield np.where(active, drawn, -1)
