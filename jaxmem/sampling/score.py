"""The log-probabilities of tokens that were already sampled, in one pass that has a gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import map_batches, take
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Delta
from jaxmem.models.forward import Cache, forward
from jaxmem.sampling.constraints import Constraint
from jaxmem.sampling.decode import Generation
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens, join

LOGIT_BLOCK = 64
"""Logits exist for this many tokens at a time, in the backward pass too."""


class Scores(NamedTuple):
    """Per-token scores. Log-probabilities and entropies are 0 for forced tokens and padding."""

    log_probs: Float[Array, "*rows time"]
    entropies: Float[Array, "*rows time"]
    """Of the distribution that each token was drawn from. They carry no gradient."""
    states: Float[Array, "*rows time width"]
    """The last layer's at each token, after the final norm. Nor do these."""


class _Choice(NamedTuple):
    hidden: Float[Array, "*tokens width"]
    state: Any
    token: Int[Array, "*tokens"]
    chosen: Bool[Array, "*tokens"]


def score(
    model: Decoder,
    prompts: Tokens,
    generation: Generation,
    *,
    constraint: Constraint,
    sampler: Sampler,
    fast_weights: Delta,
    prefix: Cache | None = None,
    remat: bool = False,
) -> Scores:
    """With the arguments that `generate` had, this gives `generation.log_probs` again."""
    tokens, rows = generation.tokens, len(prompts.ids)
    hidden = forward(model, join(prompts, tokens), fast_weights, prefix=prefix, remat=remat).hidden
    last = jnp.where(prompts.mask, jnp.arange(prompts.width), 0).max(1)
    first = hidden[jnp.arange(rows), last, None]
    predicting = jnp.concatenate([first, hidden[:, prompts.width : -1]], 1)

    def states_of(prompt: Tokens, ids: Array) -> Any:
        start = constraint.start(prompt)
        return jax.lax.scan(lambda at, token: (constraint.advance(at, token), at), start, ids)[1]

    def score_one(choice: _Choice) -> list[Array]:
        allowed = constraint.allowed(choice.state) | ~choice.chosen
        log_probs = sampler.log_probs(jnp.where(allowed, model.unembed(choice.hidden), -jnp.inf))
        entropy = jax.scipy.special.entr(jnp.exp(jax.lax.stop_gradient(log_probs))).sum()
        return [jnp.where(choice.chosen, x, 0) for x in (log_probs[choice.token], entropy)]

    states = jax.vmap(states_of)(prompts, tokens.ids)
    choices = _Choice(predicting, states, tokens.ids, generation.chosen)
    flat = jax.tree.map(lambda x: rearrange(x, "rows time ... -> (rows time) ..."), choices)
    # With the chosen tokens first, the blocks of all the others are skipped.
    order = jnp.argsort(~flat.chosen, stable=True)
    scores = map_batches(jax.vmap(score_one), take(flat, order), flat.chosen[order], LOGIT_BLOCK)
    log_probs, entropies = (x[jnp.argsort(order)].reshape(tokens.ids.shape) for x in scores)
    at_tokens = model.norm(jax.lax.stop_gradient(hidden[:, prompts.width :]))
    return Scores(log_probs, entropies, jax.lax.stop_gradient(at_tokens))
