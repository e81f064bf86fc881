"""CTC-GRPO (arXiv 2606.15532): redistributes a rollout's advantage over its turns."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp

from jaxmem.errors import require
from jaxmem.training.credit.base import Credit, Group, at_steps
from jaxmem.training.policy_gradient import group_advantages


@dataclass(frozen=True)
class Ctc:
    """CTC-GRPO's credit method, which keeps the mean of a rollout's turn advantages."""

    weight: float = 15.0
    """For progress of at most 0.1 a turn, as in EIBench."""
    least_spread: float = 0.1
    needs: ClassVar = ("progress",)

    def __post_init__(self) -> None:
        for name in ("weight", "least_spread"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more.")

    def __call__(self, group: Group, credit: Credit) -> Credit:
        """A_it = (R_i − mean R) / (max(std R, σ_min) + 1e-6) + α (p_it − mean_t p_i)"""
        assert group.progress is not None
        # As with rewards, equal values are first made exactly 0.
        progress = group.progress - jnp.nanmax(group.progress, 1, keepdims=True)
        centred = jnp.nan_to_num(progress - jnp.nanmean(progress, 1, keepdims=True))
        outcome = group_advantages(credit.rewards, self.least_spread)
        return credit._replace(advantages=outcome[:, None] + self.weight * at_steps(centred, group))
