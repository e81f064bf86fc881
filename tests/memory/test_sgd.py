from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxmem.memory.rule import write
from jaxmem.memory.sgd import Sgd
from tests.helpers import assert_close
from tests.memory.oracles import FACTS, losses_and_keys, plain_sgd, sequences

KEY = jax.random.key(0)
RULE = Sgd(layers=(-2, -1), learning_rate=0.01, epochs=3, batch=4)


def teach(rule, model, lesson, **changes):
    params = rule.prepare(model, lesson, KEY)._replace(**changes)
    return write(rule, model, params, rule.init(model, params), lesson)


def test_the_defaults_are_the_papers():
    paper = Sgd((-4, -3, -2, -1), ("gate", "up", "down"), 6, "svd", 5e-4, 5, 16, optax.sgd)
    assert Sgd() == paper


def test_the_svd_start_is_the_top_right_singular_vectors_times_their_values(model, lesson):
    for site, (a, b) in RULE.init(model, RULE.prepare(model, None, KEY)).fast_weights.items():
        _, s, vt = np.linalg.svd(np.asarray(model.weight(site), np.float64).T)
        expected = s[:6, None] * vt[:6]
        assert_close(a @ a.T, expected.T @ expected, 1e-3)  # a singular vector's sign is free
        assert not b.any()


def test_the_random_start_follows_its_key(model, lesson):
    rule = replace(RULE, subspace="random")
    first, second = (rule.prepare(model, None, jax.random.key(s)).subspace for s in (0, 1))
    columns = np.concatenate([np.linalg.norm(a, axis=0) for a in first.values()])
    assert abs(columns.mean() - 1) < 0.1
    assert len({float(a[0, 0]) for a in [*first.values(), *second.values()]}) == 12


@pytest.mark.parametrize("line_tokens", [1, 256])
def test_a_write_is_epochs_of_plain_gradient_steps_on_b(model, lesson, line_tokens):
    params = RULE.prepare(model, None, KEY)
    state, report = teach(replace(RULE, line_tokens=line_tokens), model, lesson(FACTS))
    expected = plain_sgd(model, RULE, params, [lesson(FACTS[:4]), lesson(FACTS[4:])])
    assert_close({site: b for site, (_, b) in state.fast_weights.items()}, expected)
    assert all((a == params.subspace[site]).all() for site, (a, _) in state.fast_weights.items())
    assert (
        losses_and_keys(model, state.fast_weights, *sequences(lesson(FACTS)))[0].mean()
        < report.stats.loss
    )


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam])
def test_padded_rows_take_no_step(model, lesson, optimizer):
    rule, padded = replace(RULE, optimizer=optimizer), lesson(FACTS[:3], 12)
    scattered = padded.replace(rows=jax.tree.map(lambda x: jnp.roll(x, 3, 0), padded.rows))
    assert_close(teach(rule, model, scattered), teach(rule, model, lesson(FACTS[:3])), 1e-3)


def test_a_diverging_write_is_rejected(model, lesson):
    state, report = teach(RULE, model, lesson(FACTS), learning_rate=jnp.float32(1e38))
    assert report.rejected
    assert not any(b.any() for _, b in state.fast_weights.values())
