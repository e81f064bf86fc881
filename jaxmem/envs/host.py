"""Calls a Python tool from inside the scan. No other rollout has a host callback."""

import logging
import threading
from dataclasses import dataclass
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Int

from jaxmem.batching import bucket
from jaxmem.data.episodes import Task, Tool, Turn
from jaxmem.envs.base import Cue, Observation
from jaxmem.envs.spans import Span, cut_spans
from jaxmem.envs.stream import Chunk, Stream, StreamShape, plan_steps
from jaxmem.errors import require
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.tokens import Tokens, padded

# Each device of a mesh's row calls back, and all must get the reply that the first one got.
_one_call = threading.Lock()


@dataclass(frozen=True)
class HostEnvironment:
    """Wraps a tool. It gets every action so far, so it is stateless and can batch and resume."""

    tool: Tool
    tokenizer: Tokenizer
    shape: StreamShape

    def reset(self) -> Int[Array, ""]:
        return Stream().reset()

    def step(self, state: Array, inputs: Cue, actions: Tokens) -> tuple[Array, Observation]:
        acted = actions.length.at[inputs.turn].get(mode="fill", fill_value=0) > 0
        shapes = jax.eval_shape(lambda: Tokens.empty(self.shape.spans, self.shape.span_tokens))
        # Never under a `cond`, and unordered: `vmap` supports neither.
        spans = io_callback(self._show, shapes, inputs.task, actions, acted)
        return Stream().step(state, Chunk(spans, inputs.done), actions)

    def _show(self, task: Array, actions: Tokens, acted: Array) -> Tokens:
        with _one_call:
            spans = _reply(self, int(task), self.texts(actions))[1] if np.asarray(acted) else []
        rows = [span.ids for span in spans] + [[]] * (self.shape.spans - len(spans))
        return Tokens(*padded(rows, self.shape.span_tokens))  # type: ignore[arg-type]

    def texts(self, actions: Tokens) -> tuple[str, ...]:
        return tuple(self.tokenizer.decode(ids).strip() for ids in actions.to_lists() if ids)

    def transcript(self, task: int, actions: Tokens) -> tuple[list[Turn], list[Span]]:
        """All that the actions were shown. After a resume, the tool is asked for it again."""
        turns: list[Turn] = []
        spans: list[Span] = []
        texts = self.texts(actions)
        for count in range(1, len(texts) + 1):
            new, cut = _reply(self, task, texts[:count])
            spans += [s._replace(turns=tuple(len(turns) + n for n in s.turns)) for s in cut]
            turns += new
        if self.shape.spans == 1:  # the scan has joined each reply to those before it
            spans = [span._replace(turns=tuple(range(span.turns[-1] + 1))) for span in spans]
        return turns, spans


@lru_cache(maxsize=4096)
def _reply(
    environment: HostEnvironment, task: int, actions: tuple[str, ...]
) -> tuple[list[Turn], list[Span]]:
    turns, shape = list(environment.tool(task, actions)), environment.shape
    require(all(isinstance(turn, Turn) for turn in turns), "A tool must return a list of Turn.")
    spans = cut_spans(turns, environment.tokenizer, shape)
    steps = plan_steps([len(span.ids) for span in spans], shape)
    if len(steps) > 1:
        logging.getLogger(__name__).warning("A tool's reply was cut to fit context_budget.")
        spans = spans[: len(steps[0])]
        turns = turns[: spans[-1].turns[-1] + 1]
    return turns, spans


def cue_segments(task: Task, cues: list[list[int]], steps: int) -> list[Cue]:
    """A step for each cue and one that ends the task, in segments of `steps` steps."""
    width = bucket(max(map(len, cues)), 64)

    def segment(first: int) -> Cue:
        turns, mine = jnp.arange(first, first + steps), cues[first : first + steps]
        text = Tokens.batch(mine + [[]] * (steps - len(mine)), width)
        fresh = [n == 0 or cues[n : n + 1] != cues[n - 1 : n] for n in range(first, first + steps)]
        return Cue(text, jnp.array(fresh), jnp.full(steps, task.number), turns, turns == len(cues))

    return [segment(first) for first in range(0, len(cues) + 1, steps)]
