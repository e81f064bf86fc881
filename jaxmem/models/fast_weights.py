"""Δ: low-rank changes to some of a decoder's projections."""

from typing import NamedTuple

from jaxtyping import Array, Float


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
