"""Choosing the next token from logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmem.errors import require


def nucleus(logits: Float[Array, "*rows vocab"], top_p: float) -> Bool[Array, "*rows vocab"]:
    """The fewest tokens that hold `top_p` of the probability, and any tied with the last."""
    ranked = jnp.sort(logits, descending=True)
    probs = jax.nn.softmax(ranked)
    needed = (probs.cumsum(-1) - probs < top_p) & (probs > 0)
    return logits >= ranked.min(-1, where=needed, initial=jnp.inf, keepdims=True)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Sampler:
    """Greedy decoding, or sampling with a temperature, top-k and top-p."""

    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """Keep this many tokens, and any tied with the last. 0 keeps all."""
    top_p: float = 1.0
    """Then keep the fewest tokens that hold this much probability."""

    def __post_init__(self) -> None:
        require(self.temperature >= 0, "temperature must be 0 or more.")
        require(self.top_k >= 0, "top_k must be 0 or more.")
        require(0 < self.top_p <= 1, "top_p must be above 0 and at most 1.")

    def log_probs(self, logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows vocab"]:
        """Applies the temperature, top-k and top-p. Greedy decoding applies none of them.

        Args:
            logits: [*rows, vocab].

        Returns:
            Log-probabilities of the same shape, with −∞ at the tokens that are cut off.
        """
        if self.temperature == 0:
            return jax.nn.log_softmax(logits)
        logits = logits / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            least = jax.lax.top_k(logits, self.top_k)[0][..., -1:]
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        if self.top_p < 1:
            logits = jnp.where(nucleus(logits, self.top_p), logits, -jnp.inf)
        return jax.nn.log_softmax(logits)

    def draw(self, key: Array, logits: Float[Array, "vocab"]) -> tuple[Int[Array, ""], Array]:
        """Draws one token.

        Args:
            key: a PRNG key, which greedy decoding ignores.
            logits: [vocab].

        Returns:
            The token and its log-probability, both scalars.
        """
        log_probs = self.log_probs(logits)
        token = logits.argmax() if self.temperature == 0 else jax.random.categorical(key, log_probs)
        return token.astype(jnp.int32), log_probs[token]


GREEDY = Sampler()
