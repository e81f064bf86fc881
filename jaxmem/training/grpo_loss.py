"""GRPO's loss on played episodes, as pure functions.

    ∇J = E[A Σ_t ∇ log π(a_t | c_t; θ₀ + stop_gradient(Δ_t))]

The sum is over all that the agent samples, so it also learns which pairs to write for itself.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import select, take
from jaxmem.errors import require
from jaxmem.memory.unrolling import Unrolling
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.episode import Trajectory
from jaxmem.rollout.params import Params
from jaxmem.rollout.replay import TARGET, actions_of, replay
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Grpo
from jaxmem.training.credit.base import Credit
from jaxmem.training.credit.layout import by_kind
from jaxmem.training.objective import Arrays, Metrics
from jaxmem.training.policy_gradient import (
    best_of_group,
    group_advantages,
    token_sums,
    token_weights,
)


class GrpoConstants(NamedTuple):
    """The arrays that GRPO's loss needs but does not train."""

    base: BaseModel
    params: Params
    """The prompts. The model and the rule's parameters come from the arrays."""

    def current(self, arrays: Arrays) -> Params:
        params = self.params._replace(model=self.base.current(arrays), rule=arrays["rule"])
        if params.extractor and "extractor" in arrays:
            return params._replace(extractor=params.extractor._replace(adapter=arrays["extractor"]))
        return params


class Rollout(NamedTuple):
    """One row of a batch: a trajectory, with its advantage and loss weights."""

    trajectory: Trajectory
    advantage: Float[Array, "*tokens"]
    """One for all its trained tokens, or one for each in the order of sampling."""
    weight: Float[Array, ""]
    """Of each of its tokens in the loss,"""
    share: Float[Array, ""]
    """and in the other metrics, which are means over all tokens."""
    likelihood_weight: Float[Array, ""] | None = None
    """Of the log-probability of the trajectory's `target`."""


def measure(
    agent: Agent,
    settings: Grpo,
    arrays: Arrays,
    frozen: GrpoConstants,
    rollout: Rollout,
    key: Array,
) -> Metrics:
    mode, moves_model = settings.meta_gradient, "extractor" not in arrays
    replayed = replay(
        agent,
        frozen.current(arrays),
        rollout.trajectory,
        kinds=settings.tokens,
        reference=frozen.base.model if moves_model else None,
        through_writes=None if mode == "off" else Unrolling(mode),
        remat=settings.remat,
    )
    target, chosen = replayed.pop(TARGET, None), {kind: x.chosen for kind, x in replayed.items()}
    advantages = by_kind(jnp.atleast_1d(rollout.advantage), chosen)
    sums = token_sums(
        replayed.values(), map(advantages.__getitem__, replayed), settings.clip, settings.kl
    )
    if target is not None and rollout.likelihood_weight is not None:
        sums["loss"] -= rollout.likelihood_weight * target.log_probs.sum()
    if not moves_model:
        del sums["kl"]
    loss = sums["loss"] * rollout.weight
    return {name: x * rollout.share for name, x in sums.items()} | {"loss": loss}


def as_rollouts(
    settings: Grpo,
    trajectories: Trajectory,
    rewards: Float[Array, "groups group"],
    counts: Int[Array, "rollouts"],
    which: Int[Array, "trajectories"] | slice = slice(None),
    teaches: Bool[Array, "rollouts"] | None = None,
) -> Rollout:
    """`rewards` and `token_count`s are the whole step's, and the trajectories are `which` of it.

    Args:
        teaches: whether each rollout's group has any credit, if that is not plain GRPO's.
    """
    advantages = group_advantages(rewards)
    if settings.advantage == "best":
        advantages = best_of_group(rewards) * rewards.shape[1]  # the loss is a mean over all
        teaches = advantages.reshape(-1) > 0
    elif teaches is None:
        teaches = jnp.repeat(advantages.any(1), rewards.shape[1])
    # Without a KL term, a tied group has no gradient. It is emptied, and so its replay is skipped.
    kept = teaches | ~teaches.any() | bool(settings.kl)
    replayed = jax.vmap(select)(
        kept[which], trajectories, jax.tree.map(jnp.zeros_like, trajectories)
    )
    weight, share = (
        token_weights(counts, settings.aggregation),
        token_weights(counts * kept, "token"),
    )
    return Rollout(replayed, *take((advantages.reshape(-1), weight, share), which))


def with_credit(rollouts: Rollout, credit: Credit) -> Rollout:
    """The advantages' width follows from the trajectories', so that it compiles nothing new."""
    width = sum(x.generation.chosen[0].size for x in actions_of(rollouts.trajectory).values())
    advantages = np.pad(credit.advantages, [(0, 0), (0, width)])[:, :width]
    return rollouts._replace(
        advantage=jnp.asarray(advantages), likelihood_weight=jnp.asarray(credit.likelihood_weight)
    )


def require_kinds(settings: Grpo, sampled: Collection[str]) -> None:
    require(
        any(kind in sampled for kind in settings.tokens),
        f"grpo.tokens must name a kind that {settings.agent} samples here: {', '.join(sampled)}.",
    )


def token_count(settings: Grpo, trajectory: Trajectory) -> Any:
    """The number of tokens that are trained."""
    actions = actions_of(trajectory)
    require_kinds(settings, actions)
    return sum(actions[kind].generation.chosen.sum() for kind in actions if kind in settings.tokens)
