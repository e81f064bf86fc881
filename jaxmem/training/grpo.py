"""The `grpo` objective: samples a group of rollouts for each episode, and updates θ₀."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmem.batching import stack_padded
from jaxmem.data.episodes import Episode
from jaxmem.errors import require
from jaxmem.evaluation.agent_specs import make_specs
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.scoring import share_held
from jaxmem.models.checkpoint import load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.mesh import local
from jaxmem.models.processes import from_all, in_all, my_share
from jaxmem.models.sharding import mesh_of, placed
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.adapters import save_adapter
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.params import Params, prepare
from jaxmem.rollout.text_io import TextAgent
from jaxmem.sampling.sampler import Sampler
from jaxmem.settings import Location
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Reward, Training
from jaxmem.training.credit.assigning import CreditAssigner, make_assigner, require_fit
from jaxmem.training.credit.quizzes import QuizWriter
from jaxmem.training.dialogues import sided
from jaxmem.training.folder import model_source, write_settings
from jaxmem.training.groups import (
    PlayedEpisode,
    padding_for,
    play,
    play_dialogues,
    played_together,
    sampling_with,
)
from jaxmem.training.grpo_loss import (
    GrpoConstants,
    Rollout,
    as_rollouts,
    measure,
    require_kinds,
    token_count,
    with_credit,
)
from jaxmem.training.objective import Arrays, Objective, StepBatch
from jaxmem.training.policy_gradient import group_advantages
from jaxmem.training.rewards import find_reward
from jaxmem.training.shares import share_of
from jaxmem.training.splits import Splits
from jaxmem.training.summaries import as_text, of_writes, tally, warn_of_no_writes
from jaxmem.users.conversing import in_dialogue
from jaxmem.users.evaluation import make_cast

_Play = Callable[..., Iterator[PlayedEpisode]]
"""From a reader, up to `size` episodes and their keys."""
_UNREWARDED = "No rollout of a step could be rewarded. Mend that, and run the same command again."


def _current(frozen: GrpoConstants, arrays: Arrays) -> Params:
    """Only an adapter has anything to compute. `jit` would copy trained weights."""
    return (jax.jit(GrpoConstants.current) if "adapter" in arrays else GrpoConstants.current)(
        frozen, arrays
    )


def _mean(scores: Sequence[float | None]) -> float | None:
    return None if None in scores else float(np.mean(np.array(scores)))


@dataclass(frozen=True)
class _Player:
    """Samples and scores rollouts: the part of the objective that runs on the host."""

    config: Training
    benchmark: Benchmark
    reward: Reward | None
    """A dialogue scores itself."""
    tokenizer: Tokenizer
    frozen: GrpoConstants
    questions: int
    assigner: CreditAssigner

    def draw(
        self, agent: Agent, play: _Play, arrays: Arrays, episodes: Sequence[Episode], key: Array
    ) -> StepBatch:
        settings, reader = self.config.grpo, self._reader(agent, arrays)
        count, played, scores = len(episodes) * settings.group, [], []

        def summaries() -> Iterator[dict[str, Any]]:
            """Other processes get these. A trajectory stays where it was played."""
            rollouts = self._play(reader, play, episodes, settings.group, key)
            for number, one in zip(my_share(count), rollouts, strict=True):
                played.append(one)
                scores.append(self._scores(one))
                reward, tokens = _mean(scores[-1]), int(token_count(settings, one.trajectory))
                text = as_text(one, reward) if number < settings.group else None
                about = {
                    "episode": one.episode.id,
                    "reward": reward,
                    "tokens": tokens,
                    "text": text,
                }
                yield about | tally(one.trajectory)

        each = from_all(summaries)[:count]
        rewards = np.array([one["reward"] for one in each], float).reshape(-1, settings.group)
        in_all(partial(require, not np.isnan(rewards).all(), _UNREWARDED))
        counts = np.array([one["tokens"] for one in each])
        batch, teaches = self._batch(reader, played, scores, rewards, counts)
        metrics = {
            "reward": np.nanmean(rewards),
            "tied": np.mean(~teaches),
            "unrewarded": np.isnan(rewards).mean(),
            "tokens": counts.mean(),
        }
        if quizzes := from_all(lambda: [len(quiz) for one in played for quiz in one.quizzes]):
            metrics["chunk_questions"] = np.mean(quizzes)
        ranked = sorted(
            range(settings.group), key=lambda n: np.nan_to_num(rewards[0, n], nan=-np.inf)
        )
        sample = {
            "episode": each[0]["episode"],
            "best": each[ranked[-1]]["text"],
            "worst": each[ranked[0]]["text"],
        }
        writes = of_writes(each)
        if writes.get("writes") == 0:
            warn_of_no_writes(settings.agent)
        return StepBatch(batch, metrics | writes, sample)

    def _batch(
        self,
        reader: TextAgent,
        played: Sequence[PlayedEpisode],
        scores: Sequence[Sequence[float | None]],
        rewards: np.ndarray,
        counts: np.ndarray,
    ) -> tuple[Rollout, np.ndarray]:
        """Also says which of the step's groups, or of its rollouts, have any credit."""
        trajectories = stack_padded([self.assigner.with_target(reader, one) for one in played])
        numbers = jnp.array(rewards), jnp.array(counts), jnp.array(my_share(rewards.size))
        rollouts = partial(as_rollouts, self.config.grpo, trajectories, *numbers)
        if not self.config.credit.methods:
            return rollouts(), np.asarray(group_advantages(jnp.array(rewards)).any(1))
        credit, mine = self.assigner(reader, played, trajectories, scores, rewards, counts.max())
        teaches = np.array(from_all(mine.tolist)[: rewards.size])
        return with_credit(rollouts(jnp.array(teaches)), credit), teaches

    def assess(
        self, agent: Agent, play: _Play, arrays: Arrays, episodes: Sequence[Episode], key: Array
    ) -> Iterator[dict[str, Any]]:
        for played in self._play(self._reader(agent, arrays), play, episodes, 1, key):
            metrics = {"reward": _mean(self._scores(played))} | of_writes(
                [tally(played.trajectory)]
            )
            if agent.reading.takes_notes and played.result is None:
                notes = [note.text for note in played.known.notes]
                held = [share_held(self.benchmark, notes, q) for q in played.episode.questions]
                metrics["coverage"] = float(np.mean(held))
            yield metrics

    def _reader(self, agent: Agent, arrays: Arrays) -> TextAgent:
        return TextAgent(agent, _current(self.frozen, arrays), self.tokenizer)

    def _play(
        self, reader: TextAgent, play: _Play, episodes: Sequence[Episode], times: int, key: Array
    ) -> Iterator[PlayedEpisode]:
        for_questions, for_tokens = jax.random.split(key)
        seed = int(jax.random.bits(for_questions))
        count = len(episodes) * times
        size = played_together(self.config, mesh_of(reader.params.model))
        mine, keys = my_share(count), jax.random.split(for_tokens, count)
        needed = {n // times for n in mine}
        sampled = {n: self.benchmark.sample(episodes[n], self.questions, seed) for n in needed}
        for first in range(0, len(mine), size):
            some = mine[first : first + size]
            yield from play(
                reader, [sampled[n // times] for n in some], keys[np.array(some)], size=size
            )

    def _scores(self, played: PlayedEpisode) -> list[float | None]:
        """Of each question, or of the dialogue."""
        if self.reward is not None:
            return list(map(self.reward, played.replies, played.episode.questions))
        assert played.result is not None
        if failure := played.result.details.get("simulator_failure"):
            logging.getLogger(__name__).warning("The simulator failed. %s", failure)
        return [played.result.score]


def _whole(model: Decoder) -> Decoder:
    """On this process's rows of the mesh, with a copy in each."""
    return placed(model, local(mesh_of(model)))


def _examiner(config: Training, base: BaseModel, tokenizer: Tokenizer) -> QuizWriter:
    settings = config.credit.fine_mem
    if not settings.model:
        return QuizWriter(config, _whole(base.model), tokenizer, settings.questions)
    model = load_model(settings.model, config.dtype)
    return QuizWriter(config, model, load_tokenizer(settings.model), settings.questions)


def grpo_objective(
    config: Training, base: BaseModel, tokenizer: Tokenizer, splits: Splits, out: Path
) -> Objective:
    if config.learn.extractor:  # no other token depends on it
        config = replace(config, grpo=replace(config.grpo, tokens=("extraction",)))
    settings, benchmark = config.grpo, find_benchmark(config.data.benchmark)
    config = replace(config, context_spans=config.context_spans or benchmark.context_spans)
    reward = find_reward(config, benchmark, out)
    agent = make_specs([settings.agent], False, config)[0].agent
    episodes = [episode for split in splits.values() for episode in share_of(split)]
    parts = {
        "extraction": agent.reading.extraction,
        "summary": agent.reading.summary,
        "edit": agent.reading.managing,
        "action": any(from_all(lambda: [any(e.task or e.scenario for e in episodes)])),
        "answer": not benchmark.converses,
    }
    require_kinds(settings, [kind for kind, part in parts.items() if part])
    in_all(partial(require_fit, config, agent, episodes))
    params = prepare(agent, _whole(base.model), tokenizer, seed_key(config.seed))

    questions = 1 if agent.reading.question_aware else settings.questions
    in_training: _Play
    if benchmark.converses:
        require(
            not config.dialogue.recall,
            "grpo trains a dialogue's turns, not answers from memory. Set dialogue.recall = false.",
        )
        cast = make_cast(config, source := model_source(config, out), out / "verdicts")
        scenario_of = sided(config, cast, source, episodes[0])
        form = scenario_of(episodes[0]).form(config.dialogue)
        agent, params = in_dialogue(agent, params, tokenizer, form)
        in_training = held_out = partial(play_dialogues, cast=cast, scenario_of=scenario_of)
    else:
        room, quiz = padding_for(agent, tokenizer, episodes, questions), None
        if "memory" in config.credit.needs:  # its quizzes come after each step, in the same room
            agent = replace(agent, reading=replace(agent.reading, segment_steps=1))
            most = config.credit.fine_mem.questions, config.extraction.question_tokens + 2
            room = room._replace(
                questions=max(room.questions, most[0]), tokens=max(room.tokens, most[1])
            )
            quiz = _examiner(config, base, tokenizer)
        in_training, held_out = partial(play, room=room, quiz=quiz), partial(play, room=room)

    explorer = sampling_with(agent, Sampler(settings.temperature))
    trainable: Arrays = {}
    if config.learn.extractor:
        trainable["extractor"] = params.extractor and params.extractor.adapter
        require(
            bool(trainable["extractor"]),
            "learn.extractor needs a LoRA to start from. Train one with objective = extractor, "
            "and name it as extraction.adapter.",
        )
        explorer = replace(explorer, answering=agent.answering)  # sampling would only add noise
    frozen = GrpoConstants(base, params._replace(model=None, rule=None))  # type: ignore[arg-type]
    assigner = make_assigner(config, benchmark, tokenizer, episodes)
    player = _Player(config, benchmark, reward, tokenizer, frozen, questions, assigner)

    def refresh(arrays: Arrays, steps_done: int) -> Arrays:
        every = settings.refresh_every
        due = every and steps_done and steps_done % every == 0
        if trainable or not (agent.reading.rule and due):
            return {}
        model = _current(frozen, arrays).model
        return {"rule": prepare(agent, model, tokenizer, seed_key(config.seed)).rule}

    def export(arrays: Arrays) -> None:
        changes = {}
        if trainable:
            name = Location("extractor.safetensors")
            save_adapter(out / name, "extractor", jax.device_get(arrays["extractor"]), base.model)
            changes["extraction"] = replace(config.extraction, adapter=name)
        write_settings(out, config, changes)

    return Objective(
        frozen,
        draw=partial(player.draw, explorer, in_training),
        measure=partial(measure, explorer, settings),
        assess=partial(player.assess, agent, held_out),
        headline="reward",
        trainable=trainable,
        kept={"rule": params.rule},
        refresh=refresh,
        export=export,
    )
