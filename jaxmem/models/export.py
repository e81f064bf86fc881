"""Writing a decoder as a Hugging Face checkpoint."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import Array

from jaxmem.host.files import read_json_object, write_bytes, write_text
from jaxmem.host.hub import TEXT_FILES
from jaxmem.models.decoder import Decoder
from jaxmem.models.layers import PROJECTIONS, Layer
from jaxmem.parallel.mesh import off_the_mesh
from jaxmem.parallel.processes import leads


def _layer_tensors(layer: Layer) -> Iterator[tuple[str, Array]]:
    for name, linear in layer.projections.items():
        path = PROJECTIONS[name].checkpoint_name
        yield f"{path}.weight", linear.matrix.T
        if linear.bias is not None:
            yield f"{path}.bias", linear.bias[...]
    norms = {
        "input_layernorm": layer.attention_norm,
        "post_attention_layernorm": layer.mlp_norm,
        "self_attn.q_norm": layer.q_norm,
        "self_attn.k_norm": layer.k_norm,
    }
    yield from ((f"{path}.weight", x.scale[...]) for path, x in norms.items() if x is not None)


def write_tensors(model: Decoder, folder: Path, keep: bool = True) -> None:
    """Without `keep`, this process only helps another to gather them from a mesh."""
    tensors = {"model.embed_tokens.weight": model.embedding[...]}
    tensors["model.norm.weight"] = model.norm.scale[...]
    if model.head is not None:
        tensors["lm_head.weight"] = model.head[...]
    for run in model.runs:
        for index in run.layers:
            layer = run.part(range(index, index + 1)).params
            tensors |= {f"model.layers.{index}.{name}": x for name, x in _layer_tensors(layer)}
    fetched = ((name, np.ascontiguousarray(off_the_mesh(x))) for name, x in tensors.items())
    arrays = {name: x for name, x in fetched if keep}
    write_bytes(folder / "model.safetensors", safetensors.numpy.save(arrays, {"format": "pt"}))


def export_model(model: Decoder, base: Path, folder: Path) -> None:
    """Writes `model` with the configuration and tokenizer of the checkpoint in `base`."""
    write_tensors(model, folder, keep=leads())
    for path in (path for pattern in TEXT_FILES for path in base.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    # transformers 5 reads the first name, and older versions the second.
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), model.embedding[...].dtype.name)
    config = read_json_object(base / "config.json") | dtypes
    write_text(folder / "config.json", json.dumps(config, indent=2))
