"""The `grpo` objective: play each episode several times, and move θ₀ towards the better rollouts.

    ∇J = E[A Σ_t ∇ log π(a_t | c_t; θ₀ + stop_gradient(Δ_t))]

The sum is over all that the agent samples, so it also learns which pairs to write for itself.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmem.batching import select, stack_padded
from jaxmem.data.episodes import Episode
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.entrants import make_entrants
from jaxmem.evaluation.scoring import share_held
from jaxmem.memory.unrolling import Unrolling
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.episode import Trajectory
from jaxmem.rollout.params import Params, prepare
from jaxmem.rollout.replay import actions_of, replay
from jaxmem.rollout.text_io import TextAgent
from jaxmem.sampling.sampler import Sampler
from jaxmem.text.tokenizer import Tokenizer
from jaxmem.training.base import Base
from jaxmem.training.config import Grpo, Reward, Training
from jaxmem.training.datasets import Splits
from jaxmem.training.folder import write_settings
from jaxmem.training.groups import Played, Room, play, room_for, sampling_with
from jaxmem.training.objective import Arrays, Drawn, Metrics, Objective
from jaxmem.training.policy_gradient import group_advantages, token_sums, token_weights
from jaxmem.training.rewards import find_reward


class Frozen(NamedTuple):
    base: Base
    params: Params
    """The prompts. The model and the rule's parameters come from the arrays."""

    def current(self, arrays: Arrays) -> Params:
        return self.params._replace(model=self.base.current(arrays), rule=arrays["rule"])


class Rollout(NamedTuple):
    """One row of a batch."""

    trajectory: Trajectory
    advantage: Float[Array, ""]
    weight: Float[Array, ""]
    """Of each of its tokens in the loss,"""
    share: Float[Array, ""]
    """and in the other metrics, which are means over all tokens."""


def measure(
    agent: Agent, settings: Grpo, arrays: Arrays, frozen: Frozen, rollout: Rollout, key: Array
) -> Metrics:
    mode = settings.meta_gradient
    replayed = replay(
        agent,
        frozen.current(arrays),
        rollout.trajectory,
        kinds=settings.tokens,
        reference=frozen.base.model,
        through_writes=None if mode == "off" else Unrolling(mode),
        remat=settings.remat,
    )
    sums = token_sums(replayed.values(), rollout.advantage, settings.clip, settings.kl)
    loss = sums["loss"] * rollout.weight
    return {name: x * rollout.share for name, x in sums.items()} | {"loss": loss}


def as_rollouts(settings: Grpo, trajectories: Trajectory, rewards: Array) -> Rollout:
    """From stacked trajectories, and their rewards as [groups, group]."""
    counts, advantages = _token_counts(settings, trajectories), group_advantages(rewards)
    # Without a KL term, a tied group has no gradient. It is emptied, and so its replay is skipped.
    teaches = advantages.any(1) | ~advantages.any() | bool(settings.kl)
    kept = jnp.repeat(teaches, rewards.shape[1])
    replayed = jax.vmap(select)(kept, trajectories, jax.tree.map(jnp.zeros_like, trajectories))
    weight, share = (
        token_weights(counts, settings.aggregation),
        token_weights(counts * kept, "token"),
    )
    return Rollout(replayed, advantages.reshape(-1), weight, share)


def _require_kinds(settings: Grpo, sampled: Collection[str]) -> None:
    require(
        any(kind in sampled for kind in settings.tokens),
        f"grpo.tokens must name a kind that {settings.agent} samples here: {', '.join(sampled)}.",
    )


def _token_counts(settings: Grpo, trajectories: Trajectory) -> Any:
    actions = actions_of(trajectories)
    chosen = [actions[kind].generation.chosen for kind in actions if kind in settings.tokens]
    _require_kinds(settings, actions)
    return sum(x.reshape(len(x), -1).sum(1) for x in chosen)


_current = jax.jit(Frozen.current)


@dataclass(frozen=True)
class _Player:
    """The half of the objective that runs on the host."""

    config: Training
    benchmark: Benchmark
    reward: Reward
    tokenizer: Tokenizer
    frozen: Frozen
    room: Room
    questions: int

    def draw(self, agent: Agent, arrays: Arrays, episodes: Sequence[Episode], key: Array) -> Drawn:
        settings = self.config.grpo
        played = list(self._play(agent, arrays, episodes, settings.group, key))
        rewards = np.array(list(map(self._reward, played)), float).reshape(-1, settings.group)
        require(
            not np.isnan(rewards).all(),
            "No rollout of a step could be rewarded. Mend that, and run the same command again.",
        )
        trajectories = stack_padded([p.trajectory for p in played])
        batch = as_rollouts(settings, trajectories, jnp.array(rewards))
        metrics = {
            "reward": np.nanmean(rewards),
            "tied": np.mean(~np.reshape(batch.advantage, rewards.shape).any(1)),
            "unrewarded": np.isnan(rewards).mean(),
            "tokens": _token_counts(settings, trajectories).mean(),
        }
        ranked = sorted(
            range(settings.group), key=lambda n: np.nan_to_num(rewards[0, n], nan=-np.inf)
        )
        sample = {
            "episode": episodes[0].id,
            "best": _as_text(played[ranked[-1]], rewards[0, ranked[-1]]),
            "worst": _as_text(played[ranked[0]], rewards[0, ranked[0]]),
        }
        writes = _of_writes(trajectories)
        if writes.get("writes") == 0:
            _warn_of_no_writes(settings.agent)
        return Drawn(batch, metrics | writes, sample)

    def assess(
        self, agent: Agent, arrays: Arrays, episodes: Sequence[Episode], key: Array
    ) -> Iterator[dict[str, Any]]:
        for played in self._play(agent, arrays, episodes, 1, key):
            metrics = {"reward": self._reward(played)} | _of_writes(played.trajectory)
            if agent.reading.extraction:
                held = [
                    share_held(self.benchmark, played.pairs, q) for q in played.episode.questions
                ]
                metrics["coverage"] = float(np.mean(held))
            yield metrics

    def _play(
        self, agent: Agent, arrays: Arrays, episodes: Sequence[Episode], times: int, key: Array
    ) -> Iterator[Played]:
        for_questions, for_tokens = jax.random.split(key)
        seed = int(jax.random.bits(for_questions))
        sampled = [self.benchmark.sample(episode, self.questions, seed) for episode in episodes]
        repeated = [episode for episode in sampled for _ in range(times)]
        reader = TextAgent(agent, _current(self.frozen, arrays), self.tokenizer)
        size = max(self.config.grpo.group, self.config.episode_batch)
        return play(reader, repeated, jax.random.split(for_tokens, len(repeated)), size, self.room)

    def _reward(self, played: Played) -> float | None:
        each = list(map(self.reward, played.replies, played.episode.questions))
        return None if None in each else float(np.mean(np.array(each)))


def _of_writes(trajectory: Trajectory) -> dict[str, float | None]:
    """Of one rollout, or of stacked ones."""
    steps, writes = trajectory.steps, int(trajectory.steps.triggered.sum())
    totals = {}
    if steps.pairs is not None:
        totals["pairs_per_write"] = int(steps.pairs.real.sum())
    if steps.write is not None:
        totals["rejected_writes"] = int(steps.write.rejected.sum())
    shares = {name: total / writes if writes else None for name, total in totals.items()}
    return ({"writes": float(steps.triggered.sum(-1).mean())} if totals else {}) | shares


@cache
def _warn_of_no_writes(agent: str) -> None:
    logging.getLogger(__name__).warning(
        "In a whole step, %s wrote nothing: the text fits context_budget. Lower that.", agent
    )


def _as_text(played: Played, reward: float) -> dict[str, Any]:
    answers = [
        {"question": question.text, "answer": question.answer, "prediction": reply}
        for question, reply in zip(played.episode.questions, played.replies, strict=True)
    ]
    did = {"actions": list(played.actions), "pairs": played.pairs, "summary": played.summary}
    return {"reward": reward, "answers": answers} | {k: v for k, v in did.items() if v}


def grpo_objective(
    config: Training, base: Base, tokenizer: Tokenizer, splits: Splits, out: Path
) -> Objective:
    settings, benchmark = config.grpo, find_benchmark(config.data.benchmark)
    config = replace(config, context_spans=config.context_spans or benchmark.context_spans)
    reward = find_reward(config, benchmark, out)
    agent = make_entrants([settings.agent], False, config)[0].agent
    acts = any(episode.task for episode in splits["train"])
    parts = {
        "extraction": agent.reading.extraction,
        "summary": agent.reading.summary,
        "action": acts,
    }
    _require_kinds(settings, [*(kind for kind, part in parts.items() if part), "answer"])
    explorer = sampling_with(agent, Sampler(settings.temperature))
    params = prepare(agent, base.model, tokenizer, seed_key(config.seed))
    frozen = Frozen(base, params._replace(model=None, rule=None))  # type: ignore[arg-type]

    questions = 1 if agent.reading.question_aware else settings.questions
    room = room_for(agent, tokenizer, [e for split in splits.values() for e in split], questions)
    player = _Player(config, benchmark, reward, tokenizer, frozen, room, questions)

    def refresh(arrays: Arrays, steps_done: int) -> Arrays:
        every = settings.refresh_every
        if not (agent.reading.rule and every and steps_done and steps_done % every == 0):
            return {}
        model = _current(frozen, arrays).model
        return {"rule": prepare(agent, model, tokenizer, seed_key(config.seed)).rule}

    return Objective(
        frozen,
        draw=partial(player.draw, explorer),
        measure=partial(measure, explorer, settings),
        assess=partial(player.assess, agent),
        headline="reward",
        trainable={},
        kept={"rule": params.rule},
        refresh=refresh,
        export=lambda arrays: write_settings(out, config, {}),
    )
