"""SHEAR (arXiv 2604.23318): weights a span by its distance from rollouts of the other outcome."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmem.batching import run_or
from jaxmem.errors import require, require_positive
from jaxmem.training.credit.base import Credit, Group


def sinkhorn(
    cost: Float[Array, "n m"], p: Bool[Array, "n"], q: Bool[Array, "m"], eps: Array, iterations: int
) -> Float[Array, ""]:
    """min ⟨π, C⟩ + ε KL(π ‖ P⊗Q), by its dual ⟨f, P⟩ + ⟨g, Q⟩. P and Q are uniform on the masks."""

    def soft_min(x: Array, mask: Array) -> Array:
        return -eps * (jax.nn.logsumexp(-x / eps, -1, where=mask) - jnp.log(mask.sum()))

    def improve(_: int, potentials: tuple[Array, Array]) -> tuple[Array, Array]:
        f = soft_min(cost - potentials[1], q)
        return f, soft_min(cost.T - f, p)

    zeros = jnp.zeros_like(cost[:, 0]), jnp.zeros_like(cost[0])
    f, g = jax.lax.fori_loop(0, iterations, improve, zeros)
    return f.mean(where=p) + g.mean(where=q)


def _distances(x: Float[Array, "n width"], y: Float[Array, "m width"]) -> Float[Array, "n m"]:
    x, y = x - x[0], y - x[0]  # states share a large mean, which would cost the sum its precision
    products = jnp.matmul(x, y.T, precision="highest")
    return jnp.sqrt(jnp.maximum((x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * products, 0))


@dataclass(frozen=True)
class Shear:
    """SHEAR's credit method, on Sinkhorn distances between hidden states."""

    span: int = 100
    stride: int = 25
    epsilon: float = 0.1
    """As a share of the group's mean ‖h‖."""
    iterations: int = 20
    right: float = 0.5
    """A rollout with this reward or more is right."""
    needs: ClassVar = ("states",)

    def __post_init__(self) -> None:
        require_positive(self, "span", "stride", "epsilon", "iterations")
        require(self.stride <= self.span, f"stride must be at most the span ({self.span}).")

    def weights(
        self,
        states: Float[Array, "group tokens width"],
        mask: Bool[Array, "group tokens"],
        opposed: Bool[Array, "group group"],
    ) -> Float[Array, "group tokens"]:
        """One span is compared with one rollout at a time, so memory grows as tokens²."""
        size, tokens = mask.shape
        span, lengths = min(self.span, tokens), mask.sum(1)
        starts = np.arange(0, tokens - span + self.stride, self.stride)
        places = starts[:, None] + np.arange(span)
        inside = places < lengths[:, None, None]
        # The last span may be short. None comes after the one that reaches the end.
        real = (starts == 0) | (starts - self.stride + span < lengths[:, None])
        places = np.minimum(places, tokens - 1)
        norm = jnp.linalg.norm(states, axis=-1).mean(where=mask)
        distance = partial(sinkhorn, eps=self.epsilon * norm, iterations=self.iterations)
        never = jnp.full(len(starts), jnp.inf)

        def compare(nearest: Array, pair: Array) -> tuple[Array, None]:
            i, j = pair

            def table() -> Array:
                cost = _distances(states[i], states[j])

                def row(s: Array) -> Array:
                    blocks = cost[jnp.asarray(places)[s]][:, places]
                    each = jax.vmap(distance, (1, None, 0))
                    return run_or(real[i, s], lambda: each(blocks, inside[i, s], inside[j]), never)

                return jnp.where(real[j], jax.lax.map(row, jnp.arange(len(starts))), jnp.inf)

            found = run_or(opposed[i, j], table, never[:, None] + never)
            return nearest.at[i].min(found.min(1)).at[j].min(found.min(0)), None

        pairs = jnp.stack(jnp.triu_indices(size, 1), 1)
        nearest, _ = jax.lax.scan(compare, jnp.tile(never, (size, 1)), pairs)
        spread = jnp.where(inside & real[..., None], nearest[..., None], 0)
        largest = jnp.zeros(mask.shape).at[:, places].max(spread)
        return jnp.where(opposed.any(1, keepdims=True), largest / norm, 1)

    def __call__(self, group: Group, credit: Credit) -> Credit:
        assert group.states is not None
        right, known = group.rewards >= self.right, ~jnp.isnan(group.rewards) & group.mask.any(1)
        opposed = (right[:, None] != right) & known[:, None] & known
        weights = self.weights(group.states, group.mask, opposed)
        return credit._replace(advantages=credit.advantages * weights)
