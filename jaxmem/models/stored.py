"""Converts between checkpoints' tensor layouts and the decoder's."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmem.models.config import DecoderConfig, DeltaNetConfig
from jaxmem.models.parts import Source

_INPUTS = ".linear_attn.in_proj_"
_FUSED = {"qkv": "qkvz", "z": "qkvz", "b": "ba", "a": "ba"}


def _fused_rows(sizes: DeltaNetConfig, name: str) -> dict[str, np.ndarray]:
    """The rows of each part of Qwen3-Next's fused matrix, which goes a key head at a time."""
    key_heads = sizes.key_heads[int(name.split(".")[2])]
    groups = len(set(key_heads))
    each = len(key_heads) // groups
    widths = {"q": sizes.key_width, "k": sizes.key_width, "b": each, "a": each}
    widths |= dict.fromkeys("vz", each * sizes.value_width)
    fused = name.split("_")[-1].removesuffix(".weight")
    letters = np.tile(np.repeat([*fused], [widths[letter] for letter in fused]), groups)
    parts = [part for part in _FUSED if _FUSED[part] == fused]
    return {p: np.concatenate([np.flatnonzero(letters == x) for x in p]) for p in parts}


def _fusion(config: DecoderConfig, name: str) -> tuple[str, np.ndarray, int] | None:
    """The fused tensor that holds this one, its rows in there, and how many that has."""
    if not (config.delta_net and config.delta_net.fused and _INPUTS in name):
        return None
    layer, part = name.removesuffix(".weight").split(_INPUTS)
    rows = _fused_rows(config.delta_net, fused := f"{layer}{_INPUTS}{_FUSED[part]}.weight")
    return fused, rows[part], sum(map(len, rows.values()))


def from_stored(config: DecoderConfig, stored: Source) -> Source:
    """A `*` in a name stands for the number of each expert."""
    fused_once = lru_cache(2 * config.layers)(stored)

    def source(name: str, shape: tuple[int, ...]) -> Array:
        if "*" in name:
            names = (name.replace("*", str(number)) for number in range(shape[0]))
            return jnp.stack([stored(each, shape[1:]) for each in names])
        if fusion := _fusion(config, name):
            fused, rows, count = fusion
            return fused_once(fused, (count, shape[1]))[rows]
        return stored(name, shape)

    return source


def to_stored(
    config: DecoderConfig, tensors: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """The inverse of `from_stored`."""
    joined: dict[str, np.ndarray] = {}
    for name, x in tensors.items():
        if "*" in name:
            yield from ((name.replace("*", str(number)), each) for number, each in enumerate(x))
        elif fusion := _fusion(config, name):
            fused, rows, count = fusion
            joined.setdefault(fused, np.empty((count, x.shape[1]), x.dtype))[rows] = x
        else:
            yield name, x
    yield from joined.items()
