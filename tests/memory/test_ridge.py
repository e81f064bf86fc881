import logging
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.data.bundled import calibration_pairs
from jaxmem.data.generic import generic_pairs
from jaxmem.data.recall import Recall, recall_episode
from jaxmem.memory.calibration import calibrate, scatter, whitening
from jaxmem.memory.ridge import Ridge, RidgeParams
from jaxmem.memory.rule import write
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import random_model
from jaxmem.models.fast_weights import Site
from jaxmem.models.forward import forward
from jaxmem.sampling.constraints import StopAt, token_set
from jaxmem.sampling.decode import generate, prefill
from jaxmem.tokens import Tokens
from tests import tiny
from tests.helpers import assert_close, dense
from tests.memory.oracles import FACTS, as_factors, dense_ridge, losses_and_keys, sequences

RULE = Ridge(layers=(-2, -1), slots=96, strength=0.2, protection=10.0, step=0.3, steps=30)


@pytest.fixture(scope="module")
def params(model, lesson):
    return RULE.prepare(model, lesson(calibration_pairs()[:40]), jax.random.key(0))


@pytest.fixture(scope="module")
def teach(model, params, lesson):
    def teach(pairs, state=None, rule=RULE, params=params, rows=8):
        return write(rule, model, params, state or rule.init(model, params), lesson(pairs, rows))

    return teach


def losses(model, state, lesson):
    return losses_and_keys(model, state.fast_weights, *sequences(lesson))[0]


@pytest.mark.parametrize("prompt_weight", [0, 0.25])
def test_calibration_is_the_mean_over_each_row_run_alone(model, lesson, caplog, prompt_weight):
    site, generic = Site(1, "down"), lesson(calibration_pairs()[:20])
    tokens, row, position = sequences(generic)
    keys = jax.jit(forward)(model, tokens, as_factors({site: np.zeros((96, 32))})).keys[site]
    keys, weights = np.asarray(keys, np.float64), prompt_weight * np.asarray(tokens.mask, float)
    weights[1:, : generic.prefix.width] = 0  # the prefix counts once
    weights[row, position] = 1
    moment = np.einsum("rt,rtf,rtg->fg", weights, keys, keys) / weights.sum()
    with caplog.at_level(logging.WARNING):
        measured = calibrate(model, [site], generic, 10_000, prompt_weight)
    assert "fewer than the 10000" in caplog.text
    assert_close(measured.moments[site], moment)
    first = np.unique(row, return_index=True)[1]
    assert_close(measured.first_keys[site], keys[row[first], position[first]])
    w = whitening(measured.moments[site], 0.02)
    assert_close(w @ w.T, np.linalg.inv(moment + 0.02 * np.trace(moment) / 96 * np.eye(96)), 1e-3)


def test_scatter_is_the_pooled_covariance():
    keys, groups = np.random.default_rng(0).normal(size=(6, 4)), jnp.array([7, 2, 7, 5, 2, 7])
    pooled = (2 * np.cov(keys[[0, 2, 5]].T) + np.cov(keys[[1, 4]].T)) / 3
    assert_close(scatter(jnp.asarray(keys), groups), pooled)
    assert not scatter(jnp.asarray(keys), jnp.arange(6)).any()


def test_the_metric_draws_the_wordings_of_a_question_together(model, lesson):
    pairs = generic_pairs()[:40]
    generic, groups = lesson([pair[:2] for pair in pairs]), np.array([p.group for p in pairs])
    generic = generic.replace(rows=generic.rows._replace(sources=jnp.asarray(groups)))
    site = Site(2, "down")  # the top quarter of three layers
    keys = calibrate(model, [site], generic, 10_000, 0).first_keys[site]

    def moments(rewording):
        prepared = Ridge(rewording=rewording).prepare(model, generic, jax.random.key(0))
        assert list(prepared.whitening) == [site]
        features = np.asarray(keys @ prepared.whitening[site])
        assert (features**2).sum(1).mean() == pytest.approx(1, 1e-3)
        return sum(features[groups == group].var(0).sum() for group in set(groups))

    assert moments(5.0) < moments(0.0) / 2


def test_no_question_of_an_evaluation_is_in_the_calibration():
    seen = {pair.question for pair in generic_pairs()}
    for split in ("tune", "report"):
        questions = recall_episode(Recall(256, split), 0, 0).questions
        assert not seen & {question.text for question in questions}


def test_the_default_state_is_under_a_gigabyte_at_qwen3_4b_shapes():
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    config = decoder_config(tiny.CONFIG | sizes)
    model = jax.eval_shape(lambda: random_model(config, jax.random.key(0), jnp.bfloat16))
    params = RidgeParams(dict.fromkeys(Ridge().sites(model.config)), *[None] * 6)
    state = jax.eval_shape(lambda model: Ridge().init(model, params), model)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 0.7e9


@pytest.mark.parametrize("protection", [0.2, 10.0])
def test_the_slots_equal_the_dense_rule_over_three_writes(model, params, lesson, teach, protection):
    rule = replace(RULE, steps=3, protection=protection, floor=6.0)  # so that some tokens are known
    params, state = params._replace(protection=jnp.float32(protection)), None
    if protection > 1:  # and a key metric that has been trained
        rng = np.random.default_rng(0)
        params = params._replace(
            metric_scale=jax.tree.map(
                lambda s: s + rng.uniform(0, 1, s.shape), params.metric_scale
            ),
            metric_b=jax.tree.map(lambda b: b + rng.normal(0, 0.1, b.shape), params.metric_b),
        )
    groups = [FACTS[:2], FACTS[2:4], FACTS[4:]]
    for group in groups:
        state, _ = teach(group, state, rule, params)
    assert 0 < state.rule_state < lesson(FACTS).rows.targets.sum()
    expected = dense_ridge(model, rule, params, [lesson(group) for group in groups])
    assert_close(dense(state.fast_weights), expected, 1e-3)


def test_a_long_write_is_its_batches_in_turn(teach):
    rule = replace(RULE, steps=3, batch_tokens=1)  # as few rows to a batch as fit the widest row
    pairs = [
        ("Who has the key to the red door?", "Ada has it"),
        ("What is in the old boat?", "a hat and a coat"),
    ]
    whole, _ = teach(pairs, rule=rule)
    first, _ = teach(pairs[:1], rule=rule)
    assert_close(whole, teach(pairs[1:], first, rule)[0])


def test_written_facts_are_decoded_as_a_full_pass_predicts(
    model, tokenizer, template, lesson, teach
):
    state, _ = teach(FACTS[3:], teach(FACTS[:3])[0])
    delta = state.fast_weights
    out = generate(
        model,
        template.fill(question=Tokens.batch([tokenizer.encode(q) for q, _ in FACTS])),
        jax.random.key(0),
        max_tokens=8,
        constraint=StopAt(token_set(tokenizer.stop_tokens, model.config.vocab_size)),
        fast_weights=delta,
        prefix=prefill(model, template.head, delta),
    )
    assert [tokenizer.decode(ids).strip() for ids in out.tokens.to_lists()] == [a for _, a in FACTS]
    assert_close(-out.log_probs[out.tokens.mask], losses(model, state, lesson(FACTS)), 1e-3)


def test_padded_rows_change_nothing(teach):
    rule = replace(RULE, steps=3)
    assert_close(teach(FACTS[:3], rule=rule), teach(FACTS[:3], rule=rule, rows=3), 1e-3)


def test_duplicate_rows_change_nothing_and_the_newest_answer_wins(teach):
    stale = (FACTS[0][0], "Cy")
    assert_close(teach([stale, *FACTS[:3], *FACTS[:3]])[0], teach(FACTS[:3])[0], 1e-6)


def test_known_rows_take_no_slot_and_change_nothing(model, lesson, teach):
    state, _ = teach(FACTS[:2])
    assert losses(model, state, lesson(FACTS[:2])).max() < RULE.floor
    again, report = teach(FACTS[:2], state)
    assert (report.stats.slots, report.rejected) == (0, False)
    assert_close(again, state, 0)


def test_no_rows_leave_the_memory_as_it_was(teach):
    state, _ = teach(FACTS[:2])
    again, report = teach([], state)
    assert (report.rows, report.rejected) == (0, False)
    assert_close(again, state, 0)


@pytest.mark.parametrize("broken", [{"step_size": np.inf}, {"strength": np.nan}])
def test_a_write_that_is_not_finite_is_rejected(params, teach, broken):
    state, _ = teach(FACTS[:2])
    params = params._replace(**jax.tree.map(jnp.float32, broken))
    after, report = teach(FACTS[2:], state, params=params)
    assert report.rejected
    assert_close(after, state, 0)


def test_a_full_memory_says_so_and_stores_the_newest_rows(model, lesson, teach):
    rule, state, evicted = replace(RULE, slots=18), None, []
    for group in (FACTS[:2], FACTS[2:4], FACTS[4:]):
        state, report = teach(group, state, rule)
        evicted.append(int(report.stats.evicted))
        assert losses(model, state, lesson(group)).max() < 0.5
    assert evicted[0] == 0 < evicted[-1]
    assert 13 < state.rule_state <= 18


def test_too_few_slots_for_one_answer_are_refused(teach):
    with pytest.raises(jaxmem.InputError, match=r"ridge\.slots"):
        teach(FACTS, rule=replace(RULE, slots=4))
