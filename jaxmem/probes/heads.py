"""Joint Rank-Norm Pruning (arXiv 2602.02195): scoring heads, and cutting some out."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Array, Float

from jaxmem.errors import require
from jaxmem.models.config import DeltaNetConfig
from jaxmem.models.decoder import Decoder

Head = tuple[int, int]
"""A layer, and the number of a value head in it."""


def joint_scores(
    ranks: Float[np.ndarray, "heads"], norms: Float[np.ndarray, "heads"], most: int, alpha: float
) -> Float[np.ndarray, "heads"]:
    """α rank / d + (1 − α) norm / the largest norm"""
    return alpha * ranks / most + (1 - alpha) * norms / (norms.max() or 1)


def choose_heads(in_order: Sequence[Head], fraction: float, per_layer: bool) -> list[Head]:
    """The first that make up `fraction` of all heads, or of each layer's. A layer keeps one."""
    sizes = Counter(layer for layer, _ in in_order)
    room = {
        layer: min(round(fraction * n) if per_layer else n, n - 1) for layer, n in sizes.items()
    }
    count = sum(room.values()) if per_layer else round(fraction * len(in_order))
    most = len(in_order) - len(sizes)
    require(
        0 < count <= most,
        f"A fraction of {fraction} is {count} of the {len(in_order)} heads. It must be at least "
        f"one, and at most {most}, since each layer keeps a head.",
    )
    chosen: list[Head] = []
    for layer, head in in_order:
        if room[layer] and len(chosen) < count:
            room[layer] -= 1
            chosen.append((layer, head))
    return sorted(chosen)


def _spans(heads: Sequence[int], width: int) -> np.ndarray:
    return (np.array(heads)[:, None] * width + np.arange(width)).ravel()


def _sliced(name: str, x: Array, net: DeltaNetConfig, layer: int, kept: list[int]) -> Array:
    old = net.key_heads[layer]
    keys = _spans(sorted({old[head] for head in kept}), net.key_width)
    values, all_keys = _spans(kept, net.value_width), len(set(old)) * net.key_width
    match name.removesuffix(".weight"):
        case "in_proj_qkv" | "conv1d":
            return x[np.concatenate([keys, all_keys + keys, 2 * all_keys + values])]
        case "in_proj_z":
            return x[values]
        case "out_proj":
            return x[:, values]
        case "norm":  # all heads share it
            return x
    return x[np.array(kept)]


def without_heads(model: Decoder, removed: Collection[Head]) -> Decoder:
    """A smaller model. A key head goes when the last value head that reads it does."""
    net = model.config.delta_net
    assert net is not None, "The model has no linear-attention layer."
    kept = [
        [head for head in range(len(heads)) if (layer, head) not in removed]
        for layer, heads in enumerate(net.key_heads)
    ]
    key_heads = tuple(
        tuple(np.unique(np.take(old, left), return_inverse=True)[1].tolist()) if old else ()
        for old, left in zip(net.key_heads, kept, strict=True)
    )
    tensors = dict(model.tensors())

    def source(name: str, shape: tuple[int, ...]) -> Array:
        place, _, part = name.partition(".linear_attn.")
        if not part:
            return tensors[name]
        layer = int(place.rpartition(".")[2])
        return _sliced(part, tensors[name], net, layer, kept[layer])

    smaller = replace(net, key_heads=key_heads, fused=False, pruned=True)
    by_output = any(x.params.delta_net and x.params.delta_net.out.by_output for x in model.runs)
    return Decoder(replace(model.config, delta_net=smaller), source, scan_layers=not by_output)
