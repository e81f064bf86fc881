"""RLRR (arXiv 2601.23058): rewards from a rollout's rank in its group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmem.errors import require, require_positive
from jaxmem.settings import NOWHERE, Location
from jaxmem.training.credit.base import Credit, Group


def ranks(
    keys: Sequence[Float[Array, "group"]], known: Bool[Array, "group"]
) -> Int[Array, "group"]:
    """1 plus how many are better: higher in the first key that differs. Equals share a rank."""
    better = jnp.zeros((len(known), len(known)), bool)
    for key in reversed(keys):
        better = jnp.where(key == key[:, None], better, key > key[:, None])
    return 1 + better.sum(1, where=known)


def hybrid_rewards(right: Array, rank: Array, last: Array, weight: float) -> Array:
    """rule + τ tanh(r_max / r − 1)"""
    return right + weight * jnp.tanh(last / rank - 1)


def pure_rewards(rank: Array, last: Array) -> Array:
    """(r_max − r) / (r_max − 1)"""
    return (last - rank) / jnp.maximum(last - 1, 1)


@dataclass(frozen=True)
class Rlrr:
    """RLRR's credit method."""

    rewards: Literal["hybrid", "pure"] = "hybrid"
    rank_weight: float = 0.1
    length_step: int = 2048
    """Among right rollouts, one that is shorter by a whole step of tokens ranks higher."""
    margin: float = 1e-3
    """The most that a right rollout is pushed down, or a wrong one up."""
    right: float = 0.5
    """A rollout with this reward or more is right."""
    ranker: Location = NOWHERE
    """The `scorer.safetensors` of a `ranker` run. Without one: the reward, then the confidence."""
    needs: ClassVar = ("ranking",)

    def __post_init__(self) -> None:
        require_positive(self, "length_step")
        for name in ("rank_weight", "margin"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more.")

    def __call__(self, group: Group, credit: Credit) -> Credit:
        known, right = ~jnp.isnan(group.rewards), group.rewards >= self.right
        lengths = group.mask.sum(1)
        confidence = group.log_probs.sum(1, where=group.mask) / jnp.maximum(lengths, 1)
        order = [group.rewards, confidence] if group.ranking is None else [group.ranking]
        rank = ranks([right, -(lengths // self.length_step) * right, *order], known)
        last = rank.max(where=known, initial=1)
        if self.rewards == "hybrid":
            rewards = hybrid_rewards(right, rank, last, self.rank_weight)
        else:
            rewards = pure_rewards(rank, last)
        rewards = jnp.where(known, rewards, jnp.nan)
        gain = jnp.nan_to_num(rewards - jnp.nanmean(rewards))
        gain = jnp.where(right, jnp.maximum(gain, -self.margin), jnp.minimum(gain, self.margin))
        return credit._replace(rewards=rewards).from_outcome(gain)
