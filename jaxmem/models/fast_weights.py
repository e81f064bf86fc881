"""Δ: low-rank changes to some of a decoder's projections, or the slots that a gate opened."""

from typing import NamedTuple

from jaxtyping import Array, Float

from jaxmem.errors import require
from jaxmem.models.slots import OpenSlots


class Site(NamedTuple):
    """One weight matrix of the decoder."""

    layer: int
    """Counted from 0, at the embedding."""
    projection: str
    """One of q, k, v, o, gate, up and down."""


class LowRank(NamedTuple):
    """The change a·b to a matrix that inputs multiply from the left: y = x·W + (x·a)·b."""

    a: Float[Array, "inputs rank"]
    b: Float[Array, "rank outputs"]


FastWeights = dict[Site, LowRank]
"""One episode's Δ. The empty dictionary is no change; `vmap` gives each episode its own."""

Delta = FastWeights | OpenSlots
"""Δ as a forward pass takes it."""


def in_layers(delta: Delta) -> FastWeights:
    """The part of Δ that changes the layers, and so their caches."""
    require(
        isinstance(delta, dict | OpenSlots),
        "A gated Δ needs each row's question. Pass jaxmem.open_gate(model, Δ, questions).",
    )
    return delta if isinstance(delta, dict) else {}
