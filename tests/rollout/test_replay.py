from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from jaxmem.data.episodes import Episode, Question, Task, Turn
from jaxmem.rollout.replay import replay
from jaxmem.sampling.constraints import StopAt
from jaxmem.sampling.decode import Generation
from jaxmem.sampling.sampler import Sampler
from jaxmem.sampling.score import LOGIT_BLOCK, score
from jaxmem.tokens import Tokens
from jaxmem.training.groups import padding_for, play, sampling_with

TURNS = tuple(Turn(f"{name} keeps {n} bees and a red kayak.") for n, name in enumerate("ABCDEFGH"))
QUESTIONS = (Question("0", "Who keeps bees?", "A"), Question("1", "What is red?", "a kayak"))
UNDER_DELTA = ("extraction.under_fast_weights=true", "sgd.learning_rate=1")
FEW_EDITS = ("managing.edits=2", "managing.note_tokens=3", "prompts.manage.examples=[]")


def tool(number, actions):
    return TURNS[len(actions) : len(actions) + 2]


STREAM = Episode("stream", TURNS, QUESTIONS)
SEARCH = Episode("search", (), QUESTIONS, task=Task(tool, 0, ("Who?", "What?", "When?")))


def rollout(reader, episode):
    reader = replace(reader, agent=sampling_with(reader.agent, Sampler(0.8)))
    room = padding_for(reader.agent, reader.tokenizer, [episode], 2)
    [played] = play(reader, [episode], jax.random.split(jax.random.key(0), 1), size=1, room=room)
    return reader.agent, reader.params, played.trajectory


@pytest.mark.parametrize(
    ("name", "changes", "episode", "kinds"),
    [
        pytest.param(
            "tmem", UNDER_DELTA, SEARCH, {"action", "extraction", "answer"}, marks=pytest.mark.slow
        ),
        pytest.param("managed", FEW_EDITS, STREAM, {"edit", "answer"}, marks=pytest.mark.slow),
        ("summary", (), STREAM, {"summary", "answer"}),
        pytest.param("hybrid", (), STREAM, {"extraction", "answer"}, marks=pytest.mark.slow),
    ],
)
def test_replayed_log_probabilities_equal_the_sampled_ones(reader, name, changes, episode, kinds):
    agent, params, trajectory = rollout(reader(name, *changes), episode)
    replayed = jax.jit(replay, static_argnums=0)(agent, params, trajectory)
    assert set(replayed) == kinds and trajectory.steps.triggered.sum() > 1
    for tokens in replayed.values():
        assert tokens.chosen.any() and (tokens.sampled[tokens.chosen] < 0).any()
        np.testing.assert_allclose(tokens.log_probs, tokens.sampled, atol=2e-3)


@pytest.mark.slow
def test_sampled_extraction_tokens_have_a_gradient_and_forced_ones_none(reader):
    agent, params, trajectory = rollout(reader("notes"), STREAM)
    generation = trajectory.steps.extraction.generation
    forced = generation.tokens.mask & ~generation.chosen

    def log_probs(model):
        replayed = replay(agent, params._replace(model=model), trajectory, kinds=["extraction"])
        return replayed["extraction"].log_probs

    @jax.jit
    def largest_gradient(model, tokens):
        gradient = jax.grad(lambda model: log_probs(model).sum(where=tokens))(model)
        return jnp.max(jnp.array([abs(x).max() for x in jax.tree.leaves(gradient)]))

    assert forced.any() and largest_gradient(params.model, ~generation.chosen) == 0
    assert 0 < largest_gradient(params.model, generation.chosen) < jnp.inf


def test_no_array_of_the_gradient_has_logits_for_all_tokens(model):
    rows, width, vocabulary = 5, 3 * LOGIT_BLOCK, model.config.vocab_size
    tokens = Tokens.empty(rows, width)

    def total(model):
        return score(
            model,
            Tokens.empty(rows, 4),
            Generation(tokens, jnp.zeros((rows, width)), tokens.mask),
            constraint=StopAt(jnp.zeros(vocabulary, bool)),
            sampler=Sampler(1),
            fast_weights={},
        ).log_probs.sum()

    def shapes(jaxpr):
        yield from (v.aval.shape for equation in jaxpr.eqns for v in equation.outvars)
        for inner in subjaxprs(jaxpr):
            yield from shapes(inner)

    sizes = [np.prod(s) for s in shapes(jax.make_jaxpr(jax.grad(total))(model)) if vocabulary in s]
    assert max(sizes) == LOGIT_BLOCK * vocabulary
