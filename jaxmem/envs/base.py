"""The environment protocol and its observations."""

from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Bool, Int

from jaxmem.memory.rows import Pairs
from jaxmem.tokens import Tokens


class Spans(NamedTuple):
    """Pieces of text, each as much as one extraction reads. An empty span is padding."""

    tokens: Tokens
    numbers: Int[Array, "spans"]
    """Each span's place in the episode, from 0."""
    pairs: Pairs | None
    """[spans, pairs_per_span]. If given, they are written and nothing is extracted."""

    @property
    def real(self) -> Bool[Array, "spans"]:
        return self.tokens.mask.any(-1)

    def where(self, keep: Bool[Array, "spans"]) -> "Spans":
        return self._replace(tokens=self.tokens.where(keep))


class Observation(NamedTuple):
    """What the environment shows the agent in one step."""

    spans: Spans
    """No more than the context can hold."""
    done: Bool[Array, ""]
    """The input is over. It comes with no spans, and is the cue for a last write."""


class Cue(NamedTuple):
    """The input of a step in which the agent acts first. With a leading axis, a segment."""

    text: Tokens
    """What the agent is told. If it is empty, it does not act."""
    fresh: Bool[Array, "*steps"]
    """It differs from the last step's."""
    task: Int[Array, "*steps"]
    turn: Int[Array, "*steps"]
    done: Bool[Array, "*steps"]


class Environment(Protocol):
    """Pure `reset` and `step` functions on a hashable value."""

    def reset(self) -> Any: ...

    def step(self, state: Any, inputs: Any, actions: Tokens) -> tuple[Any, Observation]:
        """`inputs` is one step of the segment that is being scanned.

        `actions` has a row for each turn, which is empty until the agent has taken it.
        """
