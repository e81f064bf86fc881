"""What sets SmolLM3, Granite 4, OLMo 2 and Gemma 3 apart from Llama, beyond their logits."""

import json

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.models.config_json import decoder_config
from jaxmem.models.forward import run_layers
from jaxmem.sampling.constraints import StopAt
from jaxmem.sampling.decode import generate, prefill
from jaxmem.sampling.stream import DecodeRequest, finished_rows
from jaxmem.tokens import Tokens
from tests.helpers import REFERENCES, assert_close

IDS = np.random.default_rng(0).integers(96, size=40)


def settings_of(family):
    return json.loads((REFERENCES / family / "config.json").read_text())


@pytest.fixture(scope="module")
def gemma():
    """Its window is 7 tokens."""
    return jaxmem.load_model(REFERENCES / "gemma3", "float32", scan_layers=True)


def test_a_window_counts_real_tokens_across_a_prefix_padding_and_packing(gemma):
    shared = prefill(gemma, Tokens.of(IDS[:9], 12))
    ids, segments = IDS[None, 9:33], np.repeat([[0, 1]], 12, axis=1)
    mask = (np.arange(24) % 12 != 2)[None]
    inputs = gemma, gemma.runs, gemma.embed(ids), mask, {}
    hidden = jax.jit(run_layers)(*inputs, prefix=shared, segments=segments).hidden
    apart = np.hstack([np.tile(IDS[:9], (2, 1)), ids[mask].reshape(2, 11)])
    expected = jaxmem.logits(gemma, apart)[:, 9:]
    assert_close(gemma.unembed(hidden[mask]).reshape(expected.shape), expected)


def test_both_decoders_keep_to_the_window(gemma):
    prompt = IDS[:10].tolist()
    output = generate(
        gemma,
        Tokens.batch([prompt], 13),
        jax.random.key(0),
        max_tokens=10,
        constraint=StopAt(np.zeros(96, bool)),
    )
    [reply] = output.tokens.to_lists()
    logits = jaxmem.logits(gemma, np.array([prompt + reply]))[0, 9:-1]
    assert_close(output.log_probs[0], jax.nn.log_softmax(logits).max(1))
    [row] = finished_rows(gemma, [DecodeRequest(prompt, {}, 10, prefix=4)], 1)
    assert row.tokens == reply == logits.argmax(1).tolist()


def test_gemma_is_read_from_older_files():
    new = settings_of("gemma3")
    old = new["text_config"] | {
        "layer_types": None,
        "sliding_window_pattern": 3,
        "rope_parameters": None,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    assert decoder_config(old) == decoder_config(new)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("granite4", {"layer_types": ["attention", "mamba", "attention"]}, "mamba"),
        ("granite4", {"layer_types": None}, "Mamba"),
        ("granite4", {"num_local_experts": 8}, "num_local_experts"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_what_a_family_may_have_and_the_decoder_lacks_is_refused(family, changes, named):
    settings = settings_of(family)
    with pytest.raises(jaxmem.InputError, match=named):
        decoder_config(settings.get("text_config", settings) | changes)


@pytest.mark.peers
@pytest.mark.parametrize("family", ["smollm3", "granitemoehybrid", "olmo2", "gemma3_text"])
def test_keys_that_a_file_leaves_out_mean_what_they_do_in_transformers(family):
    import transformers

    short = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 12, "vocab_size": 9}
    if family != "gemma3_text":
        short |= {"num_attention_heads": 8, "num_key_value_heads": 4}
    if family == "granitemoehybrid":
        short |= {"layer_types": ["attention"] * 12, "num_local_experts": 0}
        short |= {"shared_intermediate_size": 96}
    whole = transformers.AutoConfig.for_model(family, **short).to_dict()
    assert decoder_config(short | {"model_type": family}) == decoder_config(whole)
