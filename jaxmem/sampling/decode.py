"""Batched prefill, then KV-cached decoding in a `while_loop`."""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import in_any, take
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.forward import Cache, forward
from jaxmem.sampling.constraints import Constraint
from jaxmem.sampling.flow import Guide, guided_token
from jaxmem.sampling.sampler import GREEDY, Sampler
from jaxmem.tokens import Tokens


class Generation(NamedTuple):
    tokens: Tokens
    """[rows, max_tokens], with the token that ended each row."""
    log_probs: Float[Array, "rows max_tokens"]
    """Of each token, under the constraint and the sampler. 0 for forced tokens and padding."""
    chosen: Bool[Array, "rows max_tokens"]
    """Where the model had a choice: the tokens that a policy gradient should reach."""


class _Decoding(NamedTuple):
    step: Int[Array, ""]
    cache: Cache
    states: Any
    active: Bool[Array, "rows"]
    output: Generation


@jax.jit
def prefill(model: Decoder, prefix: Tokens, fast_weights: FastWeights | None = None) -> Cache:
    """Reads one sequence that many prompts start with. Use the result under the same Δ only."""
    chex.assert_rank(prefix.ids, 1)
    return forward(model, take(prefix, None), fast_weights or {}).cache


@partial(jax.jit, static_argnames="max_tokens")
def generate(
    model: Decoder,
    prompts: Tokens,
    key: Array,
    *,
    max_tokens: int,
    constraint: Constraint,
    sampler: Sampler = GREEDY,
    fast_weights: FastWeights | None = None,
    prefix: Cache | None = None,
    guide: Guide | None = None,
) -> Generation:
    """Continues each prompt under one Δ, until every row has finished or has `max_tokens`.

    An empty prompt is padding and generates nothing. For a Δ per episode, `vmap` this function.
    Nothing is differentiated here: `score` gives the same log-probabilities with gradients.

    Args:
        prompts: [rows, time].
        key: one key, or one for each row, which makes a row independent of its place in the batch.
        prefix: the `prefill` of tokens that come before every prompt.
        guide: choose each token by its flow, in place of the sampler.
    """
    chex.assert_rank(prompts.ids, 2)
    model, delta, prefix = jax.lax.stop_gradient((model, fast_weights or {}, prefix))
    rows = jnp.arange(len(prompts.ids))
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    keys = key if key.ndim else jax.vmap(partial(jax.random.fold_in, key))(rows)
    contexts = [prompts] if guide is None else [prompts, guide.prompts]

    def choose(key: Array, logits: Array, state: Any, step: Array) -> tuple[Array, Array, Array]:
        allowed = constraint.allowed(state)
        prior, *posterior = jnp.where(allowed, logits, -jnp.inf)
        if guide is not None:
            return *guided_token(prior, posterior[0], guide.top_p), allowed.sum() > 1
        return *sampler.draw(jax.random.fold_in(key, step), prior), allowed.sum() > 1

    def emit(c: _Decoding, hidden: Float[Array, "contexts*rows width"]) -> _Decoding:
        logits = model.unembed_step(hidden).reshape(len(contexts), len(rows), -1)
        ids, log_probs, chosen = jax.vmap(choose, (0, 1, 0, None))(keys, logits, c.states, c.step)
        new = Generation(Tokens(ids, c.active), log_probs, chosen)
        new = jax.tree.map(lambda x: jnp.where(c.active, x, jnp.zeros_like(x)), new)
        output = jax.tree.map(lambda all_, x: all_.at[:, c.step].set(x), c.output, new)
        states = jax.vmap(constraint.advance)(c.states, ids)
        active = c.active & ~jax.vmap(constraint.finished)(states)
        return _Decoding(c.step + 1, c.cache, states, active, output)

    def decode(c: _Decoding) -> _Decoding:
        fed = jax.tree.map(
            lambda x: jnp.tile(x[:, c.step - 1, None], (len(contexts), 1)), c.output.tokens
        )
        start = prompts.width + c.step - 1
        after = forward(model, fed, delta, prefix=prefix, cache=c.cache, start=start)
        return emit(c._replace(cache=after.cache), after.hidden[:, 0])

    def unfinished(c: _Decoding) -> Array:
        # With a condition of its own for each episode, `vmap` would copy the cache at every step.
        return (c.step < max_tokens) & in_any(c.active.any())

    shown = jax.tree.map(lambda *xs: jnp.concatenate(xs), *contexts)
    read = forward(model, shown, delta, prefix=prefix)
    last = jnp.where(shown.mask, jnp.arange(prompts.width), 0).max(1)
    nothing = Tokens.empty(len(rows), max_tokens)
    log_probs = nothing.ids.astype(jnp.promote_types(read.hidden.dtype, jnp.float32))
    first = _Decoding(
        step=jnp.array(0),
        cache=read.cache.grow(max_tokens),
        states=jax.vmap(constraint.start)(prompts),
        active=prompts.mask.any(1),
        output=Generation(nothing, log_probs, nothing.mask),
    )
    first = emit(first, read.hidden[jnp.arange(len(last)), last])
    return jax.lax.while_loop(unfinished, decode, first).output
