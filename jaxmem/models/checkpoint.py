"""Loading Hugging Face safetensors checkpoints."""

from functools import partial
from pathlib import Path
from typing import Any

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
from jaxmem.models.parts import PROJECTIONS
from jaxmem.models.sharding import placed, spec_for
from jaxmem.models.stored import from_stored

_DTYPES = ("float32", "bfloat16")
_STORED_TYPES = ("F64", "F32", "F16", "BF16")


def load_model(
    model: str | Path,
    dtype: DTypeLike = "auto",
    *,
    scan_layers: bool | None = None,
    mesh: Mesh | None = None,
    master: bool = False,
) -> Decoder:
    """Loads a Llama or Qwen checkpoint.

    Args:
        model: a Hugging Face id or a checkpoint folder.
        dtype: float32 or bfloat16. The default is float32 on a CPU and bfloat16 elsewhere.
        scan_layers: see `Decoder`. The default is to scan everywhere but on a CPU.
        mesh: shard the weights over its `model` axis. Only each device's own shard is read.
        master: shard them over `data` too.

    Returns:
        θ₀, as a pytree of arrays on the device or the mesh.

    Raises:
        InputError: naming the unsupported setting, or the missing or misshapen tensor.
    """
    on_cpu, dtype = jax.default_backend() == "cpu", resolve_dtype(dtype)
    config = load_config(model)  # first, so that a refusal costs no download
    folder = checkpoint_folder(model, weights=True)
    # Qwen3.5 keeps its text model beside one for images, and both hybrids may add a draft model.
    unread = {
        name.replace("model.language_model.", "model."): (path, name)
        for name, path in _tensor_files(folder).items()
        if not (config.delta_net and name.startswith(("model.visual.", "mtp.")))
    }

    def source(tensor: str, shape: tuple[int, ...]) -> Array:
        require(tensor in unread, f"The checkpoint in {folder} lacks the tensor {tensor}.")
        read = partial(_read_tensor, *unread.pop(tensor), shape)
        if mesh is None:
            return jnp.asarray(read(())).astype(dtype)
        spec = spec_for(_logical_axes(tensor), config, mesh, master=master)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), read).astype(dtype)

    scan_layers = not on_cpu if scan_layers is None else scan_layers
    decoder = Decoder(config, from_stored(config, source), scan_layers=scan_layers)
    # Some exporters also save the rotary table, or a copy of a tied head.
    for tensor in unread:
        require(
            tensor.endswith("rotary_emb.inv_freq") or tensor == "lm_head.weight",
            f"The checkpoint in {folder} holds {tensor}, which its config.json has no place for.",
        )
    return placed(decoder, mesh, master=master)


def _logical_axes(tensor: str) -> tuple[str | None, ...]:
    for path, inputs, outputs in PROJECTIONS.values():
        if f".{path}." in tensor:
            return (outputs,) if tensor.endswith(".bias") else (outputs, inputs)
    return ("vocab", "embed") if tensor.endswith(("embed_tokens.weight", "lm_head.weight")) else ()


def resolve_dtype(dtype: DTypeLike) -> jnp.dtype:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name == "auto":
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if name not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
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
