import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import jaxmem
from jaxmem.models.fast_weights import Site
from jaxmem.models.forward import forward, run_layers
from jaxmem.models.parts import PROJECTIONS
from jaxmem.sampling.decode import prefill
from jaxmem.tokens import Tokens
from tests.helpers import assert_close, dense, random_delta

IDS = np.random.default_rng(0).integers(500, size=(1, 12))


@pytest.mark.parametrize("scan_layers", [True, False])
def test_fast_weights_equal_a_checkpoint_with_them_merged(checkpoint, tmp_path, scan_layers):
    model = jaxmem.load_model(checkpoint, "float32", scan_layers=scan_layers)
    delta = random_delta(model, 0, [Site(0, "up"), *(Site(2, name) for name in PROJECTIONS)])
    path = shutil.copytree(checkpoint, tmp_path / "merged") / "model.safetensors"
    tensors = load_file(path)
    for (layer, name), change in dense(delta).items():
        tensors[f"model.layers.{layer}.{PROJECTIONS[name].checkpoint_name}.weight"] += change.T
    save_file(tensors, path)
    merged = jaxmem.load_model(path.parent, "float32")
    assert_close(jaxmem.logits(model, IDS, delta), jaxmem.logits(merged, IDS))


def test_rematerialising_alike_changed_layers_changes_no_output_or_gradient(model):
    delta = random_delta(model, 0, [Site(layer, "up") for layer in range(model.config.layers)])

    def outputs(remat, model, delta):
        prefix = forward(model, Tokens.batch([[7, 8]]), delta, remat=remat).cache
        after = forward(model, Tokens.batch(IDS), delta, prefix=prefix, remat=remat)
        return (after.hidden**2).sum(), (after.middle, after.keys, after.cache.runs)

    each = jax.jit(jax.grad(outputs, (1, 2), has_aux=True), static_argnums=0)
    assert_close(each(True, model, delta), each(False, model, delta))


def test_fast_weights_outside_the_model_are_refused(model):
    with pytest.raises(jaxmem.InputError, match="layer=7"):
        jaxmem.logits(model, IDS, random_delta(model, 0, [Site(7, "down")]))


@given(st.permutations(range(20)))
def test_padding_anywhere_changes_nothing(model, order):
    mask = np.isin(np.arange(20), order[:12])[None]
    ids = np.full((1, 20), 2)
    ids[mask] = IDS[0]
    padded = jaxmem.logits(model, Tokens(ids, mask))
    assert np.isfinite(padded).all()
    assert_close(np.asarray(padded)[mask], jaxmem.logits(model, IDS)[0])


@pytest.mark.parametrize("length", [12, 300])
def test_a_shared_prefix_equals_the_joined_sequence(model, length):
    rng, delta = np.random.default_rng(1), random_delta(model, 0)
    head, rows = rng.integers(500, size=7), rng.integers(500, size=(2, length))
    shared = prefill(model, Tokens.of(head, 9), delta)
    hidden = jax.jit(forward)(model, Tokens.batch(rows), delta, prefix=shared).hidden
    whole = jaxmem.logits(model, np.hstack([np.tile(head, (2, 1)), rows]), delta)
    assert_close(model.unembed(hidden), whole[:, 7:])


def test_packed_sequences_do_not_see_each_other(model):
    ids = np.random.default_rng(2).integers(500, size=(1, 300))
    segments = np.repeat([[0, 1, 2]], 100, axis=1)
    hidden = jax.jit(run_layers)(
        model, model.runs, model.embed(ids), jnp.ones(ids.shape, bool), {}, segments=segments
    ).hidden
    apart = jaxmem.logits(model, ids.reshape(3, 100))
    assert_close(model.unembed(hidden).reshape(apart.shape), apart)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "backward"])
def test_attention_memory_is_linear_in_the_context(model, transform):
    def scratch_bytes(length):
        f = transform(lambda model, tokens: forward(model, tokens, {}).hidden.sum())
        compiled = jax.jit(f).lower(model, Tokens.empty(1, length)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    long = scratch_bytes(12_288)
    assert long < 4.5 * scratch_bytes(3072)  # a square would make it 16
    assert long < 4 * 12_288**2  # less than the scores of a single head


@pytest.mark.parametrize("layer", [0, 2])
def test_a_pass_for_some_places_is_the_whole_pass_there(model, layer):
    delta = random_delta(model, 0, [Site(layer, "k"), Site(layer, "down")])
    ids, places = IDS.reshape(2, 6), np.array([9, 0, 4])
    inputs = model, model.runs_for(delta), model.embed(ids), ids >= 0, delta
    whole, some = run_layers(*inputs), run_layers(*inputs, places=places)
    there = jax.tree.map(lambda x: x.reshape(1, 12, -1)[:, places], (whole.hidden, whole.keys))
    assert_close((some.hidden, some.keys), there)
