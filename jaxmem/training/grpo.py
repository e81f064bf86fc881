"""The `grpo` objective: play each episode several times, and move θ₀ towards the better ones."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmem.batching import stack_padded
from jaxmem.data.episodes import Episode
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.entrants import make_entrants
from jaxmem.evaluation.scoring import share_held
from jaxmem.models.sharding import mesh_of
from jaxmem.parallel.processes import from_all, in_all, my_share
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.episode import Trajectory
from jaxmem.rollout.params import Params, prepare
from jaxmem.rollout.text_io import TextAgent
from jaxmem.sampling.sampler import Sampler
from jaxmem.text.tokenizer import Tokenizer
from jaxmem.training.base import Base
from jaxmem.training.config import Reward, Training
from jaxmem.training.datasets import Splits
from jaxmem.training.folder import write_settings
from jaxmem.training.groups import Played, Room, play, played_together, room_for, sampling_with
from jaxmem.training.grpo_loss import Frozen, as_rollouts, measure, require_kinds, token_count
from jaxmem.training.objective import Arrays, Drawn, Objective
from jaxmem.training.policy_gradient import group_advantages
from jaxmem.training.rewards import find_reward


def _current(frozen: Frozen, arrays: Arrays) -> Params:
    """Only an adapter has anything to compute. `jit` would copy trained weights."""
    return (jax.jit(Frozen.current) if "adapter" in arrays else Frozen.current)(frozen, arrays)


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
        count, played = len(episodes) * settings.group, []

        def summaries() -> Iterator[dict[str, Any]]:
            """Other processes get these. A trajectory stays where it was played."""
            rollouts = self._play(agent, arrays, episodes, settings.group, key)
            for number, one in zip(my_share(count), rollouts, strict=True):
                played.append(one.trajectory)
                reward, tokens = self._reward(one), int(token_count(settings, one.trajectory))
                text = _as_text(one, reward) if number < settings.group else None
                yield {"reward": reward, "tokens": tokens, "text": text} | _tally(one.trajectory)

        each = from_all(summaries)[:count]
        rewards = np.array([one["reward"] for one in each], float).reshape(-1, settings.group)
        message = (
            "No rollout of a step could be rewarded. Mend that, and run the same command again."
        )
        in_all(partial(require, not np.isnan(rewards).all(), message))
        counts, mine = jnp.array([one["tokens"] for one in each]), jnp.array(my_share(count))
        batch = as_rollouts(settings, stack_padded(played), jnp.array(rewards), counts, mine)
        metrics = {
            "reward": np.nanmean(rewards),
            "tied": np.mean(~group_advantages(jnp.array(rewards)).any(1)),
            "unrewarded": np.isnan(rewards).mean(),
            "tokens": counts.mean(),
        }
        ranked = sorted(
            range(settings.group), key=lambda n: np.nan_to_num(rewards[0, n], nan=-np.inf)
        )
        sample = {
            "episode": episodes[0].id,
            "best": each[ranked[-1]]["text"],
            "worst": each[ranked[0]]["text"],
        }
        writes = _of_writes(each)
        if writes.get("writes") == 0:
            _warn_of_no_writes(settings.agent)
        return Drawn(batch, metrics | writes, sample)

    def assess(
        self, agent: Agent, arrays: Arrays, episodes: Sequence[Episode], key: Array
    ) -> Iterator[dict[str, Any]]:
        for played in self._play(agent, arrays, episodes, 1, key):
            metrics = {"reward": self._reward(played)} | _of_writes([_tally(played.trajectory)])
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
        size = played_together(self.config, mesh_of(reader.params.model))
        mine = my_share(len(repeated))
        keys = jax.random.split(for_tokens, len(repeated))[np.array(mine)]
        return play(reader, [repeated[n] for n in mine], keys, size, self.room)

    def _reward(self, played: Played) -> float | None:
        each = list(map(self.reward, played.replies, played.episode.questions))
        return None if None in each else float(np.mean(np.array(each)))


def _tally(trajectory: Trajectory) -> dict[str, int]:
    """Sums over the steps, of the parts that the agent has."""
    steps, totals = trajectory.steps, {}
    if steps.pairs is not None:
        totals["pairs_per_write"] = int(steps.pairs.real.sum())
    if steps.write is not None:
        totals["rejected_writes"] = int(steps.write.rejected.sum())
    return {"writes": int(steps.triggered.sum())} | totals if totals else {}


def _of_writes(tallies: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    if "writes" not in tallies[0]:
        return {}
    writes = sum(tally["writes"] for tally in tallies)
    names = [name for name in ("pairs_per_write", "rejected_writes") if name in tallies[0]]
    shares = {n: sum(tally[n] for tally in tallies) / writes if writes else None for n in names}
    return {"writes": writes / len(tallies)} | shares


@cache
def _warn_of_no_writes(agent: str) -> None:
    logging.getLogger(__name__).warning(
        "In a whole step, %s wrote nothing: the text fits context_budget. Lower that.", agent
    )


def _as_text(played: Played, reward: float | None) -> dict[str, Any]:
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
    require_kinds(settings, [*(kind for kind, part in parts.items() if part), "answer"])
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
