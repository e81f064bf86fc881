"""CoT-Flow (arXiv 2601.09260): how far each token of a thought moves a model towards an answer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxmem.batching import take
from jaxmem.models.attention import KV
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.forward import forward
from jaxmem.sampling.sampler import nucleus
from jaxmem.tokens import Tokens, join

_AT_ONCE = 8  # beginnings of the thought


class Guide(NamedTuple):
    """For flow-guided decoding."""

    prompts: Tokens
    """The posterior contexts, which say that the answer is known. Shaped as the prompts are."""
    top_p: float


def guided_token(
    prior: Float[Array, "vocab"], posterior: Float[Array, "vocab"], top_p: float
) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """The largest log p_post − log p_prior in the prior's nucleus, and its log p_prior."""
    prior, posterior = jax.nn.log_softmax(prior), jax.nn.log_softmax(posterior)
    token = jnp.where(nucleus(prior, top_p), posterior - prior, -jnp.inf).argmax()
    return token.astype(jnp.int32), prior[token]


@jax.jit
def token_flows(
    model: Decoder,
    prompt: Tokens,
    thought: Tokens,
    cue: Tokens,
    answer: Tokens,
    fast_weights: FastWeights | None = None,
) -> Float[Array, "thought"]:
    """Computes each thought token's flow: v(s_i) = log p(y | x, s_≤i) − log p(y | x, s_<i).

    Args:
        model: θ₀.
        prompt: x. This and the next three are single sequences, [time].
        thought: s.
        cue: text between the thought and the answer, such as "The answer is". It is not scored.
        answer: y.
        fast_weights: Δ. None is no change.

    Returns:
        The flows in nats, [thought], with 0 at padding.
    """
    delta, before = fast_weights or {}, join(prompt, thought)
    cache = forward(model, take(before, None), delta).cache

    def likelihood(seen: Int[Array, ""]) -> Float[Array, ""]:
        mask = before.mask & (jnp.arange(before.width) < prompt.width + seen)
        # The last token of the context goes in again, because its state predicts the next.
        last = jnp.where(mask, jnp.arange(before.width), 0).argmax()
        mask = mask.at[last].set(False)
        row = join(Tokens(before.ids[last, None], jnp.ones(1, bool)), cue, answer).pack()
        if all(isinstance(run, KV) for run in cache.runs):
            after = forward(model, take(row, None), delta, prefix=cache._replace(mask=mask[None]))
        else:  # a recurrent state cannot be cut back
            after = forward(model, take(join(before._replace(mask=mask), row), None), delta)
        logits = model.unembed(after.hidden[0, -row.width : -1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, row.ids[1:])
        return -losses.sum(where=row.mask[1:] & (jnp.arange(len(losses)) >= cue.length))

    return jnp.diff(jax.lax.map(likelihood, jnp.arange(thought.width + 1), batch_size=_AT_ONCE))
