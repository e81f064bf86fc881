"""Loading Hugging Face safetensors checkpoints."""

import re
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array
from safetensors import SafetensorError, safe_open

from jaxmem.data.files import read_json_object
from jaxmem.data.hub import checkpoint_folder
from jaxmem.errors import InputError, require, unknown
from jaxmem.models.config import DecoderConfig
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import Decoder
from jaxmem.models.int8 import quantise
from jaxmem.models.parts import PROJECTIONS, Source
from jaxmem.models.sharding import placed, spec_for
from jaxmem.models.stored import from_stored

DtypeName = Literal["auto", "float32", "bfloat16", "int8"]
_TEXT_MODEL = re.compile(r"^model\.language_model\.|^language_model\.(model\.|(?=lm_head))")
# Qwen3.5 and Gemma 3 keep a model for images beside the one for text. Qwen may add a draft model.
_OTHER_MODELS = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|mtp)\.")
_STORED_TYPES = ("F64", "F32", "F16", "BF16")


def load_model(
    model: str | Path,
    dtype: DTypeLike = "auto",
    *,
    scan_layers: bool | None = None,
    mesh: Mesh | None = None,
    master: bool = False,
) -> Decoder:
    """Loads a checkpoint of Llama, SmolLM3, Granite 4, OLMo 2, Gemma 3 or Qwen.

    Args:
        model: a Hugging Face id or a checkpoint folder.
        dtype: float32 or bfloat16. The default is float32 on a CPU and bfloat16 elsewhere.
            int8 quantises the projections, and computes in the default.
        scan_layers: see `Decoder`. The default is to scan everywhere but on a CPU.
        mesh: shard the weights over its `model` axis. Only each device's own shard is read.
        master: shard them over `data` too.

    Returns:
        θ₀, as a pytree of arrays on the device or the mesh.

    Raises:
        InputError: naming the unsupported setting, or the missing or misshapen tensor.
    """
    quantised, dtype = _name(dtype) == "int8", resolve_dtype(dtype)
    config = load_config(model)  # first, so that a refusal costs no download
    folder = checkpoint_folder(model, weights=True)
    files = {
        _TEXT_MODEL.sub(lambda found: "model." * (found[1] != ""), name): (path, name)
        for name, path in _tensor_files(folder).items()
        if not _OTHER_MODELS.match(name)
    }
    unread = dict(files)

    def stored(tensor: str, shape: tuple[int, ...]) -> Array:
        require(tensor in files, f"The checkpoint in {folder} lacks the tensor {tensor}.")
        unread.pop(tensor, None)
        read = partial(_read_tensor, *files[tensor], shape)
        if mesh is None:
            return _converted(read(()), dtype)
        spec = spec_for(_logical_axes(tensor), config, mesh, master=master)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), read).astype(dtype)

    source = from_stored(config, stored)
    scan_layers = jax.default_backend() != "cpu" if scan_layers is None else scan_layers
    decoder = Decoder(config, in_int8(source) if quantised else source, scan_layers=scan_layers)
    # Some exporters also save the rotary table, or a copy of a tied head.
    for tensor in unread:
        require(
            tensor.endswith("rotary_emb.inv_freq") or tensor == "lm_head.weight",
            f"The checkpoint in {folder} holds {tensor}, which its config.json has no place for.",
        )
    return placed(decoder, mesh, master=master)


def in_int8(floats: Source) -> Source:
    """Quantises each projection as it is read, so that no more than one is held as floats."""
    scales: dict[str, Array] = {}
    projections = tuple(f".{place.checkpoint_name}.weight" for place in PROJECTIONS.values())

    def source(name: str, shape: tuple[int, ...]) -> Array:
        if name.endswith(projections):
            q, scales[f"{name}_scale"] = jax.block_until_ready(quantise(floats(name, shape)))
            return q
        return scales.pop(name) if name in scales else floats(name, shape)

    return source


@partial(jax.jit, static_argnames="dtype")
def _converted(stored: np.ndarray, dtype: jnp.dtype) -> Array:
    """In one call, which spares a copy on the device in the stored type."""
    return jnp.asarray(stored, dtype)


def _logical_axes(tensor: str) -> tuple[str | None, ...]:
    for path, inputs, outputs in PROJECTIONS.values():
        if f".{path}." in tensor:
            return (outputs,) if tensor.endswith(".bias") else (outputs, inputs)
    return ("vocab", "embed") if tensor.endswith(("embed_tokens.weight", "lm_head.weight")) else ()


def _name(dtype: DTypeLike) -> str:
    return dtype if isinstance(dtype, str) else jnp.dtype(dtype).name


def resolve_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type that products are computed in."""
    if (name := _name(dtype)) not in get_args(DtypeName):
        raise unknown("dtype", name, get_args(DtypeName))
    if name in ("auto", "int8"):
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(name)


def load_config(model: str | Path) -> DecoderConfig:
    path = checkpoint_folder(model, weights=False) / "config.json"
    settings = read_json_object(path)
    try:
        return decoder_config(settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _tensor_files(folder: Path) -> dict[str, Path]:
    """The file that holds each tensor."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        files = [single]
    else:
        require(index.exists(), f"{folder} holds neither {single.name} nor {index.name}.")
        shards = read_json_object(index).get("weight_map", {}).values()
        files = [folder / shard for shard in sorted(set(shards))]
    found: dict[str, Path] = {}
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                found |= dict.fromkeys(file.keys(), path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged ({error}). Fetch it again.") from error
    return found


def _read_tensor(path: Path, name: str, shape: tuple[int, ...], part: Any) -> np.ndarray:
    with safe_open(path, "numpy") as file:
        header = file.get_slice(name)
        stored, actual = header.get_dtype(), tuple(header.get_shape())
        require(stored in _STORED_TYPES, f"{path}: {name} is quantised ({stored}): not supported.")
        require(actual == shape, f"{path}: {name} has shape {actual}; config.json implies {shape}.")
        return header[part] if part else file.get_tensor(name)
