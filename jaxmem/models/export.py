"""Writing a decoder as a Hugging Face checkpoint."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import Array

from jaxmem.data.files import read_json_object, write_bytes, write_text
from jaxmem.data.hub import TEXT_FILES
from jaxmem.models.config_json import pruned_heads, text_settings
from jaxmem.models.decoder import Decoder
from jaxmem.models.mesh import off_the_mesh
from jaxmem.models.processes import leads
from jaxmem.models.stored import to_stored

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OPTIONAL_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


def _in_shards(model: Decoder, limit: int) -> list[dict[str, Array]]:
    """Runs of tensors of up to `limit` bytes. A layer stays whole, since some are stored fused."""
    shards, room = list[dict[str, Array]](), 0
    for _, named in itertools.groupby(model.tensors(), lambda x: x[0].split(".")[:3]):
        part = dict(named)
        size = sum(x.nbytes for x in part.values())
        if size > room:
            shards, room = [*shards, {}], limit
        shards[-1] |= part
        room -= size
    return shards


def write_tensors(
    model: Decoder, folder: Path, keep: bool = True, shard_bytes: int = 2 * 10**9
) -> None:
    """Writes a decoder's weights as safetensors, under their Hugging Face names.

    Args:
        model: the decoder, which may be sharded.
        folder: where to write `model.safetensors`, or several such files and their index.
        keep: if false, this process only joins in gathering from the mesh, and touches no file.
        shard_bytes: the most in a file, unless one layer is larger. A host holds one at a time.
    """
    shards, files, total = _in_shards(model, shard_bytes), dict[str, str](), 0
    if not keep:
        for shard in shards:
            for x in shard.values():
                off_the_mesh(x)
        return
    (folder / _INDEX).unlink(missing_ok=True)  # so that no mix of two exports can be loaded
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else _SINGLE
        fetched = {name: np.ascontiguousarray(off_the_mesh(x)) for name, x in shard.items()}
        arrays = dict(to_stored(model.config, fetched))
        write_bytes(folder / file, safetensors.numpy.save(arrays, {"format": "pt"}))
        files |= dict.fromkeys(arrays, file)
        total += sum(x.nbytes for x in arrays.values())
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        write_text(folder / _INDEX, json.dumps(index, indent=2))
    for path in (folder / _SINGLE, *folder.glob("model-?????-of-?????.safetensors")):
        if path.name not in files.values():
            path.unlink(missing_ok=True)


def export_model(model: Decoder, base: Path, folder: Path) -> None:
    """Writes `model` with the configuration and tokenizer of the checkpoint in `base`."""
    write_tensors(model, folder, keep=leads())
    if not leads():
        return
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
