from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxmem import Unrolling, quiz, write_all
from jaxmem.data.bundled import calibration_pairs
from jaxmem.memory.graft import Graft
from jaxmem.memory.ridge import Ridge
from jaxmem.memory.rule import write
from jaxmem.memory.sgd import Sgd, adam
from tests.helpers import assert_close, dense
from tests.memory.oracles import FACTS, losses_and_keys, sequences

KEY = jax.random.key(0)
SGD = Sgd(layers=(-1,), projections=("up", "down"), learning_rate=0.05, epochs=2, batch=2)
RULES = {
    "sgd": SGD,
    "adam": replace(SGD, optimizer=adam, learning_rate=0.01),
    "graft": Graft(neurons=16, step=0.3),
    "ridge": Ridge(
        layers=(-1,), slots=48, strength=0.2, protection=10.0, step=0.1, steps=2, batch_tokens=128
    ),
}
ADAM, RIDGE = (pytest.param(name, marks=pytest.mark.slow) for name in ("adam", "ridge"))
ASKED = [("Who holds the key?", "Ada"), ("Who called?", "Bo")]


def prepared(rule, model, lesson):
    return rule.prepare(model, lesson(calibration_pairs()[:40]), KEY)


def query_loss(rule, taught, asked, unrolling=None):
    """Through writes of two rows each, as a function of (θ₀, the rule's parameters, weights)."""

    def loss(inputs):
        model, params, weights = inputs
        weighted = taught.weighted(weights)
        memory, _ = write_all(rule, model, params, weighted, 2, unrolling or Unrolling())
        return quiz(model, memory.fast_weights, asked).loss

    return loss


@pytest.mark.parametrize("name", ["sgd", ADAM, "graft", RIDGE])
def test_meta_gradients_match_float64_finite_differences_through_three_writes(name, model, lesson):
    rule, rng = RULES[name], np.random.default_rng(0)
    params, taught, asked = prepared(rule, model, lesson), lesson(FACTS), lesson(ASKED)
    if name == "ridge":  # at b = 0, the gradient of a is 0
        noise = jax.tree.map(lambda b: rng.normal(0, 0.05, b.shape), params.metric_b)
        params = params._replace(metric_b=noise)
    with jax.enable_x64():
        inputs = jax.tree.map(jnp.float64, (model, params, rng.uniform(0.5, 1.5, len(FACTS))))
        loss = jax.jit(jax.value_and_grad(query_loss(rule, taught, asked)))
        point, unravel = ravel_pytree(inputs)
        gradient = ravel_pytree(loss(inputs)[1])[0]
        parts = {"model": inputs[0], **inputs[1]._asdict(), "weights": inputs[2]}
        first = 0
        for part, value in parts.items():
            values = np.concatenate([np.ravel(x) for x in jax.tree.leaves(value)])
            direction = np.zeros(len(point))
            size = np.abs(values).mean() or 1e-2
            direction[first : first + len(values)] = rng.normal(0, size, len(values))
            first += len(values)
            above, below = (loss(unravel(point + h * direction))[0] for h in (1e-6, -1e-6))
            expected = float(above - below) / 2e-6
            assert (abs(expected) > 1e-6) == (part != "importance"), part  # it only sorts
            assert float(gradient @ direction) == pytest.approx(expected, rel=1e-4), part


@pytest.mark.parametrize("name", [ADAM, "graft", RIDGE])
def test_meta_gradients_are_finite_on_padded_and_known_rows(name, model, lesson):
    rule, rows = RULES[name], [*FACTS[:2], *FACTS[:2], FACTS[2]]
    if name == "ridge":
        rule = replace(rule, steps=30, step=0.15)  # enough for the first write to be known
    params = prepared(rule, model, lesson)
    taught = lesson(rows, 8)  # a write of known rows, one that is half padding, one that is all

    def loss(model, params, weights):
        memory, reports = write_all(rule, model, params, taught.weighted(weights), 2)
        return quiz(model, memory.fast_weights, lesson(ASKED, 3)).loss, reports

    weights = jnp.ones(8).at[4].set(0)  # a write whose every gradient is exactly zero
    gradients, reports = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(model, params, weights)
    assert reports.rows.tolist() == [2, 2, 1, 0] and not reports.rejected.any()
    assert name != "ridge" or reports.stats.slots[1] == 0
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    standing = slice(2, 4) if name == "graft" else slice(2)  # it replaces what is written again
    assert gradients[2][standing].all() and not gradients[2][5:].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sgd", "ridge"])
def test_the_modes_agree_forwards_and_differ_backwards(name, model, lesson):
    rule, taught, asked = RULES[name], lesson(FACTS), lesson(ASKED)
    params = prepared(rule, model, lesson)

    def run(**options):
        loss = query_loss(rule, taught, asked, Unrolling(**options))
        return jax.jit(jax.value_and_grad(lambda x: loss((model, *x))))((params, jnp.ones(6)))

    value, (exact, exact_weights) = run()
    first_value, (first, first_weights) = run(mode="first_order", remat=False)
    cut_value, (_, cut_weights) = run(mode="truncated", last_writes=2)
    assert_close((first_value, cut_value), (value, value))
    # A pair's weight acts only through inner gradients, and only in its own write.
    assert exact_weights.all() and not first_weights.any() and not cut_weights[:2].any()
    assert_close(cut_weights[2:], exact_weights[2:], 1e-3)
    step = "learning_rate" if name == "sgd" else "step_size"
    assert 0 != float(getattr(first, step)) != pytest.approx(float(getattr(exact, step)), rel=1e-3)
    if name == "sgd":  # to first order, B₀ has the gradient that the last B has
        delta = write_all(rule, model, params, taught, 2)[0].fast_weights
        last = jax.jit(jax.grad(lambda delta: quiz(model, delta, asked).loss))(delta)
        assert_close(first.initial_b, {site: change.b for site, change in last.items()}, 1e-3)


def test_a_chain_is_its_writes_in_turn_and_maps_over_weights(model, lesson):
    params = prepared(SGD, model, lesson)
    state = SGD.init(model, params)
    for first in (0, 2):
        state, _ = write(SGD, model, params, state, lesson(FACTS[first : first + 2]))
    weights = jnp.array([[1.0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0]])
    chains = jax.vmap(lambda w: write_all(SGD, model, params, lesson(FACTS).weighted(w), 2)[0])
    some, none = (jax.tree.map(lambda x, n=n: x[n], chains(weights)) for n in (0, 1))
    assert_close(dense(some.fast_weights), dense(state.fast_weights))
    assert not any(x.any() for x in dense(none.fast_weights).values())


def test_a_quiz_is_a_plain_forward_pass(model, lesson):
    rule, asked = replace(RULES["ridge"], steps=30, step=0.15), lesson(FACTS[:4], 5)
    delta = write_all(rule, model, prepared(rule, model, lesson), lesson(FACTS[:2]))[0].fast_weights
    for fast_weights, right in ((delta, [True, True]), ({}, [False, False])):
        result = quiz(model, fast_weights, asked)
        assert_close(result.loss, losses_and_keys(model, fast_weights, *sequences(asked))[0].mean())
        assert result.right.tolist() == [*right, False, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "ridge"])
def test_four_times_the_inner_steps_need_under_three_times_the_memory(name, model, lesson):
    setting = "steps" if name == "ridge" else "epochs"
    params, taught = prepared(RULES[name], model, lesson), lesson(FACTS[:2])

    def scratch_bytes(steps):
        loss = query_loss(replace(RULES[name], **{setting: steps}), taught, lesson(ASKED))
        compiled = jax.jit(jax.grad(loss)).lower((model, params, jnp.ones(2))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    short, long = scratch_bytes(16), scratch_bytes(64)
    print(f"{name}: {short} and {long} bytes, a ratio of {long / short:.2f}")
    assert long < 3 * short


@pytest.mark.parametrize("length", [1, 5, 16, 23])
def test_a_rematerialised_scan_is_a_scan(length):
    def total(scan, rate):
        xs = jnp.arange(float(length))
        last, each = scan(lambda c, x: (jnp.sin(rate * c + x), c * x), 1.0, xs)
        return last + each @ xs

    gradient = jax.value_and_grad(total, 1)
    assert_close(gradient(Unrolling().scan, 0.7), gradient(jax.lax.scan, 0.7))
