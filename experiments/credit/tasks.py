"""Small generated tasks, each with the difficulty that one credit method was designed for.

A prompt is a row of symbols, and the reply takes one step for each. A fixed table gives a symbol's
right step, which has two spellings. The starting model is taught by demonstrations that often take
one particular wrong step at the hard symbols, so sharpening its choices does not make it right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmem.training.credit.base import MemoryTrace

SYMBOLS, STEPS = 64, 8
SKIP = STEPS
"""A further step, which writes no note."""
GO = 2 * (STEPS + 1)
VOCABULARY = GO + 1 + SYMBOLS
_RIGHT, _OFFSET = np.random.default_rng(0).integers([[0], [1]], STEPS, (2, SYMBOLS))

Signals = Callable[[Bool[Array, "steps"], Int[Array, "steps"], Array, Array], dict[str, Any]]
"""From which steps are right, the steps, the episode's key and the rollout's, to `Group` fields."""


def all_right(right: Array, taken: Array, episode: Array, rollout: Array) -> dict[str, Any]:
    return {"rewards": right.all().astype(float)}


def with_ranker(right: Array, taken: Array, episode: Array, rollout: Array) -> dict[str, Any]:
    """The ranker counts the right steps, give or take one."""
    ranking = right.sum() + jax.random.normal(rollout)
    return all_right(right, taken, episode, rollout) | {"ranking": ranking}


def dialogue(right: Array, taken: Array, episode: Array, rollout: Array) -> dict[str, Any]:
    """Each turn moves a moody user's feelings, and the outcome is where they end."""
    progress = jnp.where(right, 0.05, -0.05) + 0.025 * jax.random.normal(rollout, right.shape)
    return {"rewards": progress.mean() / 0.05, "progress": progress}


def notes(right: Array, taken: Array, episode: Array, rollout: Array) -> dict[str, Any]:
    """Each step writes a note on its chunk. At the end, four of the chunks are asked about."""
    asked = jax.random.choice(episode, len(right), (4,), replace=False)
    written, scores = taken != SKIP, right[asked].astype(float)
    cited = jax.nn.one_hot(asked, len(right)) * written
    trace = MemoryTrace(scores, cited, jnp.ones(len(right)), right.astype(float), written.mean())
    return {"rewards": scores.mean(), "memory": trace}


@dataclass(frozen=True)
class StepTask:
    steps: int
    hard: float
    """The share of the symbols at which demonstrations go wrong."""
    slip: float
    """How often they do."""
    signals: Signals = all_right
    skips: bool = False
    """At half of those symbols, the wrong step is `SKIP`."""
    thinks: bool = False
    """The steps are a thought. The answer, which alone is checked, repeats them."""

    @property
    def reply_tokens(self) -> int:
        return self.steps * (1 + self.thinks)

    def prompts(self, key: Array, count: int) -> Int[Array, "count steps+1"]:
        symbols = jax.random.randint(key, (count, self.steps), 0, SYMBOLS)
        return jnp.pad(GO + 1 + symbols, [(0, 0), (0, 1)], constant_values=GO)

    def right_steps(self, prompts: Int[Array, "*rows steps+1"]) -> Int[Array, "*rows steps"]:
        return jnp.asarray(_RIGHT)[prompts[..., :-1] - GO - 1]

    def demonstrations(self, key: Array, prompts: Array) -> Int[Array, "rows reply"]:
        symbols, right = prompts[:, :-1] - GO - 1, self.right_steps(prompts)
        slips, spelling = jax.random.uniform(key, (2, *symbols.shape))
        wrong = (right + jnp.asarray(_OFFSET)[symbols]) % STEPS
        wrong = jnp.where(self.skips & (symbols % 2 == 0), SKIP, wrong)
        taken = jnp.where((symbols < self.hard * SYMBOLS) & (slips < self.slip), wrong, right)
        return jnp.concatenate([2 * taken + (spelling < 0.5), *[2 * taken] * self.thinks], 1)

    def scored(self, prompt: Array, reply: Array, episode: Array, rollout: Array) -> dict[str, Any]:
        taken = reply[-self.steps :] // 2
        return self.signals(taken == self.right_steps(prompt), taken, episode, rollout)


TASKS = {
    "long writes": StepTask(16, hard=0.75, slip=0.6, signals=notes, skips=True),
    "turn-level progress": StepTask(8, hard=0.75, slip=0.6, signals=dialogue),
    "no verifier": StepTask(1, hard=1.0, slip=0.3, thinks=True),
    "one wrong step": StepTask(16, hard=0.125, slip=0.6),
    "tied groups": StepTask(12, hard=0.5, slip=0.65, signals=with_ranker),
    "rare success": StepTask(8, hard=0.75, slip=0.65, thinks=True),
    "few parameters": StepTask(4, hard=0.5, slip=0.6),
}
