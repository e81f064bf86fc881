"""Fine-Mem (arXiv 2601.08435): a reward for each step that writes to the memory."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmem.errors import require, require_positive
from jaxmem.settings import NOWHERE, Location
from jaxmem.training.credit.base import ANSWERING, Credit, Group, MemoryTrace, at_steps
from jaxmem.training.policy_gradient import group_advantages


def attribution(
    scores: Float[Array, "questions"],
    cited: Float[Array, "questions steps"],
    real: Bool[Array, "steps"],
    beta: float,
) -> Float[Array, "steps"]:
    """EARA: (1 − β) mean(s) / T + β N_t. An answer that cites nothing is shared by all steps."""
    evenly, notes = real / jnp.maximum(real.sum(), 1), cited.sum(1, keepdims=True)
    shares = jnp.where(notes > 0, cited / jnp.maximum(notes, 1), evenly)
    anchored = jnp.nanmean(scores[:, None] * shares, 0)
    return (1 - beta) * jnp.nanmean(scores) * evenly + beta * anchored


@dataclass(frozen=True)
class FineMem:
    """Fine-Mem's credit method."""

    beta: float = 0.5
    chunk_weight: float = 0.5
    compression_weight: float = 0.05
    questions: int = 5
    """On each step's text."""
    model: Location = NOWHERE
    """Writes and verifies them. Without one, the trained model as it starts."""
    needs: ClassVar = ("memory",)

    def __post_init__(self) -> None:
        require_positive(self, "questions")
        require(0 <= self.beta <= 1, "beta must be from 0 to 1.")
        for name in ("chunk_weight", "compression_weight"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more.")

    def step_rewards(self, trace: MemoryTrace) -> Float[Array, "steps"]:
        """r_t = eara_t + format_t + w₁ chunk_t + w₂ mean(s) (1 − memory tokens / input tokens)

        The paper has no mean(s) there. Without it, an empty memory wins whenever all are wrong.
        """
        earned = attribution(trace.scores, trace.cited, ~jnp.isnan(trace.formats), self.beta)
        saved = self.compression_weight * jnp.nanmean(trace.scores) * (1 - trace.size)
        return earned + trace.formats + self.chunk_weight * trace.chunks + saved

    def __call__(self, group: Group, credit: Credit) -> Credit:
        """A step is compared with the same step of the others. Answers keep their credit."""
        assert group.memory is not None
        by_step = group_advantages(jax.vmap(self.step_rewards)(group.memory).T).T
        answering = group.steps == ANSWERING
        advantages = jnp.where(answering, credit.advantages, at_steps(by_step, group))
        return credit._replace(advantages=advantages)
