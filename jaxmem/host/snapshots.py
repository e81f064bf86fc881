"""Scratch copies of a pytree of arrays, from which interrupted work resumes."""

import hashlib
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxmem.errors import InputError, require
from jaxmem.host.files import write_bytes

Tree = TypeVar("Tree")


def named_leaves(tree: object) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _is_key(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _digest(source: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(source.encode()).digest(), np.uint8)


def save_snapshot(path: Path, tree: object, source: str) -> None:
    """`source` describes the work, so that no other work resumes from this file."""
    arrays = {
        name: np.array(jax.random.key_data(x) if _is_key(x) else x, order="C")
        for name, x in named_leaves(tree).items()
    }
    write_bytes(path, safetensors.numpy.save(arrays | {"source": _digest(source)}))


def load_snapshot(path: Path, like: Tree, source: str) -> Tree:
    """`like` gives the structure and the types; the file gives the shapes and the values."""
    try:
        arrays = jax.tree.map(jnp.asarray, safetensors.numpy.load_file(path))
        require(
            np.array_equal(arrays["source"], _digest(source)),
            f"{path} is from another text, key or settings. Delete it, or choose another path.",
        )
        leaves = [
            jax.random.wrap_key_data(arrays[name]) if _is_key(x) else arrays[name]
            for name, x in named_leaves(like).items()
        ]
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{path} is damaged. Delete it to do that part again.") from error
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
