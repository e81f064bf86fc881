"""The stream: a fixed text, shown one chunk at a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Int

from jaxmem.batching import take
from jaxmem.envs.base import Observation, Spans
from jaxmem.memory.rows import Pairs
from jaxmem.tokens import Tokens


class Chunk(NamedTuple):
    """One step of a stream. With a leading axis of steps, a segment."""

    spans: Tokens
    done: Bool[Array, "*steps"]
    pairs: Pairs | None = None


class Exchange(NamedTuple):
    """One step of a dialogue: the agent replies to the newest turns, and then reads them."""

    brief: Tokens
    """Who it is to be. If this is empty, it does not reply."""
    evidence: Tokens
    newest: Tokens
    turn: Int[Array, "*steps"]
    heard: Chunk


@dataclass(frozen=True)
class Stream:
    """The environment that shows a fixed text. Its state is the number of spans shown so far."""

    def reset(self) -> Int[Array, ""]:
        return jnp.int32(0)

    def step(self, state: Array, inputs: Chunk, actions: Tokens) -> tuple[Array, Observation]:
        real = inputs.spans.mask.any(-1)
        spans = Spans(inputs.spans, state + real.cumsum(dtype=jnp.int32) - 1, inputs.pairs)
        return state + real.sum(dtype=jnp.int32), Observation(spans, inputs.done)


class StreamShape(NamedTuple):
    context_budget: int
    span_tokens: int
    join_turns: bool = False
    context_spans: int = 0

    @property
    def spans(self) -> int:
        """The most in the context: by default, enough to fill it with spans that are half full."""
        return self.context_spans or 2 * self.context_budget // self.span_tokens - 1


def plan_steps(lengths: Sequence[int], shape: StreamShape) -> list[list[int]]:
    """The spans of each step: as many as the context holds, so that every step ends in a write.

    Under `vmap` every episode pays for a step in which any writes, so none should be idle.
    """
    steps: list[list[int]] = []
    used = 0
    for number, length in enumerate(lengths):
        if not steps or used + length > shape.context_budget or len(steps[-1]) == shape.spans:
            steps.append([])
            used = 0
        steps[-1].append(number)
        used += length
    return steps


def stream_segments(
    spans: Sequence[Sequence[int]], shape: StreamShape, steps: int, pairs: Pairs | None = None
) -> list[Chunk]:
    """Cuts a stream into segments of one shape, and marks its end with an extra step.

    Args:
        spans: each span's token ids, at most `shape.span_tokens` of them.
        shape: the context's budget, which sets how many spans a step shows.
        steps: the steps in a segment.
        pairs: ready pairs for each span, [spans, pairs_per_span].

    Returns:
        Segments for `read`, each with `spans` [steps, shape.spans, span_tokens], `done` [steps] and
            any `pairs`.
    """
    plan = plan_steps([len(span) for span in spans], shape)
    # The gathering is done in numpy, where an input's length costs no compilation.
    table = jax.tree.map(lambda x: np.concatenate([x, np.zeros((1, *x.shape[1:]), x.dtype)]), pairs)

    def segments() -> Iterator[Chunk]:
        for first in range(0, len(plan) + 1, steps):
            numbers = np.full((steps, shape.spans), -1)
            for row, step in zip(numbers, plan[first : first + steps], strict=False):
                row[: len(step)] = step
            flat = Tokens.batch(
                [spans[n] if n >= 0 else [] for n in numbers.flat], shape.span_tokens
            )
            tokens = jax.tree.map(lambda x: rearrange(x, "(t s) w -> t s w", t=steps), flat)
            done = first + np.arange(steps) == len(plan)
            yield jax.tree.map(jnp.asarray, Chunk(tokens, done, take(table, numbers)))

    return list(segments())
