from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.memory.learned import save_params
from jaxmem.memory.sgd import Sgd
from jaxmem.testing import check_rule
from tests.memory.oracles import FACTS
from tests.own_rule import Momentum, Twice, changed

KEY = jax.random.key(0)
RESULT = "return memory, jaxmem.WriteStats(loss=losses[0])"
FIRST_ORDER = jaxmem.Unrolling("first_order")


def trace(rule, model, rows, *unrolling):
    params = rule.prepare(model, rows, KEY)
    return jaxmem.write_all.eval_shape(rule, model, params, rows, 2, *unrolling)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (RESULT, "return memory", r"\(MemoryState, WriteStats\), not MemoryState"),
        (RESULT, "return memory, losses[0]", r"not \(MemoryState, an array\)"),
        ("loss=losses[0]", "loss=losses", "one number as its loss"),
        ("b)}, velocity)", "b)})", r"state.rule_state was \(8, \d+\) and is now absent"),
        ("return jaxmem.MemoryState(", "return dict(", "init must return MemoryState, not dict"),
        ("LowRank(params.a, b)", "LowRank(params.a.T, b)", r"factors of \(\d+, rank\)"),
        ("layers - 1", "layers", "not in a model with layers"),
    ],
)
def test_a_wrong_result_is_told_what_was_expected(model, lesson, old, new, cause):
    with pytest.raises(jaxmem.InputError, match=cause):
        trace(changed(old, new), model, lesson(FACTS[:2]))


def test_first_order_refuses_any_gradient_that_avoids_inner(model, lesson):
    rows = lesson(FACTS[:2])
    assert trace(Momentum(), model, rows, FIRST_ORDER)[1].rows.shape == (1,)
    for rule in (changed("unrolling.inner(gradient)", "gradient"), Twice()):
        with pytest.raises(jaxmem.InputError, match="first_order would be exact"):
            trace(rule, model, rows, FIRST_ORDER)


@pytest.mark.parametrize("name", ["gated", "graft", "ridge", "sgd"])
def test_our_rules_pass_their_gradients_through_inner(model, lesson, settings, name):
    rule, rows = getattr(settings, name), lesson(FACTS)
    params = jax.eval_shape(lambda: rule.prepare(model, rows, KEY))
    _, reports = jaxmem.write_all.eval_shape(rule, model, params, rows, 3, FIRST_ORDER)
    assert reports.rows.shape == (2,)


def test_a_setting_that_a_learned_file_supersedes_is_not_ignored(model, lesson, tmp_path, caplog):
    rule, rows = Sgd(subspace="random", learning_rate=0.25), lesson(FACTS[:2])
    params = rule.prepare(model, rows, KEY)._replace(learning_rate=np.float32(2))
    save_params(path := tmp_path / "rule.safetensors", params, rule, model, rows.prefix)
    for same in (replace(rule, learned=str(path)), Sgd(learned=str(path))):
        assert same.prepare(model, rows, KEY).learning_rate == 2
    other = Sgd(learning_rate=0.5, learned=str(path))
    with pytest.raises(jaxmem.InputError, match=r"learning_rate = 0\.5 has no effect"):
        other.prepare(model, rows, KEY)

    tensors, about = load_arrays(path)  # as version 0.1 wrote it, with no record of the start
    save_arrays(path, tensors, {"jaxmem": about["jaxmem"].replace("superseded", "other")})
    assert other.prepare(model, rows, KEY).learning_rate == 2 and "no effect" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("inner(gradient)", "inner(jax.lax.stop_gradient(gradient))", "finite differences"),
        ("inner(gradient)", "inner(gradient / lesson.rows.real.sum())", "no rows"),
        ("rate * velocity", "rate * velocity * lesson.rows.tokens.ids.std()", "padding"),
    ],
)
def test_check_rule_names_the_fault(old, new, cause):
    with pytest.raises(AssertionError, match=cause):
        check_rule(changed(old, new), layers=1)
