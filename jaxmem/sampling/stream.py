"""Streaming: runs `decode_step` in a loop on the host, and yields each token.

The cache has a fixed size and prompts go in by chunks, so their length costs no compilation.
Several users decode together, each under their own Δ.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmem.models.attention import KV
from jaxmem.models.decoder import Decoder, Run
from jaxmem.models.fast_weights import Delta, in_layers
from jaxmem.models.forward import Cache
from jaxmem.models.layers import LayerCache
from jaxmem.sampling.constraints import StopAt, token_set
from jaxmem.sampling.decode import DecodeState, Generation, Policy, decode_step
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens

_CHUNK = 64


def _empty_cache(model: Decoder, delta: Delta, users: int, rows: int, slots: int) -> Cache:
    def empty(run: Run) -> LayerCache:
        leading = (users, *(len(run.layers),) * (len(run.layers) > 1), rows)
        if run.params.delta_net is not None:
            return run.params.delta_net.empty(*leading)
        shape = (*leading, model.config.kv_heads, slots, model.config.head_width)
        return KV(*(jnp.zeros(shape, model.embedding[...].dtype) for _ in KV._fields))

    runs = tuple(map(empty, model.runs_for(in_layers(delta))))
    return Cache(runs, jnp.zeros((users, rows, slots), bool))


@partial(jax.jit, donate_argnames="state")
def _step_of_users(
    policy: Policy, state: DecodeState, tokens: Tokens, start: Int[Array, ""]
) -> tuple[DecodeState, Generation]:
    def one(delta: Delta, keys: Array, state: DecodeState, tokens: Tokens) -> Any:
        return decode_step(policy._replace(fast_weights=delta, keys=keys), state, tokens, start)

    return jax.vmap(one)(policy.fast_weights, policy.keys, state, tokens)


def stream_tokens(
    model: Decoder,
    fast_weights: Delta,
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
    stop = StopAt(token_set(stops, model.config.vocab_size))
    keys = jax.vmap(jax.vmap(jax.random.key))(seeds)
    policy = Policy(model, fast_weights, keys, stop, sampler)
    users, rows = lengths.shape
    cache: Cache | None = _empty_cache(model, fast_weights, users, rows, context + _CHUNK)

    def feed(state: DecodeState, ids: np.ndarray, mask: np.ndarray, start: int) -> Any:
        tokens = Tokens(jnp.asarray(ids), jnp.asarray(mask))
        state, drawn = _step_of_users(policy, state, tokens, start)
        return state, np.asarray(drawn.tokens.ids), np.array(state.active)

    for start in range(0, width, _CHUNK):  # of what is drawn here, only the last is kept
        last = Tokens(jnp.asarray(ids[..., -1:]), jnp.asarray(mask[..., -1:]))
        state = jax.vmap(partial(DecodeState.start, stop))(last)._replace(cache=cache)
        chunk = np.s_[..., start : start + _CHUNK]
        state, drawn, active = feed(state, ids[chunk], mask[chunk], start)
        cache = state.cache
    for step in range(max_tokens if width else 0):
        if step:
            state, drawn, active = feed(
                state, drawn[..., None], active[..., None], width + step - 1
            )
        if not active.any():
            return
        yield np.where(active, drawn, -1)
