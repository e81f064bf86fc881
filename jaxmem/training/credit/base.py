"""The inputs and outputs of a credit-assignment method, and `assign`, which chains methods."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmem.training.policy_gradient import group_advantages

ANSWERING = -1
"""The step of a token that came after the reading."""


class MemoryTrace(NamedTuple):
    """How a rollout's memory was written and used. Padding is NaN in `scores` and `formats`."""

    scores: Float[Array, "*group questions"]
    cited: Float[Array, "*group questions steps"]
    """How many of the notes behind each answer were written by each step."""
    formats: Float[Array, "*group steps"]
    """The share of the step's edits, or pairs, that were valid."""
    chunks: Float[Array, "*group steps"]
    """The share of the questions on a step's text that the memory answered just after it."""
    size: Float[Array, "*group"]
    """The tokens of the memory over those of the input."""


class Group(NamedTuple):
    """The rollouts of one episode. Their trained tokens come first, in the order of sampling.

    A field from `progress` on is there only if a method names it in its `needs`.
    """

    rewards: Float[Array, "*group"]
    """NaN where there is none."""
    mask: Bool[Array, "*group tokens"]
    steps: Int[Array, "*group tokens"]
    log_probs: Float[Array, "*group tokens"]
    progress: Float[Array, "*group steps"] | None = None
    """NaN at a step that is no turn."""
    memory: MemoryTrace | None = None
    states: Float[Array, "*group tokens width"] | None = None
    """The last layer's."""
    last_states: Float[Array, "*group answers width"] | None = None
    """At the last token of each answer. 0 for padding."""
    ranking: Float[Array, "*group"] | None = None
    """A ranking model's scores, if there is one. Higher is better."""
    likelihood: Float[Array, "*group"] | None = None
    """log p(right answers | episode, thoughts)"""
    thought: Bool[Array, "*group tokens"] | None = None
    """The tokens that `likelihood` is conditioned on. It comes with that."""
    earned: Float[Array, "*group tokens"] | None = None
    """The scores of the replies that repeat the answer of a token's pair, or NaN outside one."""


class Credit(NamedTuple):
    """A group's rewards and per-token advantages."""

    rewards: Float[Array, "*group"]
    advantages: Float[Array, "*group tokens"]
    likelihood_weight: Float[Array, "*group"]
    """The loss gains minus this times `likelihood`, which then has a gradient."""

    def from_outcome(self, advantages: Float[Array, "group"]) -> "Credit":
        """With each rollout's one advantage for all its tokens."""
        return self._replace(advantages=jnp.zeros_like(self.advantages) + advantages[:, None])


Method = Callable[[Group, Credit], Credit]
"""From a group, and its credit so far, to better credit."""


def at_steps(values: Float[Array, "group steps"], group: Group) -> Float[Array, "group tokens"]:
    """Each token's own step's value, and 0 for an answer's."""
    return jnp.take_along_axis(values, jnp.maximum(group.steps, 0), 1) * (group.steps != ANSWERING)


def assign(methods: Sequence[Method], group: Group) -> Credit:
    """Starts from GRPO's A = (R − mean R) / (std R + 1e-6), and applies the methods in turn.

    Args:
        methods: functions from the group and its credit so far to new credit.
        group: the rollouts of one episode.

    Returns:
        The `rewards` [group], `advantages` [group, tokens] and `likelihood_weight` [group]. An
            advantage is 0 at padding, and in a rollout whose reward is NaN.
    """
    rewards = group.rewards
    credit = Credit(rewards, jnp.zeros_like(group.log_probs), jnp.zeros_like(rewards))
    credit = credit.from_outcome(group_advantages(rewards))
    for method in methods:
        credit = method(group, credit)
    counts = group.mask & ~jnp.isnan(credit.rewards)[:, None]
    return credit._replace(advantages=jnp.where(counts, credit.advantages, 0))
