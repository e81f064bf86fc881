"""Converts between checkpoints' tensor layouts and the decoder's."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmem.models.config import DecoderConfig, DeltaNetConfig
from jaxmem.models.parts import Source

_INPUTS = ".linear_attn.in_proj_"
_FUSED = {"qkv": "qkvz", "z": "qkvz", "b": "ba", "a": "ba"}
_GRANITE_MLP = {"gate": "input", "up": "input", "down": "output"}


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


class Fusion(NamedTuple):
    """Where a tensor lies in one that the checkpoint stores."""

    name: str
    rows: np.ndarray
    all_rows: int


def fusion_of(config: DecoderConfig, name: str) -> Fusion | None:
    """None if the checkpoint stores the tensor under its own name."""
    if config.fused_mlp and (found := re.fullmatch(r"(.*)\.mlp\.(\w+)_proj\.weight", name)):
        fused = f"{found[1]}.shared_mlp.{_GRANITE_MLP[found[2]]}_linear.weight"
        if found[2] == "down":
            return Fusion(fused, np.arange(config.width), config.width)
        rows = np.arange(config.mlp_width) + config.mlp_width * (found[2] == "up")
        return Fusion(fused, rows, 2 * config.mlp_width)
    if not (config.delta_net and config.delta_net.fused and _INPUTS in name):
        return None
    layer, part = name.removesuffix(".weight").split(_INPUTS)
    parts = _fused_rows(config.delta_net, fused := f"{layer}{_INPUTS}{_FUSED[part]}.weight")
    return Fusion(fused, parts[part], sum(map(len, parts.values())))


def from_stored(config: DecoderConfig, stored: Source) -> Source:
    """A `*` in a name stands for the number of each expert."""

    def source(name: str, shape: tuple[int, ...]) -> Array:
        if "*" in name:
            names = (name.replace("*", str(number)) for number in range(shape[0]))
            return jnp.stack([stored(each, shape[1:]) for each in names])
        if fusion := fusion_of(config, name):
            return stored(fusion.name, (fusion.all_rows, shape[1]))[fusion.rows]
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
        elif fusion := fusion_of(config, name):
            fused, rows, count = fusion
            joined.setdefault(fused, np.empty((count, x.shape[1]), x.dtype))[rows] = x
        else:
            yield name, x
    yield from joined.items()
