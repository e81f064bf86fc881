"""Writing a decoder as a Hugging Face checkpoint."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxmem.data.files import read_json_object, write_bytes, write_text
from jaxmem.data.hub import TEXT_FILES
from jaxmem.models.config_json import pruned_heads, text_settings
from jaxmem.models.decoder import Decoder
from jaxmem.models.mesh import off_the_mesh
from jaxmem.models.processes import leads
from jaxmem.models.stored import to_stored

_OPTIONAL_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


def write_tensors(model: Decoder, folder: Path, keep: bool = True) -> None:
    """Writes a decoder's weights as `model.safetensors`, under their Hugging Face names.

    Args:
        model: the decoder, which may be sharded.
        folder: where to write the file.
        keep: if false, this process only joins in gathering from the mesh, and writes no tensors.
    """
    fetched = ((name, np.ascontiguousarray(off_the_mesh(x))) for name, x in model.tensors())
    arrays = dict(to_stored(model.config, {name: x for name, x in fetched if keep}))
    write_bytes(folder / "model.safetensors", safetensors.numpy.save(arrays, {"format": "pt"}))


def export_model(model: Decoder, base: Path, folder: Path) -> None:
    """Writes `model` with the configuration and tokenizer of the checkpoint in `base`."""
    write_tensors(model, folder, keep=leads())
    for name in _OPTIONAL_FILES:  # another model may have been exported here before
        if not (base / name).exists():
            (folder / name).unlink(missing_ok=True)
    for path in (path for pattern in TEXT_FILES for path in base.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    # transformers 5 reads the first name, and older versions the second.
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), model.embedding[...].dtype.name)
    config = text_settings(read_json_object(base / "config.json")) | dtypes
    config |= pruned_heads(model.config)
    write_text(folder / "config.json", json.dumps(config, indent=2))
