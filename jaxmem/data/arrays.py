"""Arrays on the disk, as safetensors: named ones, and snapshots from which work resumes."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxmem.data.files import write_bytes
from jaxmem.errors import InputError

Tree = TypeVar("Tree")


def save_arrays(
    path: Path,
    tensors: Mapping[str, Any],
    metadata: dict[str, str] | None = None,
    *,
    private: bool = False,
) -> None:
    arrays = {name: np.array(x, order="C") for name, x in tensors.items()}
    write_bytes(path, safetensors.numpy.save(arrays, metadata), private=private)


def load_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays by their stored names, and the metadata."""
    try:
        with safetensors.safe_open(path.expanduser(), "numpy") as file:
            return {
                name: file.get_tensor(name) for name in file.offset_keys()
            }, file.metadata() or {}
    except FileNotFoundError as error:
        raise InputError(f"Cannot read {path}: no such file.") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file.") from error


def load_metadata(path: Path) -> dict[str, str]:
    """Of a file that is known to be whole."""
    with safetensors.safe_open(path.expanduser(), "numpy") as file:
        return file.metadata()


def named_leaves(tree: object) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def by_path(tree: object) -> dict[str, jax.Array]:
    """Each leaf under a name such as `field/3/down`. A key that is a tuple gives several parts."""

    def parts(entry: Any) -> tuple[object, ...]:
        key = getattr(entry, "key", None)
        return key if isinstance(key, tuple) else (jax.tree_util.keystr((entry,), simple=True),)

    leaves = jax.tree.leaves_with_path(tree)
    return {"/".join(str(p) for entry in path for p in parts(entry)): x for path, x in leaves}


def _is_key(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _digest(source: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(source.encode()).digest(), np.uint8)


def save_snapshot(path: Path, tree: object, source: str) -> None:
    """`source` describes the work, so that no other work resumes from this file."""
    leaves = named_leaves(tree)
    arrays = {name: jax.random.key_data(x) if _is_key(x) else x for name, x in leaves.items()}
    save_arrays(path, arrays | {"source": _digest(source)})


def load_snapshot(path: Path, like: Tree, source: str) -> Tree:
    """`like` gives the structure and the types; the file gives the shapes and the values."""
    try:
        arrays = jax.device_put(load_arrays(path)[0])
        leaves = (
            [
                jax.random.wrap_key_data(arrays[name]) if _is_key(x) else arrays[name]
                for name, x in named_leaves(like).items()
            ]
            if np.array_equal(arrays["source"], _digest(source))
            else None
        )
    except (InputError, KeyError) as error:
        raise InputError(f"{path} is damaged. Delete it to do that part again.") from error
    if leaves is None:
        raise InputError(
            f"{path} is from another text, key or settings. Delete it, or choose another path."
        )
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
