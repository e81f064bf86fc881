"""What is special to Qwen3.5 and Qwen3-Next. Their logits are tested with the other families'."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmem
from jaxmem.memory.graft import last_mlp
from jaxmem.memory.rule import sites_of
from jaxmem.models.adapter import Adapter
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import random_model
from jaxmem.models.fast_weights import Site
from jaxmem.models.forward import forward, run_layers
from jaxmem.sampling.decode import prefill
from jaxmem.sampling.stream import DecodeRequest, finished_rows
from jaxmem.tokens import Tokens
from tests.helpers import assert_close, random_delta

REFERENCES = Path(__file__).parents[1] / "references"
IDS = np.random.default_rng(0).integers(96, size=(1, 48))
forward = jax.jit(forward)


def load(family="qwen3_5"):
    return jaxmem.load_model(REFERENCES / family, "float32", scan_layers=True)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_cached_decoding_matches_transformers(family):
    model, expected = load(family), load_file(REFERENCES / family / "expected.safetensors")
    ids = expected["tokens"][None]
    cache = forward(model, Tokens.batch(ids[:, :2]), {}).cache.grow(14)
    for n in range(2, 16):
        step = forward(model, Tokens.batch(ids[:, n : n + 1]), {}, cache=cache, start=n)
        cache = step.cache
        assert np.abs(model.unembed(step.hidden)[0, 0] - expected["logits"][n]).max() < 1e-3


@pytest.mark.peers
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_transformers_generates_the_same_tokens(family):
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(REFERENCES / family)
    expected = theirs.generate(torch.tensor(IDS), max_new_tokens=12, eos_token_id=None)[0, -12:]
    assert streamed(load(family), IDS[0], 12) == expected.tolist()


def streamed(model, prompt, count):
    [row] = finished_rows(model, [DecodeRequest(prompt.tolist(), {}, count, prefix=5)], 1)
    return row.tokens


def test_streaming_picks_the_likeliest_tokens():
    new = streamed(model := load(), IDS[0, :43], 5)
    logits = jaxmem.logits(model, np.array([[*IDS[0, :43], *new]]))
    assert logits[0, 42:-1].argmax(-1).tolist() == new


def test_padding_anywhere_leaves_the_state_untouched():
    model, rng = load(), np.random.default_rng(1)
    mask = np.stack([rng.permutation(48) < 20 for _ in range(3)])
    ids = rng.integers(96, size=mask.shape)
    ids[mask] = np.tile(IDS[0, :20], 3)
    padded, plain = (forward(model, x, {}) for x in (Tokens(ids, mask), Tokens.batch(IDS[:, :20])))
    for row in range(3):
        assert_close(padded.hidden[row, mask[row]], plain.hidden[0])
        assert_close([x[row] for x in padded.cache.runs[-1]], [x[0] for x in plain.cache.runs[-1]])

    idle = forward(model, Tokens.empty(3, 1), {}, cache=padded.cache.grow(1), start=48)
    assert_close(idle.cache.runs[::2], padded.cache.runs[::2], 0)


def test_packed_sequences_each_follow_the_prefix_alone():
    model, lengths = load(), [1, 2, 36, 5]
    delta = random_delta(model, 0, [Site(0, "down")])
    shared = prefill(model, Tokens.of([7, 8], 4), delta)
    segments = np.repeat([[0, 1, 2, 3, 0]], [*lengths, 4], axis=1)
    inputs = model.runs_for(delta), model.embed(IDS), np.arange(48)[None] < 44, delta
    hidden = jax.jit(run_layers)(model, *inputs, prefix=shared, segments=segments).hidden
    apart = Tokens.batch([[7, 8, *x] for x in np.split(IDS[0], np.cumsum(lengths))[:-1]])
    expected = np.asarray(jaxmem.logits(model, apart, delta))[:, 2:][apart.mask[:, 2:]]
    assert_close(model.unembed(hidden)[0, :44], expected)


def test_what_experts_and_delta_nets_lack_is_refused_by_name():
    model, key = load("qwen3_next"), jax.random.key(0)
    with pytest.raises(jaxmem.InputError, match=r"Layer 2 has a mixture of experts.*down: 3\."):
        sites_of(model.config, [-2, -1], ["down"])
    with pytest.raises(jaxmem.InputError, match=r"Layer 3 has Gated DeltaNet.*q: 2\."):
        model.runs_for([Site(3, "q")])
    with pytest.raises(jaxmem.InputError, match="mixture of experts"):
        Adapter(rank=2).init(model, key)
    with pytest.raises(jaxmem.InputError, match="Gated DeltaNet"):
        Adapter(rank=2, projections=("q",), top_layers=1).init(model, key)


def test_an_adapter_changes_the_projections_that_each_layer_has():
    model, adapter = load(), Adapter(rank=2, alpha=2, projections=("q", "up"), top_layers=3)
    start = adapter.init(model, jax.random.key(0))
    now = {name: x._replace(b=x.b + 0.1) for name, x in start.items()}
    layers = {"q": [2], "up": [1, 2, 3]}
    delta = {
        Site(layer, name): jax.tree.map(lambda x, n=n: x[n], now[name])
        for name in layers
        for n, layer in enumerate(layers[name])
    }
    merged = adapter.merged(model, now, start)
    assert_close(jaxmem.logits(merged, IDS), jaxmem.logits(model, IDS, delta))


# The defaults of transformers' configurations, which are Qwen3.5-9B's and Qwen3-Next-80B's sizes.
HEADS = {"num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
HEADS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN3_5 = HEADS | {"model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 4096}
QWEN3_5 |= {"intermediate_size": 12_288, "num_hidden_layers": 32, "num_key_value_heads": 4}
QWEN3_NEXT = HEADS | {"model_type": "qwen3_next", "vocab_size": 151_936, "hidden_size": 2048}
QWEN3_NEXT |= {"intermediate_size": 5120, "num_hidden_layers": 48, "num_key_value_heads": 2}
QWEN3_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
QWEN3_NEXT |= {"shared_expert_intermediate_size": 512}
FULL_SIZES = [(QWEN3_5, 8_953_803_264), (QWEN3_NEXT, 79_674_391_296)]


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "parameters"), FULL_SIZES, ids=["qwen3_5", "qwen3_next"])
def test_full_sizes(settings, parameters):
    config = decoder_config(settings)
    model = jax.eval_shape(lambda: random_model(config, jax.random.key(0), jnp.bfloat16))
    assert sum(x.size for x in jax.tree.leaves(model)) == parameters
    read = jax.eval_shape(forward, model, Tokens.empty(1, 2048), {})
    states = jax.tree.leaves(read.cache.runs[::2])
    assert (states[0].shape, states[0].dtype) == ((3, 1, 32, 128, 128), jnp.float32)
    assert sum(4 * x.size for x in states) == config.delta_net.state_bytes
    if config.experts:
        with pytest.raises(jaxmem.InputError, match="mixture of experts"):
            last_mlp(model)


@pytest.mark.peers
@pytest.mark.parametrize(("settings", "parameters"), FULL_SIZES, ids=["qwen3_5", "qwen3_next"])
def test_transformers_counts_as_many_parameters(settings, parameters):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    assert model.num_parameters() == parameters


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"linear_num_key_heads": 3}, "must divide"),
        ({"layer_types": ["linear_attention"]}, "each of the 32"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "qwen3_5_moe"}, "qwen3_5_moe"),
        ({"model_type": "qwen3_5"}, "text_config"),
        ({"jaxmem_pruned": {"format": 2}}, "format 1"),
        ({"jaxmem_pruned": {"format": 1, "key_heads": [[1]]}}, "does not fit"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(settings, named):
    with pytest.raises(jaxmem.InputError, match=named):
        decoder_config(QWEN3_5 | settings)
