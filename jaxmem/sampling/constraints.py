"""Decoding constraints: which tokens may be sampled next, and when a row is complete."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmem.models.tokenizer import Tokenizer
from jaxmem.tokens import Tokens


class Constraint(Protocol):
    """A state machine over one row's tokens. It must be a pytree, and so must its state."""

    def start(self, prompt: Tokens) -> Any: ...

    def allowed(self, state: Any) -> Bool[Array, "vocab"]:
        """At least one token. If it is exactly one, that token is forced."""

    def advance(self, state: Any, token: Int[Array, ""]) -> Any: ...

    def finished(self, state: Any) -> Bool[Array, ""]: ...


def token_set(ids: Iterable[int], vocab_size: int) -> Bool[Array, "vocab"]:
    """Makes a mask over the vocabulary.

    Args:
        ids: the tokens in the set.
        vocab_size: the model's vocabulary size.

    Returns:
        A boolean array [vocab] that is true at `ids`.
    """
    return jnp.asarray(np.isin(np.arange(vocab_size), list(ids)))


def spelled_like(
    tokenizer: Tokenizer, vocab_size: int, test: Callable[[str], object]
) -> Bool[Array, "vocab"]:
    """The ordinary tokens whose text passes a test."""
    return token_set((t for t, text in tokenizer.spellings.items() if test(text)), vocab_size)


class StopAt(NamedTuple):
    """Unconstrained decoding, up to and including the first token in the mask `stops`."""

    stops: Bool[Array, "vocab"]

    def start(self, prompt: Tokens) -> Bool[Array, ""]:
        return jnp.array(False)

    def allowed(self, state: Bool[Array, ""]) -> Bool[Array, "vocab"]:
        return jnp.ones_like(self.stops)

    def advance(self, state: Bool[Array, ""], token: Int[Array, ""]) -> Bool[Array, ""]:
        return state | self.stops[token]

    def finished(self, state: Bool[Array, ""]) -> Bool[Array, ""]:
        return state


class StopLaterAt(StopAt):
    """As `StopAt`, but the first token cannot be a stop. Its state is (begun, stopped)."""

    def start(self, prompt: Tokens) -> Bool[Array, "2"]:
        return jnp.zeros(2, bool)

    def allowed(self, state: Bool[Array, "2"]) -> Bool[Array, "vocab"]:
        return state[0] | ~self.stops

    def advance(self, state: Bool[Array, "2"], token: Int[Array, ""]) -> Bool[Array, "2"]:
        return state | jnp.array([True, self.stops[token]])

    def finished(self, state: Bool[Array, "2"]) -> Bool[Array, ""]:
        return state[1]
