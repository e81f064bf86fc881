import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmem
from jaxmem.models.adapter import Adapter
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Site
from jaxmem.models.forward import forward
from jaxmem.models.int8 import int8_product
from tests import tiny
from tests.helpers import assert_close, random_delta

IDS = np.random.default_rng(0).integers(500, size=(2, 12))


@pytest.fixture(scope="module")
def rounded(checkpoint, tmp_path_factory):
    """A float32 model whose projections NumPy has rounded to 255 levels in each row."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("int8") / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, w in tensors.items():
        if "_proj" in name:
            step = np.abs(w).max(1, keepdims=True) / np.float32(127)
            tensors[name] = np.round(w / step) * step
    save_file(tensors, folder / "model.safetensors")
    return jaxmem.load_model(folder, "float32", scan_layers=True)


@pytest.mark.parametrize(("scan_layers", "copies"), [(True, 1), (False, 1), (False, 4)])
def test_logits_and_gradients_are_those_of_the_rounded_weights(
    checkpoint, rounded, scan_layers, copies
):
    ids = np.tile(IDS, copies)
    model = jaxmem.load_model(checkpoint, "int8", scan_layers=scan_layers)
    assert sum(x.size for x in jax.tree.leaves(model) if x.dtype == jnp.int8) == 3 * 12_288

    @jax.jit
    def measured(model, delta):
        gradient = jax.grad(lambda delta: (jaxmem.logits(model, ids, delta) ** 2).mean())(delta)
        return jaxmem.logits(model, ids, delta), gradient, model.weight(Site(1, "down"))

    delta = random_delta(model, 0)
    assert_close(measured(model, delta), measured(rounded, delta))


def test_an_adapter_is_merged_without_rounding(checkpoint, rounded):
    adapter = Adapter(rank=2, top_layers=2)
    start = adapter.init(rounded, jax.random.key(0))
    now = jax.tree.map(lambda x: x + 0.002, start)
    logits = jax.jit(lambda model: jaxmem.logits(adapter.merged(model, now, start), IDS))
    assert_close(logits(jaxmem.load_model(checkpoint, "int8", scan_layers=True)), logits(rounded))


def shapes_of(layers):
    def source(name, shape):
        return jnp.zeros(shape, jnp.int8 if name.endswith("_proj.weight") else jnp.float32)

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": layers}
    config = decoder_config(tiny.CONFIG | sizes)
    return jax.eval_shape(lambda: Decoder(config, source, scan_layers=False))


def scratch_bytes(f, *arguments):
    return jax.jit(f).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_neither_pass_holds_a_whole_matrix_as_floats():
    model, tokens = shapes_of(3), jaxmem.Tokens.batch(IDS[:1, :4])
    gradient = jax.grad(lambda delta, model: forward(model, tokens, delta).hidden.sum())
    assert scratch_bytes(gradient, random_delta(model, 0, [Site(0, "q")]), model) < 4 * 1024 * 4096


def test_a_prefills_memory_does_not_grow_with_the_layers():
    tokens = jaxmem.Tokens.empty(4, 200)
    few, many = (scratch_bytes(jaxmem.logits, shapes_of(n), tokens) for n in (2, 6))
    assert many < 1.3 * few


def test_the_weights_themselves_cannot_be_trained():
    with pytest.raises(jaxmem.InputError, match="int8 are frozen"):
        jaxmem.override(jaxmem.Training(), ["objective=sft", "learn.model=0.1", "dtype=int8"])


@pytest.mark.parametrize("tokens", [(1, 1), (3, 1), (1, 3), (1, 130)], ids=str)
def test_several_blocks_give_the_whole_product(tokens):
    rng = np.random.default_rng(0)
    x, q = rng.normal(size=(*tokens, 5)), rng.integers(-127, 128, (384, 5), np.int8)
    scale = rng.uniform(size=384)
    assert_close(int8_product(*map(jnp.asarray, (x, q, scale)), True), x @ q.T * scale)
