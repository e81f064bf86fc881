"""Latent-GRPO (arXiv 2601.08427): with no verifier, reward the rollouts that agree."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmem.errors import require
from jaxmem.training.credit.base import Credit, Group
from jaxmem.training.policy_gradient import group_advantages

_TIE = 1e-4  # between unit vectors; any less may be rounding


def _unit(x: Array) -> Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-30)


def irce(states: Float[Array, "group width"], iterations: int) -> Float[Array, "group"]:
    """1 for the state nearest a robust centre, and 0 for the farthest. A tie gives all 1/2."""
    points = _unit(states)

    def distances(centre: Array) -> Array:
        return jnp.linalg.norm(points - centre, axis=1)

    def recentre(_: int, centre: Array) -> Array:
        d = distances(centre)
        weights = jax.nn.softmax(-(d**2) / (2 * (d.std() + 1e-8) ** 2))
        # In a tie, rounding alone would pick the point that takes all the weight.
        return jnp.where(jnp.ptp(d) > _TIE, _unit((weights[:, None] * points).sum(0)), centre)

    d = distances(jax.lax.fori_loop(0, iterations, recentre, _unit(points.mean(0))))
    return jnp.where(jnp.ptp(d) > _TIE, (d.max() - d) / jnp.maximum(jnp.ptp(d), _TIE), 0.5)


@dataclass(frozen=True)
class Latent:
    """Latent-GRPO's credit method."""

    iterations: int = 5
    needs: ClassVar = ("last_states",)

    def __post_init__(self) -> None:
        require(self.iterations >= 0, "iterations must be 0 or more.")

    def __call__(self, group: Group, credit: Credit) -> Credit:
        """Each question is judged alone, and a rollout earns the mean."""
        assert group.last_states is not None
        each = jax.vmap(lambda states: irce(states, self.iterations), 1, 1)(group.last_states)
        rewards = each.mean(1, where=group.last_states.any((0, 2)))
        return credit._replace(rewards=rewards).from_outcome(group_advantages(rewards))
