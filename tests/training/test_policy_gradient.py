from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmem
from jaxmem.batching import take
from jaxmem.envs.stream import stream_segments
from jaxmem.rollout import episode
from jaxmem.rollout.params import prepare
from jaxmem.rollout.replay import Replayed
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Grpo
from jaxmem.training.groups import sampling_with
from jaxmem.training.grpo_loss import GrpoConstants, Rollout, as_rollouts, measure
from jaxmem.training.policy_gradient import group_advantages, token_sums, token_weights
from tests.helpers import assert_close

GROUP = 64


def test_advantages_are_standard_scores_within_each_group():
    rewards = np.random.default_rng(0).random((3, 5))
    spread = rewards.std(1, ddof=1, keepdims=True) + 1e-6
    expected = (rewards - rewards.mean(1, keepdims=True)) / spread
    assert_close(group_advantages(jnp.asarray(rewards)), expected)


@pytest.mark.parametrize("value", [0, 0.1, 1 / 3, 1e4 + 0.1, np.nan])
def test_equal_rewards_give_no_advantage_and_no_nan(value):
    assert group_advantages(jnp.full((2, 7), value)).tolist() == [[0] * 7] * 2


def test_a_missing_reward_has_no_part():
    rewards = jnp.array([[1, jnp.nan, 0], [jnp.nan, 5, jnp.nan]])
    assert_close(group_advantages(rewards), np.array([[1, 0, -1], [0, 0, 0]]) * 0.5**0.5)


def test_aggregations_are_means_over_tokens_or_over_sequences():
    losses = [[1.0, 2, 6], [5.0], []]
    counts, sums = (jnp.array(list(map(f, losses))) for f in (len, sum))
    for how, expected in {"token": 14 / 4, "sequence": (3 + 5) / 3, "sum": 14 / 3}.items():
        assert (sums * token_weights(counts, how)).mean() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("advantage", "slopes", "gain"), [(2, [-1, -2, 0], 5.4), (-2, [0, 2, 3], -6.6)]
)
def test_a_clipped_token_has_no_gradient(advantage, slopes, gain):
    chosen, zeros = jnp.array([True, True, True, False]), jnp.zeros(4)

    def sums(log_probs, kl=0):
        tokens = Replayed(chosen, zeros, log_probs, zeros, zeros)
        return token_sums([tokens], [jnp.float32(advantage)], 0.2, kl)

    log_ratios = jnp.log(jnp.array([0.5, 1, 1.5, 9]))
    divergence = sum(1 / ratio - 1 + np.log(ratio) for ratio in (0.5, 1, 1.5))
    assert_close(jax.grad(lambda x: sums(x)["loss"])(log_ratios), np.array([*slopes, 0.0]))
    assert sums(log_ratios)["clipped"] == 1
    assert sums(log_ratios, kl=0.1)["loss"] == pytest.approx(0.1 * divergence - gain)


class Problem:
    """An episode in which each token is one of two, so that every rollout can be listed."""

    def __init__(self, model, tokenizer, settings):
        changes = [
            *(
                "rule=sgd",
                "sgd.learning_rate=0.3",
                "context_budget=16",
                "span_tokens=16",
                "context_spans=1",
                "prompts.extract.system=",
                "prompts.recall.system=",
                "sgd.batch=1",
                "answering.max_tokens=1",
            ),
            *("extraction.pairs=1", "extraction.tokens=7", "prompts.extract.reply=Done"),
            *("extraction.question_tokens=2", "extraction.answer_tokens=2"),
        ]
        agent = jaxmem.make_agent("weights", jaxmem.override(settings, changes))
        self.agent = sampling_with(agent, Sampler(3, top_k=2))
        self.params = prepare(self.agent, model, tokenizer, jax.random.key(0))
        text = tokenizer.encode("What is the city\n")
        [self.segment] = stream_segments([text], self.agent.reading.shape, 2)
        self.roll = jax.jit(jax.vmap(self._roll, (None, None, 0)))

    def _roll(self, model, writer, key):
        """Tokens are sampled by `model`, under the Δ that `writer` makes of the same pairs."""
        agent, params = self.agent, self.params._replace(model=model)
        start = episode.start(agent.reading, params, self.segment, key)
        _, steps = episode.read(agent.reading, params, start, self.segment)
        state, _ = episode.read(agent.reading, params._replace(model=writer), start, self.segment)
        answers = episode.answer(agent, params, state, Tokens.batch([[40, 41]]))
        return episode.Trajectory(steps, answers, episode.answer_prefix(agent, params, state))

    def every_key(self, model):
        """A key for each different rollout: they are all found when their chances add up to 1."""
        found = {}
        for keys in jax.random.split(jax.random.key(0), (16, GROUP)):
            drawn = self.roll(model, model, keys)
            each = zip(tokens_of(drawn), keys, chances_of(drawn), strict=True)
            found |= {tokens.tobytes(): (key, chance) for tokens, key, chance in each}
            if sum(chance for _, chance in found.values()) > 0.9999:
                return [key for key, _ in found.values()]
        raise AssertionError(f"{len(found)} rollouts are not all of them.")


def of_each(trajectories, field):
    actions = trajectories.steps.extraction, trajectories.answers
    arrays = [np.asarray(field(action.generation)) for action in actions]
    return np.hstack([x.reshape(len(x), -1) for x in arrays])


def tokens_of(trajectories):
    return of_each(trajectories, lambda generation: generation.tokens.ids)


def chances_of(trajectories):
    log_probs = of_each(trajectories, lambda generation: generation.log_probs)
    return np.exp(log_probs.sum(1, np.float64))


@pytest.fixture(scope="module")
def problem(model, tokenizer, settings):
    return Problem(model, tokenizer, settings)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["off", "exact"])
def test_the_expected_gradient_is_that_of_the_exactly_enumerated_reward(problem, model, mode):
    found = problem.every_key(model)
    keys, real = jnp.stack(found + found[:1] * (GROUP - len(found))), np.arange(GROUP) < len(found)
    drawn = problem.roll(model, model, keys)
    p, rewards = chances_of(drawn) * real, np.random.default_rng(0).integers(2, size=GROUP) * 1.0
    assert len(found) >= 8 and drawn.steps.write.rows.any()

    def expected_reward(model, writer):
        again = problem.roll(model, writer, keys)
        np.testing.assert_array_equal(tokens_of(again), tokens_of(drawn))
        return (chances_of(again) * real) @ rewards

    # Over all groups of two, with rewards of 0 or 1, GRPO's mean step is ∇E[R] / √2.
    groups = jnp.stack(jnp.meshgrid(rewards, rewards, indexing="ij"), -1)
    advantages = group_advantages(groups)[..., 0] @ p * 2**0.5
    rollouts = Rollout(drawn, advantages, p, p)
    one = partial(measure, problem.agent, replace(Grpo(), meta_gradient=mode))
    frozen = GrpoConstants(BaseModel(model, None), problem.params)

    def loss(model):
        arrays = {"model": model, "rule": problem.params.rule}
        return jax.vmap(lambda rollout: one(arrays, frozen, rollout, None))(rollouts)["loss"].sum()

    gradient = jax.jit(jax.grad(loss))(model)
    norm, size = float(optax.tree.norm(gradient)), 1e-4

    def slope(through_writes):
        ends = [optax.tree.add_scale(model, s / norm, gradient) for s in (-size, size)]
        higher, lower = (expected_reward(m, m if through_writes else model) for m in ends)
        return (higher - lower) / (2 * size)

    assert slope(mode == "exact") == pytest.approx(norm, rel=0.01)
    if mode == "exact":  # so this test can tell the two gradients apart
        assert slope(False) != pytest.approx(norm, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["extraction", "answer"])
def test_only_the_named_kinds_are_in_the_loss(problem, model, kind):
    drawn = problem.roll(model, model, jax.random.split(jax.random.key(0), GROUP))
    trajectory, one = take(drawn, 0), jnp.float32(1)
    sampled = {"extraction": trajectory.steps.extraction, "answer": trajectory.answers}
    counts = {name: int(action.generation.chosen.sum()) for name, action in sampled.items()}
    assert 0 < counts["answer"] < counts["extraction"]

    # With a ratio and an advantage of 1, each token in the loss lowers it by 1.
    loss = jax.jit(partial(measure, problem.agent, Grpo(tokens=(kind,))))
    frozen, rollout = (
        GrpoConstants(BaseModel(model, None), problem.params),
        Rollout(trajectory, one, one, one),
    )
    measured = loss({"rule": problem.params.rule}, frozen, rollout, None)
    assert measured["loss"] == pytest.approx(-counts[kind], abs=0.01)


@pytest.mark.slow
def test_leaving_out_tied_groups_keeps_the_gradient(problem, model):
    drawn = take(problem.roll(model, model, jax.random.split(jax.random.key(0), GROUP)), slice(4))
    batch = as_rollouts(Grpo(), drawn, jnp.array([[1.0, 1], [0, 1]]), jnp.ones(4))
    assert batch.trajectory.answers.generation.chosen.any((1, 2)).tolist() == [0, 0, 1, 1]
    frozen = GrpoConstants(BaseModel(model, None), problem.params)

    @jax.jit
    @jax.grad
    def gradient(model, batch):
        one = partial(measure, problem.agent, Grpo(), {"model": model, "rule": problem.params.rule})
        return jax.vmap(lambda rollout: one(frozen, rollout, None))(batch)["loss"].sum()

    whole = gradient(model, batch._replace(trajectory=drawn))
    assert optax.tree.norm(whole) > 0
    assert_close(gradient(model, batch), whole)
