from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.models.export import export_model
from jaxmem.models.toy import write_toy_checkpoint
from tests.helpers import assert_close

REFERENCES = Path(__file__).parents[1] / "references"
FAMILIES = ["llama", "llama3", "qwen2", "qwen3", "qwen3_5", "qwen3_next"]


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
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(loading.values()) and theirs.dtype == torch.float32
    expected = theirs(torch.tensor(ids)).logits.detach().numpy()
    assert np.abs(jaxmem.logits(model, ids) - expected).max() < 1e-3
    if family == "toy":
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        assert tokenizer.encode(text) == jaxmem.load_tokenizer(out).encode(text)
