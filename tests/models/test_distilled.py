"""A Llama checkpoint with some attention distilled into Gated DeltaNet."""

import jax
import numpy as np

import jaxmem
from experiments import distil
from jaxmem.models.config_json import decoder_config
from tests.helpers import REFERENCES


def test_a_distilled_model_is_nearer_its_teacher_and_loads_again(tmp_path, monkeypatch):
    monkeypatch.setattr(distil, "LAYERS", (1,))
    teacher = jaxmem.load_model(base := REFERENCES / "llama")
    ids = np.random.default_rng(0).integers(teacher.config.vocab_size, size=(4, 16))
    twin = distil.untrained_twin(
        teacher, decoder_config(distil.hybrid_settings(base)), jax.random.key(0)
    )
    activations = np.array([distil.attention_activations(teacher, row) for row in ids])
    distil.save(student := distil.distilled(twin, activations, 200, 0), base, tmp_path)
    wanted, before, after, loaded = (
        np.array(jaxmem.logits(model, ids))[:, 1:]
        for model in (teacher, twin, student, jaxmem.load_model(tmp_path))
    )
    assert np.abs(after - wanted).mean() < 0.5 * np.abs(before - wanted).mean()
    np.testing.assert_allclose(loaded, after, atol=1e-5)
