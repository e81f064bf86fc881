"""An advantage for each extracted pair, from the questions that it answered."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp

from jaxmem.training.credit.base import Credit, Group
from jaxmem.training.policy_gradient import group_advantages


@dataclass(frozen=True)
class ByPair:
    """A = (e − mean e) / std e over a group's pair tokens, where e is what the token's pair earned.

    A token between pairs decides whether there is another, and keeps the outcome's advantage.
    """

    needs: ClassVar = ("earned",)

    def __call__(self, group: Group, credit: Credit) -> Credit:
        assert group.earned is not None
        earned = jnp.where(group.mask, group.earned, jnp.nan)
        of_pairs = group_advantages(earned.ravel()).reshape(earned.shape)
        return credit._replace(advantages=jnp.where(jnp.isnan(earned), credit.advantages, of_pairs))
