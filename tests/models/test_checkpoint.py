import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmem
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import random_model
from jaxmem.models.forward import forward
from jaxmem.tokens import Tokens
from tests import tiny
from tests.helpers import FAMILIES, REFERENCES

ROOT = Path(__file__).parents[2]
# 12,288 tokens take longer to run than to compile.
OPTIMISED_LOGITS = jax.jit(jaxmem.logits, compiler_options={"xla_backend_optimization_level": 2})


def gap_to_transformers(model, folder, length=None):
    expected = load_file(folder / "expected.safetensors")
    tokens = expected["tokens"][None, :length]
    seen = expected["positions"] < tokens.shape[1]
    logits = (OPTIMISED_LOGITS if tokens.size > 1000 else jaxmem.logits)(model, tokens)
    assert logits.dtype == jnp.float32
    ours = np.asarray(logits[0, expected["positions"][seen]])[:, expected["columns"]]
    return np.abs(ours - expected["logits"][seen]).max()


@pytest.fixture
def edited(tmp_path):
    def edit(family, tensors=None, **settings):
        folder = shutil.copytree(REFERENCES / family, tmp_path / family)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        if tensors:
            all_ = load_file(folder / "model.safetensors") | tensors
            save_file(
                {k: v for k, v in all_.items() if v is not None}, folder / "model.safetensors"
            )
        return folder

    return edit


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("scan_layers", "length"), [(True, 12_288), (False, 500)])
def test_logits_match_transformers(family, scan_layers, length):
    model = jaxmem.load_model(REFERENCES / family, "float32", scan_layers=scan_layers)
    assert gap_to_transformers(model, REFERENCES / family, length) < 1e-3


@pytest.mark.real_model
def test_real_logits_match_transformers(referenced_model):
    model = jaxmem.load_model(referenced_model, "float32")
    assert gap_to_transformers(model, REFERENCES / "smollm2-135m") < 1e-3


@pytest.mark.large_model
@pytest.mark.parametrize(
    ("short", "name"),
    [
        ("granite-4.0-350m", "ibm-granite/granite-4.0-350m"),
        ("olmo-2-1b", "allenai/OLMo-2-0425-1B-Instruct"),
        ("smollm3-3b", "HuggingFaceTB/SmolLM3-3B"),
    ],
)
def test_other_real_models_give_the_prompts_and_logits_of_transformers(short, name):
    chat = json.loads((REFERENCES / short / "chat.json").read_text())
    tokenizer = jaxmem.load_tokenizer(name)
    assert tokenizer.encode_markup(tokenizer.chat(chat["messages"])) == chat["ids"]
    gap = gap_to_transformers(jaxmem.load_model(name, "float32"), REFERENCES / short)
    print(name, gap)
    assert gap < 1e-3


@pytest.mark.peers
def test_the_script_reproduces_the_committed_references(referenced_model, tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/make_references.py", tmp_path], check=True)
    for name in [*FAMILIES, "smollm2-135m"]:
        new, old = (load_file(f / name / "expected.safetensors") for f in (tmp_path, REFERENCES))
        np.testing.assert_allclose(new["logits"], old["logits"], atol=1e-3)
    for family in FAMILIES:
        assert gap_to_transformers(jaxmem.load_model(tmp_path / family), tmp_path / family) < 1e-3


def test_one_reference_is_sharded():
    assert len(list((REFERENCES / "qwen3").glob("model-*.safetensors"))) > 1


def test_bfloat16_stays_near_float32():
    model = jaxmem.load_model(REFERENCES / "qwen3", "bfloat16")
    assert {x.dtype for x in jax.tree.leaves(model)} == {jnp.dtype(jnp.bfloat16)}
    assert 1e-3 < gap_to_transformers(model, REFERENCES / "qwen3", 16) < 0.3


def test_tensors_stored_in_bfloat16_load(edited):
    tensors = load_file(REFERENCES / "qwen2/model.safetensors")
    folder = edited("qwen2", {name: x.astype(jnp.bfloat16) for name, x in tensors.items()})
    assert 0 < gap_to_transformers(jaxmem.load_model(folder, "float32"), folder, 16) < 0.2


def test_rope_is_read_from_older_files_and_matters(edited):
    rope = json.loads((REFERENCES / "llama3/config.json").read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    folder = edited("llama3", rope_parameters=None, rope_theta=theta, rope_scaling=rope)
    assert gap_to_transformers(jaxmem.load_model(folder, "float32"), folder, 900) < 1e-3
    shutil.rmtree(folder)
    folder = edited("llama3", rope_parameters=None, rope_theta=theta)
    assert gap_to_transformers(jaxmem.load_model(folder, "float32"), folder, 900) > 1e-2


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mistral"}, "mistral"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "holds model.layers.2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(edited, settings, named):
    with pytest.raises(jaxmem.InputError, match=named):
        jaxmem.load_model(edited("llama", **settings))


def test_an_untied_head_is_never_replaced_by_the_embedding(edited):
    with pytest.raises(jaxmem.InputError, match=r"lm_head\.weight"):
        jaxmem.load_model(edited("llama", {"lm_head.weight": None}))


@pytest.mark.parametrize("damage", [Path.unlink, lambda p: p.write_bytes(p.read_bytes()[:-9])])
def test_a_missing_or_cut_shard_is_named(edited, damage):
    shard = sorted(edited("qwen3").glob("model-*"))[1]
    damage(shard)
    with pytest.raises(jaxmem.InputError, match=shard.name):
        jaxmem.load_model(shard.parent)


def test_other_types_and_missing_folders_are_refused(tmp_path):
    with pytest.raises(jaxmem.InputError, match="float16"):
        jaxmem.load_model(REFERENCES / "llama", "float16")
    with pytest.raises(jaxmem.InputError, match="nowhere"):
        jaxmem.load_model(tmp_path / "nowhere")


def test_qwen3_4b_has_its_published_size():
    config = decoder_config(tiny.QWEN3_4B)
    model = jax.eval_shape(lambda: random_model(config, jax.random.key(0), jnp.bfloat16))
    assert round(sum(x.size for x in jax.tree.leaves(model)) / 1e9, 2) == 4.02
    hidden = jax.eval_shape(lambda m: forward(m, Tokens.empty(1, 12_288), {}).hidden, model)
    assert (hidden.shape, hidden.dtype) == ((1, 12_288, 2560), jnp.float32)
