from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmem
from jaxmem.batching import take
from jaxmem.data.generic import generic_pairs
from jaxmem.memory.bank import remove
from jaxmem.memory.gate import NEAREST, gates, overlaps, question_keys
from jaxmem.memory.gated import Gated
from jaxmem.memory.rows import CONTEXT
from jaxmem.memory.rule import write
from jaxmem.models.forward import forward
from jaxmem.tokens import Tokens
from tests.helpers import assert_close, stack
from tests.memory.oracles import FACTS, sequences

RULE = Gated(slots=8, threshold=0.6, calibration_questions=200)
logits = jax.jit(jaxmem.logits)


@pytest.fixture(scope="module")
def params(model, lesson):
    pairs = generic_pairs()[:200]
    generic, groups = lesson([pair[:2] for pair in pairs]), jnp.array([p.group for p in pairs])
    generic = generic.replace(rows=generic.rows._replace(sources=groups))
    return RULE.prepare(model, generic, jax.random.key(0))


@pytest.fixture(scope="module")
def teach(model, params, lesson):
    def teach(pairs, state=None):
        return write(RULE, model, params, state or RULE.init(model, params), lesson(pairs, 8))

    return teach


@pytest.fixture(scope="module")
def knows(model, lesson):
    def knows(state, pairs):
        return jaxmem.quiz(model, state.fast_weights, lesson(pairs, 8)).right[: len(pairs)].tolist()

    return knows


@pytest.fixture(scope="module")
def questions(tokenizer):
    return lambda *texts: Tokens.batch([tokenizer.encode(text) for text in texts], 32)


def slot(bank, number):
    mine = np.asarray(bank.entries.owners) == number + 1
    return bank.slots.keys[number], bank.entries.keys[mine], bank.entries.values[mine]


def test_an_untaught_model_learns_every_pair(model, params, teach, knows):
    assert not any(knows(RULE.init(model, params), FACTS))
    state, report = teach(FACTS)
    assert all(knows(state, FACTS))
    assert (report.stats.slots, report.stats.evicted, report.rejected) == (len(FACTS), 0, False)


def test_values_are_the_formulas_steps_from_each_row_run_alone(model, params, teach, lesson):
    tokens, row, position = sequences(lesson(FACTS))
    hidden = jax.jit(forward)(model, tokens, {}).hidden[row, position]

    def negative_log_odds(h, target):
        p = jax.nn.softmax(model.unembed(h))
        return jnp.log(jnp.where(jnp.arange(len(p)) == target, 0, p).sum() / p[target])

    gradient, values = jax.jit(jax.vmap(jax.grad(negative_log_odds))), 0 * hidden
    for _ in range(RULE.steps):
        step = gradient(hidden + values, tokens.ids[row, position + 1]) @ params.token_metric
        scale = np.linalg.norm(hidden, axis=1) / np.linalg.norm(step, axis=1)
        values -= RULE.step / RULE.steps * scale[:, None] * step
    entries = teach(FACTS)[0].fast_weights.entries
    assert_close(entries.values[entries.used], values, 1e-3)
    assert entries.owners[entries.used].tolist() == (row + 1).tolist()


@given(st.integers(0, 2**16), st.floats(0.05, 0.95), st.floats(1, 300))
def test_the_gates_follow_their_formula(seed, threshold, sharpness):
    cosines = np.random.default_rng(seed).uniform(-1, 1, (3, 9)).astype(np.float32)
    cosines = -np.sort(-cosines)[:, :NEAREST]
    weights = np.expm1(sharpness * np.maximum(cosines.astype(np.float64) - threshold, 0))
    found = jax.jit(gates)(cosines, threshold, sharpness)
    np.testing.assert_allclose(found, weights / (1 + weights.sum(1, keepdims=True)), atol=1e-4)
    assert not found[cosines < threshold - 1e-6].any()


@given(st.integers(0, 2**16))
def test_overlaps_are_shares_of_inverse_frequency(params, seed):
    rng, encoder = np.random.default_rng(seed), params.encoder
    held = [set(rng.integers(0, 12, size).tolist()) for size in (5, 0, 8, 1, 6)]
    asked = [rng.integers(0, 14, size).tolist() for size in (4, 0, 6)]
    bags = np.array([[0] * (8 - len(bag)) + [token + 1 for token in bag] for bag in held])

    def weight(token):
        in_calibration = 0.003 * (1 / float(encoder.token_weights[token]) - 1)
        return np.log((4 + 33) / (sum(token in bag for bag in held) + 32 * in_calibration + 0.5))

    expected = [
        [sum(weight(t) for t in row if t in bag) / (sum(map(weight, row)) or 1) for bag in held]
        for row in asked
    ]
    found = jax.jit(overlaps)(encoder, Tokens.batch(asked, 7), bags)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_words_of_its_source_find_a_pair_whose_question_is_vague(
    model, params, tokenizer, lesson, questions
):
    vague = lesson([("What did she buy?", "a kite"), ("What did she get?", "a lamp")], 8)
    texts = ["At the zoo I bought a kite.", "At the quay I got a lamp."]

    def answer_opened(texts):
        contexts = Tokens.batch([*map(tokenizer.encode, texts), *[[]] * 6], CONTEXT)
        rows = vague.replace(rows=vague.rows._replace(contexts=contexts))
        bank = write(RULE, model, params, RULE.init(model, params), rows)[0].fast_weights
        bank = bank._replace(threshold=jnp.float32(0.1))
        opened = jaxmem.open_gate(model, bank, questions("What of the zoo?", "What of the quay?"))
        same = (opened.values[:, :1] == bank.entries.values).all(-1)
        return bank.entries.owners[same.argmax(1)].tolist()

    assert answer_opened(texts) == [1, 2] and answer_opened(texts[::-1]) == [2, 1]


def test_a_shut_gate_leaves_the_logits_and_an_open_one_works_after_any_text(
    model, tokenizer, teach, questions
):
    bank = teach(FACTS)[0].fast_weights
    opened = jaxmem.open_gate(model, bank, questions(FACTS[0][0], "42 + 17 = 59 !!", ""))
    assert opened.openness[0] > 0.999 and opened.openness[1:].tolist() == [0, 0]
    ids = np.tile(np.arange(3, 30), (3, 1))
    changed, own = logits(model, ids, opened), logits(model, ids)
    np.testing.assert_array_equal(changed[1:], own[1:])
    assert np.abs(changed[0] - own[0]).max() > 1
    with pytest.raises(jaxmem.InputError, match="open_gate"):
        jaxmem.logits(model, ids, bank)


def test_a_key_depends_on_neither_its_neighbours_nor_its_question_mark(model, params, questions):
    asked = [question for question, _ in FACTS[:3]]
    keys = question_keys(model, params.encoder, questions(*asked))
    others = question_keys(model, params.encoder, questions(asked[2], "", asked[0].rstrip("?")))
    assert_close(others, jnp.stack([keys[2], 0 * keys[0], keys[0]]))
    assert_close((keys**2).sum(1), jnp.ones(3))


def test_a_slot_depends_on_no_other_and_on_no_order(teach):
    together = teach(FACTS)[0].fast_weights
    apart = teach(FACTS[:2], teach(FACTS[:1:-1])[0])[0].fast_weights
    for place, number in enumerate([5, 4, 3, 2, 0, 1]):
        assert_close(slot(apart, place), slot(together, number), 1e-3)


def test_removing_and_correcting_touch_one_slot(teach, knows):
    state, _ = teach(FACTS)
    removed = remove(state.fast_weights, jnp.arange(RULE.slots) == 1)
    assert not any(part.any() for part in slot(removed, 1))
    assert knows(state._replace(fast_weights=removed), FACTS) == [True, False, *[True] * 4]

    corrections = [(FACTS[1][0], "at sea"), (FACTS[1][0], "in Oslo")]
    corrected, _ = teach(corrections, state)
    assert knows(corrected, [FACTS[1], *corrections]) == [False, False, True]
    assert corrected.fast_weights.slots.used.sum() == len(FACTS)
    for bank in (removed, corrected.fast_weights):
        for number in (0, 2, 3, 4, 5):
            assert_close(slot(bank, number), slot(state.fast_weights, number), 0)


def test_a_full_bank_rejects_a_write_and_a_grown_one_keeps_everything(teach, knows):
    more = [("Why is it cold?", "snow"), ("How far is Rome?", "a mile"), ("Which pen?", "mine")]
    state, _ = teach(FACTS)
    same, report = teach(more, state)
    assert report.rejected
    assert_close(same, state, 0)
    assert state.with_room(2, 8).fast_weights.slots is state.fast_weights.slots
    grown, report = teach(more, state.with_room(3, 64))
    assert not report.rejected and len(grown.fast_weights.slots.keys) == 4 * RULE.slots
    assert all(knows(grown, FACTS) + knows(grown, more))


def test_a_group_is_its_members(model, params, teach, lesson):
    groups, empty = [FACTS[:4], FACTS[3:]], RULE.init(model, params)
    lessons = stack([lesson(pairs, 8) for pairs in groups])
    states, _ = jax.vmap(lambda x: write(RULE, model, params, empty, x))(lessons)
    for number, pairs in enumerate(groups):
        assert_close(take(states, number), teach(pairs)[0], 1e-3)


def test_gradients_reach_the_gate_and_the_inner_steps_and_match_differences(model, params, lesson):
    reworded = lesson([("Who has a key?", "Ada"), ("Where is my boat?", "in Lima")])
    names, rule = Gated.learnable, replace(RULE, steps=2)

    @jax.jit
    def loss(x):
        changed = params._replace(**dict(zip(names, x, strict=True)))
        state, _ = jaxmem.write_all(rule, model, changed, lesson(FACTS[:2]))
        return jaxmem.quiz(model, state.fast_weights, reworded).loss

    value_and_grad, at = jax.jit(jax.value_and_grad(loss)), jnp.array([0.2, 2.0, 0.5])
    differences = [
        (value_and_grad(at + h)[0] - value_and_grad(at - h)[0]) / 0.01 for h in 0.005 * np.eye(3)
    ]
    assert np.abs(differences).min() > 0.05
    np.testing.assert_allclose(value_and_grad(at)[1], differences, rtol=0.02)
