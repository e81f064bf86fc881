"""The formulas of GRPO (Shao et al., arXiv 2402.03300)."""

from collections.abc import Iterable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmem.rollout.replay import Replayed

Aggregation = Literal["token", "sequence", "sum"]


def group_advantages(
    rewards: Float[Array, "*groups group"], least_spread: float = 0
) -> Float[Array, "*groups group"]:
    """A = (R − mean R) / (std R + 1e-6). A reward of NaN is missing: it has no part, and A = 0."""
    # Measured from their best, equal rewards are exactly 0, and rounding gives them no advantage.
    rewards -= jnp.nanmax(rewards, -1, keepdims=True)
    spread = jnp.maximum(jnp.nanstd(rewards, -1, ddof=1, keepdims=True), least_spread)
    return jnp.nan_to_num((rewards - jnp.nanmean(rewards, -1, keepdims=True)) / (spread + 1e-6))


def best_of_group(rewards: Float[Array, "*groups group"]) -> Float[Array, "*groups group"]:
    """1 for a group's first best rollout, unless all are tied, and 0 for the others."""
    advantages = group_advantages(rewards)
    return jax.nn.one_hot(advantages.argmax(-1), rewards.shape[-1]) * (advantages > 0)


def token_weights(counts: Int[Array, "rollouts"], how: Aggregation) -> Float[Array, "rollouts"]:
    """What each token of a rollout weighs, in a loss that is a mean over the rollouts."""
    lengths = {"token": counts.mean(), "sequence": counts, "sum": jnp.ones(())}[how]
    return jnp.ones(counts.shape) / jnp.maximum(lengths, 1)


def clipped_surrogate(ratio: Array, advantage: Array, clip: float) -> Array:
    """min(ρ A, clip(ρ, 1 − ε, 1 + ε) A)"""
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def kl_estimate(log_probs: Array, reference: Array) -> Array:
    """q/p − 1 − log(q/p): never negative, and its mean over samples of p is KL(p ‖ q)."""
    return jnp.expm1(reference - log_probs) - (reference - log_probs)


def token_sums(
    replayed: Iterable[Replayed], advantages: Iterable[Array], clip: float, kl: float
) -> dict[str, Array]:
    """The loss and its diagnostics, each summed over the chosen tokens of one rollout."""

    def sums(tokens: Replayed, advantage: Array) -> dict[str, Array]:
        ratio = jnp.exp(tokens.log_probs - tokens.sampled)
        gain = clipped_surrogate(ratio, advantage, clip)
        divergence = kl_estimate(tokens.log_probs, tokens.reference)
        terms = {
            "loss": kl * divergence - gain if kl else -gain,
            "kl": divergence,
            "entropy": tokens.entropies,
            "clipped": jnp.sign(advantage) * (ratio - 1) > clip,
        }
        return {name: x.sum(where=tokens.chosen) for name, x in terms.items()}

    return jax.tree.map(lambda *values: sum(values), *map(sums, replayed, advantages))
