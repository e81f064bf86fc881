"""Writes, rollouts and training on a model with Gated DeltaNet layers."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.memory.rows import encode_pairs, make_lesson
from jaxmem.memory.rule import write
from jaxmem.rollout.replay import replay
from jaxmem.sampling.sampler import Sampler
from jaxmem.training.groups import padding_for, play, sampling_with
from tests import samples, tiny
from tests.helpers import assert_close
from tests.memory.oracles import FACTS, plain_sgd

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def reader_of(hybrid, settings, name, *changes):
    agent = jaxmem.make_agent(name, jaxmem.override(settings, changes))
    model = jaxmem.load_model(hybrid, "float32", scan_layers=True)
    return jaxmem.TextAgent.create(agent, model, jaxmem.load_tokenizer(hybrid), KEY)


def test_a_packed_write_below_the_states_equals_plain_sgd(hybrid, settings):
    reader = reader_of(hybrid, settings, "weights", "rule=sgd", "sgd.layers=[1]")
    rule, params = reader.agent.reading.rule, reader.params
    lesson = make_lesson(params.template, params.end, encode_pairs(reader.tokenizer, FACTS))
    empty = rule.init(params.model, params.rule)
    delta = write(rule, params.model, params.rule, empty, lesson)[0].fast_weights
    expected = plain_sgd(params.model, rule, params.rule, [lesson])
    assert_close({site: change.b for site, change in delta.items()}, expected, 1e-3)


def test_an_episodes_replay_gives_its_sampled_log_probabilities(hybrid, settings):
    changes = "extraction.under_fast_weights=true", "sgd.learning_rate=1", "sgd.layers=[-2]"
    reader = reader_of(hybrid, settings, "tmem", *changes)
    reader = replace(reader, agent=sampling_with(reader.agent, Sampler(0.8)))
    turns = tuple(jaxmem.Turn(f"Ada keeps {n} bees and a red kayak.") for n in range(8))
    episodes = [jaxmem.Episode("bees", turns, (jaxmem.Question("0", "Who keeps bees?", "Ada"),))]
    room = padding_for(reader.agent, reader.tokenizer, episodes, 1)
    [played] = play(reader, episodes, KEY[None], size=1, room=room)
    assert played.trajectory.steps.triggered.sum() > 1
    replayed = jax.jit(replay, static_argnums=0)(reader.agent, reader.params, played.trajectory)
    for tokens in replayed.values():
        assert tokens.chosen.any()
        np.testing.assert_allclose(tokens.log_probs, tokens.sampled, atol=2e-3)


def test_a_stored_memory_recalls_what_it_was_taught(hybrid, tmp_path):
    pairs = [{"question": "Who keeps bees?", "answer": "Ada"}]
    memory = jaxmem.Memory.open(tmp_path / "memory", hybrid, settings=tiny.memory_settings())
    memory.learn(samples.write_lines(tmp_path / "pairs.jsonl", pairs))
    assert memory.ask("Who keeps bees?", agent="weights")[0].answer == "Ada"


def test_training_moves_every_parameter_and_refuses_experts(hybrid, tmp_path):
    data = samples.write_lines(tmp_path / "pairs.jsonl", [{"question": "Who?", "answer": "Ada"}])
    changes = ["objective=sft", "learn.model=0.01", "batch=1", "steps=5", f"model={hybrid}"]
    config = jaxmem.override(jaxmem.Training(), [*changes, f"data.train={data}"])
    config = replace(config, data=replace(config.data, held_out=config.data.train))
    first, *_, last = jaxmem.train(config, tmp_path / "run")["held_out"]
    assert last["loss"] < first["loss"] / 2
    old, new = map(jaxmem.load_model, (hybrid, tmp_path / "run/model"))
    assert all(jax.tree.leaves(jax.tree.map(lambda x, y: (x != y).any(), old, new)))

    experts = Path(__file__).parents[1] / "references/qwen3_next"
    with pytest.raises(jaxmem.InputError, match="mixture of experts"):
        jaxmem.train(replace(config, model=str(experts)), tmp_path / "other")
