import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmem
from jaxmem.models.export import export_model, write_tensors
from jaxmem.models.fast_weights import Site
from jaxmem.models.parts import PROJECTIONS
from jaxmem.models.peft import write_adapter
from jaxmem.models.toy import write_toy_checkpoint
from tests.helpers import FAMILIES, REFERENCES, assert_close, random_delta


def changed_and_exported(base, folder, scan_layers=True):
    rng = np.random.default_rng(0)
    model = jaxmem.load_model(base, "float32", scan_layers=scan_layers)
    model = jax.tree.map(lambda x: x + rng.normal(0, 0.01, x.shape).astype(np.float32), model)
    export_model(model, base, folder)
    return model


@pytest.mark.parametrize(
    ("family", "scan_layers"), [*((f, True) for f in FAMILIES), ("qwen3", False)]
)
def test_an_export_loads_as_the_same_model(family, scan_layers, tmp_path):
    model = changed_and_exported(REFERENCES / family, tmp_path, scan_layers)
    assert_close(jaxmem.load_model(tmp_path, "float32", scan_layers=scan_layers), model, 0)


@pytest.mark.parametrize("family", ["granite4", "qwen3_next"])  # both store some tensors fused
def test_a_large_export_is_written_a_file_at_a_time_and_replaces_any_other(family, tmp_path):
    changed_and_exported(REFERENCES / family, tmp_path)
    model = jaxmem.load_model(REFERENCES / family, "float32")
    for limit, files in ((1, model.config.layers + 2 + (model.head is not None)), (10**9, 1)):
        write_tensors(model, tmp_path, shard_bytes=limit)
        write_tensors(model, tmp_path, keep=False)  # as any process but the first does
        assert len(list(tmp_path.glob("model*.safetensors"))) == files
        assert (tmp_path / "model.safetensors.index.json").exists() == (files > 1)
        assert_close(jaxmem.load_model(tmp_path, "float32"), model, 0)


@pytest.mark.peers
@pytest.mark.parametrize("family", [*FAMILIES, "toy"])
def test_transformers_loads_an_export_and_gives_our_logits(family, tmp_path):
    import torch
    import transformers

    torch.set_num_threads(1)  # see scripts/make_references.py
    base, out, text = REFERENCES / family, tmp_path / "out", "Ada lives in Zürich."
    if family == "toy":
        write_toy_checkpoint(base := tmp_path / "toy", ["Ada lives in Lima."], 0)
    model, ids = changed_and_exported(base, out), np.arange(40)[None]
    if family == "qwen3":
        write_tensors(model, out, shard_bytes=1)
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(loading.values()) and theirs.dtype == torch.float32
    expected = theirs(torch.tensor(ids)).logits.detach().numpy()
    assert np.abs(jaxmem.logits(model, ids) - expected).max() < 1e-3
    if family == "toy":
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        assert tokenizer.encode(text) == jaxmem.load_tokenizer(out).encode(text)


@pytest.mark.peers
@pytest.mark.parametrize("family", ["granite4", "olmo2", "gemma3", "qwen3_5"])
def test_peft_applies_an_adapter_to_the_checkpoint_as_it_is_published(family, tmp_path):
    import peft
    import torch
    import transformers

    torch.set_num_threads(1)
    base, ids, vision = REFERENCES / family, np.arange(40)[None], family in ("gemma3", "qwen3_5")
    model = jaxmem.load_model(base, "float32", scan_layers=True)
    delta = random_delta(model, 0, [Site(0, "up"), *(Site(2, name) for name in PROJECTIONS)])
    assert write_adapter(delta, tmp_path, base, str(base), None) == 3 * (1 + (family == "granite4"))
    # vLLM finds a text model that is beside one for images only under this name.
    names = load_file(tmp_path / "adapter_model.safetensors")
    assert {name.startswith("base_model.model.model.language_model.") for name in names} == {vision}
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    theirs = peft.PeftModel.from_pretrained(auto.from_pretrained(base), tmp_path)
    expected = theirs(input_ids=torch.tensor(ids)).logits.detach().numpy()
    assert np.abs(jaxmem.logits(model, ids, delta) - expected).max() < 1e-3
