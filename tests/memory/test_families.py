"""The write rules on models that scale or normalise their MLP's output."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.data.generic import generic_pairs
from jaxmem.memory.calibration import token_statistics
from jaxmem.memory.gated import Gated
from jaxmem.memory.graft import Graft
from jaxmem.memory.ridge import Ridge
from jaxmem.memory.sgd import Sgd, adam
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import random_model
from tests import tiny
from tests.helpers import assert_close
from tests.memory.oracles import FACTS

FAMILIES = {
    "granitemoehybrid": {
        "layer_types": ["attention"] * 3,
        "shared_intermediate_size": 96,
        "position_embedding_type": "rope",
        "embedding_multiplier": 3,
        "residual_multiplier": 0.2,
    },
    "olmo2": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 24, "sliding_window_pattern": 3},
}
RULES = [
    Gated(calibration_questions=120, slots=16),
    Graft(neurons=48, calibration_tokens=2000),
    Ridge(layers=(-2, -1), slots=48, steps=10, calibration_tokens=2000),
    Sgd(layers=(-2, -1), rank=48, optimizer=adam, learning_rate=0.01, epochs=60),
]


def model_of(family, **changes):
    """Wide, since a norm bounds the push of `graft`, which must outweigh the other layers."""
    settings = (
        tiny.CONFIG
        | {"hidden_size": 384, "vocab_size": 4000, "tie_word_embeddings": False}
        | changes
    )
    config = decoder_config(settings | {"model_type": family} | FAMILIES.get(family, {}))
    return random_model(config, jax.random.key(0))


@pytest.fixture(scope="module")
def generic(lesson):
    pairs = generic_pairs()[:120]
    generic, groups = lesson([pair[:2] for pair in pairs]), jnp.array([p.group for p in pairs])
    return generic.replace(rows=generic.rows._replace(sources=groups))


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_rule_stores_facts(family, rule, generic, lesson):
    model, facts = model_of(family), lesson(FACTS)
    params = rule.prepare(model, generic, jax.random.key(0))
    state, _ = jaxmem.write_all(rule, model, params, facts)
    assert not jaxmem.quiz(model, {}, facts).right.any()
    assert jaxmem.quiz(model, state.fast_weights, facts).right.tolist() == [True] * len(FACTS)


def test_the_heads_statistics_are_numpys_and_take_no_copy_of_it():
    model = model_of("llama", vocab_size=50_000, hidden_size=32)
    head = np.asarray(model.head[...], np.float64)
    covariance = np.cov(head.T, bias=True)
    inverse = np.linalg.inv(covariance + 0.1 * covariance.trace() / 32 * np.eye(32))
    assert_close(token_statistics(model), (head.mean(0), inverse), 1e-3)
    sizes = token_statistics.lower(model).compile().memory_analysis()
    assert sizes.temp_size_in_bytes < model.head[...].nbytes / 2


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_float32_products_ask_for_full_precision(rule, model, generic, lesson):
    """A CPU gives that anyway, so this reads what an accelerator would be told."""

    def loss(model, key):
        state, _ = jaxmem.write_all(rule, model, rule.prepare(model, generic, key), facts)
        return jaxmem.quiz(model, state.fast_weights, facts).loss, model.unembed_step(hidden)

    def precisions(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield equation.params["precision"]
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from precisions(inner)

    facts, hidden = lesson(FACTS), jnp.ones((1, 32))
    with jax.default_matmul_precision("default"):
        found = set(precisions(jax.make_jaxpr(loss)(model, jax.random.key(0)).jaxpr))
    assert found == {(jax.lax.Precision.HIGHEST,) * 2}
