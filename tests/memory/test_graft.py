from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmem
from jaxmem.data.generic import generic_pairs
from jaxmem.memory import graft
from jaxmem.memory.calibration import first_lines
from jaxmem.memory.graft import Graft, GraftState, admit, last_mlp, mlp_stats
from jaxmem.memory.rule import write
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import random_model
from jaxmem.models.forward import forward
from tests import tiny
from tests.helpers import assert_close, dense
from tests.memory.oracles import FACTS, as_factors, losses_and_keys, sequences

RULE = Graft(neurons=48, calibration_tokens=2000)


@pytest.fixture(scope="module")
def model():
    """Wider than the usual one, in which a push towards one token raises many others."""
    return random_model(decoder_config(tiny.CONFIG | {"hidden_size": 128}), jax.random.key(0))


@pytest.fixture(scope="module")
def generic(lesson):
    pairs = generic_pairs()[:120]
    generic, groups = lesson([pair[:2] for pair in pairs]), jnp.array([p.group for p in pairs])
    return generic.replace(rows=generic.rows._replace(sources=groups))


@pytest.fixture(scope="module")
def params(model, generic):
    return RULE.prepare(model, generic, jax.random.key(0))


@pytest.fixture(scope="module")
def teach(model, params, lesson):
    def teach(pairs, state=None, rule=RULE, rows=8, model=model):
        return write(rule, model, params, state or rule.init(model, params), lesson(pairs, rows))

    return teach


@pytest.fixture(scope="module")
def knows(model, lesson):
    def knows(state, pairs, model=model):
        return jaxmem.quiz(model, state.fast_weights, lesson(pairs, 8)).right[: len(pairs)].tolist()

    return knows


def test_the_survey_is_each_row_run_alone(model, generic):
    mlp, (lines, rows) = last_mlp(model), first_lines(generic, 500, count_prompts=True)
    seen = mlp_stats(model, generic.prefix, lines)
    tokens, row, position = sequences(
        generic.replace(rows=jax.tree.map(lambda x: x[:rows], generic.rows))
    )
    zero = as_factors({mlp.gate: np.zeros((128, 96)), mlp.down: np.zeros((96, 128))})
    alone, own = jax.jit(forward)(model, tokens, zero), np.array(tokens.mask)
    own[:, : generic.prefix.width] = False
    assert_close(seen.inputs[seen.real], alone.keys[mlp.gate][own])
    assert_close(seen.inputs[seen.answering], alone.keys[mlp.gate][row, position])
    assert_close(seen.output_norms[seen.real], np.linalg.norm(alone.hidden[own], axis=1))
    assert (
        seen.opens[seen.answering].tolist() == np.where(np.diff(row, prepend=-1), row, -1).tolist()
    )
    added = alone.keys[mlp.down][own][:, :, None] * model.weight(mlp.down)
    assert_close(seen.importance, (added**2).sum((0, 2)))


def test_a_detector_is_a_cosine_less_the_threshold_where_lengths_are_linear():
    # Points on a cone, with its axis as the last coordinate: that is their length.
    points = np.random.default_rng(0).normal(size=(7, 5))
    inputs = np.c_[points, np.linalg.norm(points, axis=1)].astype(np.float32)
    features, length = np.diag([1.0, 1, 1, 1, 1, 0]), np.eye(6)[5]
    keys = jnp.asarray(inputs[:3]).at[2].set(0)

    def excess(length):
        matches, bars = graft.detectors(features, length, 0.4, keys)
        return inputs @ (matches - np.outer(bars, length)).T

    units = points / inputs[:, 5:]
    expected = (units @ units[:2].T - 0.4) * inputs[:, 5:] / inputs[:2, 5]
    assert_close(excess(length), np.c_[expected, np.zeros(7)])
    # However far its length is overestimated, a key passes its own bar.
    assert_close(np.diag(excess(10 * length)), np.array([0.6, 0.6, 0]))


def test_the_features_are_centred_and_white_and_their_length_is_predicted():
    rng = np.random.default_rng(0)
    size = rng.uniform(1, 4, (4000, 1))
    inputs = jnp.asarray(
        np.c_[size * rng.normal(size=(4000, 30)), 4 * size, np.full(4000, 50)], jnp.float32
    )
    weights = jnp.ones(4000)
    spread = graft.moments(inputs, weights)
    features = graft.fit_features(spread, jnp.zeros((32, 32)), 1e-6)
    mapped = np.asarray(inputs @ features)
    assert np.abs(mapped.mean(0)).max() < 0.01
    assert_close(np.cov(mapped.T)[:31, :31], np.eye(31), 0.01)
    estimates = inputs @ graft.fit_length(features, graft.constant(spread), inputs, weights)
    lengths = np.linalg.norm(mapped, axis=1)
    assert (estimates - lengths).std() < 0.5 * lengths.std()


def test_the_cosine_draws_the_wordings_of_a_question_together(model, generic, params):
    seen = mlp_stats(model, generic.prefix, first_lines(generic, 2000, count_prompts=True)[0])
    keys, groups = seen.inputs[seen.opens >= 0], generic.rows.sources[seen.opens[seen.opens >= 0]]

    def share_within(params):
        mapped = np.asarray(keys @ params.features)
        offsets = [mapped[groups == g] - mapped[groups == g].mean(0) for g in set(groups.tolist())]
        return (np.concatenate(offsets) ** 2).sum() / (mapped**2).sum()

    plain = replace(RULE, rewording=0).prepare(model, generic, jax.random.key(0))
    assert share_within(params) < 0.8 * share_within(plain)


@pytest.mark.parametrize("rank", [48, 20])
def test_delta_swaps_the_least_important_neurons_for_a_regression(
    model, params, lesson, teach, rank
):
    rule = replace(RULE, neurons=rank)
    state, _ = teach(FACTS[3:], teach(FACTS[:3], rule=rule)[0], rule)
    mlp, count = last_mlp(model), int(lesson(FACTS).rows.targets.sum())
    assert 20 < count < 40 and (state.rule_state.order > 0).sum() == count
    gate, up, down = (np.asarray(model.weight(site), np.float64) for site in mlp)
    p, used = jax.tree.map(lambda x: np.asarray(x, np.float64), params), min(count, rank)
    keys, values = (np.asarray(x[:count], np.float64) for x in state.rule_state[:2])

    def neurons(x):
        own = np.linalg.norm(keys @ p.features, axis=1)
        matches = x @ p.features @ (keys @ p.features).T / own**2
        bars = np.outer(x @ p.length, p.threshold / np.maximum(own, keys @ p.length))
        columns = []
        for j in range(used):
            opened = (
                matches[:, j::rank].sum(1) - bars[:, j + rank * np.abs(bars[0, j::rank]).argmin()]
            )
            first, *second = (matches - bars)[:, j::rank].T
            sign = opened if np.allclose(values[j], values[j::rank]) else first - sum(second)
            columns.append(np.asarray(jax.nn.silu(32 * opened)) / 32 * sign)
        return np.stack(columns, 1)

    def hidden(x, gate, up):
        return np.asarray(jax.nn.silu(x @ gate)) * (x @ up)

    stacked = np.vstack(
        [neurons(keys), np.sqrt(p.strength) * (1 - p.threshold) ** 2 * np.eye(used)]
    )
    outputs = np.linalg.lstsq(stacked, np.vstack([p.step_size * values, 0 * values[:used]]))[0]
    asked = sequences(lesson([*FACTS, ("Who holds the key?", "Ada"), ("Why?", "no reason")]))
    x = np.asarray(losses_and_keys(model, state.fast_weights, *asked)[1][mlp.gate], np.float64)
    kept = np.argsort(p.importance)[used:]
    expected = hidden(x, gate, up)[:, kept] @ down[kept] + neurons(x) @ outputs
    delta = dense(state.fast_weights)
    actual = hidden(x, gate + delta[mlp.gate], up + delta[mlp.up]) @ (down + delta[mlp.down])
    assert_close(actual, expected, 1e-3)


@given(st.lists(st.lists(st.integers(0, 7), unique=True, max_size=6), max_size=5))
def test_the_store_is_a_queue_of_the_newest_value_of_each_context(writes):
    store, queue = GraftState(jnp.zeros((4, 8)), jnp.zeros((4, 8)), jnp.zeros(4, jnp.int32)), {}
    for number, contexts in enumerate(writes, 1):
        real = np.arange(6) < len(contexts)
        keys = np.eye(8)[contexts + [0] * (6 - len(contexts))] * real[:, None]
        new = GraftState(keys, number * keys, real.cumsum() * real)
        store, evicted = jax.jit(admit)(store, new, jnp.eye(8))
        queue = {k: v for k, v in queue.items() if k not in contexts} | dict.fromkeys(
            contexts, number
        )
        assert evicted == max(len(queue) - 4, 0)
        queue = dict(list(queue.items())[-4:])
        rows = np.argsort(store.order)[4 - len(queue) :]
        assert [(int(store.keys[r].argmax()), int(store.values[r].max())) for r in rows] == [
            *queue.items()
        ]
        assert (store.keys.any(1) == (store.order > 0)).all() and store.keys.sum() == len(queue)


def test_written_facts_are_recalled_and_a_correction_replaces_one(teach, knows):
    state, _ = teach(FACTS[3:], teach(FACTS[:3])[0])
    assert knows(state, FACTS) == [True] * 6
    corrected = [(FACTS[0][0], "Cy"), *FACTS[1:]]
    assert knows(teach(corrected[:1], state)[0], corrected) == [True] * 6


def test_a_high_threshold_keeps_the_push_at_a_key(model, params, lesson, knows):
    strict = params._replace(threshold=jnp.float32(0.9))
    state, _ = write(RULE, model, strict, RULE.init(model, strict), lesson(FACTS, 8))
    assert knows(state, FACTS) == [True] * 6


def test_neurons_that_hold_two_tokens_recall_both(teach, knows):
    state, _ = teach(FACTS, rule=replace(RULE, neurons=20))
    assert (state.rule_state.order > 0).sum() > 20 and knows(state, FACTS) == [True] * 6


def test_a_bfloat16_model_recalls_too(model, teach, knows):
    model = jax.tree.map(jnp.bfloat16, model)
    assert knows(teach(FACTS, model=model)[0], FACTS, model) == [True] * 6


def test_padding_duplicates_and_stale_rows_change_nothing(teach):
    noisy = [(FACTS[0][0], "Cy"), *FACTS[:3], *FACTS[:3]]
    assert_close(teach(noisy)[0], teach(FACTS[:3], rows=3)[0], 1e-3)


def test_writing_known_facts_again_takes_no_more_slots(teach):
    state, _ = teach(FACTS)
    again, report = teach(FACTS, state)
    assert report.stats.evicted == 0
    assert (again.rule_state.order > 0).sum() == (state.rule_state.order > 0).sum()


def test_a_full_memory_says_so_and_forgets_the_oldest(teach, knows):
    rule, state, evicted = replace(RULE, neurons=9), None, []
    for group in (FACTS[:2], FACTS[2:4], FACTS[4:]):
        state, report = teach(group, state, rule)
        evicted.append(int(report.stats.evicted))
    assert evicted[0] == 0 < evicted[-1] and state.rule_state.order.all()
    assert sum(evicted) == state.rule_state.order.min() - 1
    assert knows(state, [FACTS[0], FACTS[5]]) == [False, True]


def test_a_fifth_of_the_neurons_are_always_left(model, params):
    assert Graft().init(model, params).rule_state.order.shape == (2 * 76,)


def test_the_default_state_is_under_a_gigabyte_at_qwen3_4b_shapes():
    config = decoder_config(tiny.QWEN3_4B)
    model = jax.eval_shape(lambda: random_model(config, jax.random.key(0), jnp.bfloat16))
    state = jax.eval_shape(lambda model: Graft().init(model, None), model)
    assert round(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / 1e6) == 386


@pytest.mark.real_model
def test_a_real_model_recalls_64_facts_from_its_weights(real_model, tmp_path):
    settings = jaxmem.override(jaxmem.Settings(), ["recall.facts=64", "answering.max_tokens=6"])
    results = jaxmem.evaluate(
        "recall", tmp_path, model=real_model, agents=["weights"], settings=settings
    )["agents"]["weights"]
    recalled = {c["name"]: c["contains"] for c in results["categories"].values()}
    assert recalled["as written"] >= 90 and recalled["reworded"] >= 60, recalled
    assert results["groups"]["as written, write 1"]["contains"] >= 80
