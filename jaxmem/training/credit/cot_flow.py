"""CoT-Flow's objective (arXiv 2601.09260): reward a thought by how likely it makes the answer.

    A Σ_k log π(s_k) + M (L + Σ_k ((k − 1) / T) log π(s_k)),        L = log p(y | x, s)

A is L normalised in the group, and M = relu(L − mean L). Both are constants.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxmem.training.credit.base import Credit, Group
from jaxmem.training.policy_gradient import group_advantages


@dataclass(frozen=True)
class CotFlow:
    """CoT-Flow's credit method."""

    cue: str = "The answer is"
    """A reply is a thought up to these words. With none, only the reading counts as thought."""
    needs: ClassVar = ("likelihood",)

    def __call__(self, group: Group, credit: Credit) -> Credit:
        likelihood, thought = group.likelihood, group.thought
        assert likelihood is not None and thought is not None
        below_best = likelihood - likelihood.max()
        gate = jax.nn.relu(below_best - below_best.mean())
        lateness = (thought.cumsum(1) - 1) / jnp.maximum(thought.sum(1, keepdims=True), 1)
        advantages = group_advantages(likelihood)[:, None] + gate[:, None] * lateness
        return Credit(likelihood, advantages * thought, gate)
