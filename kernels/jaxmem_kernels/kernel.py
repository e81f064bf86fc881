"""What a platform's kernels provide, and the padding that they share.

Every array has a leading axis of groups. One of length 1 is shared by all groups.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxmem_kernels.delta.reference import Steps


class Members(NamedTuple):
    """Short episodes run as one group, so that they read W once between them.

    Their tokens are stacked and their ranks set side by side. x·A is then right in its diagonal
    blocks of `tokens` by `rank`, and a kernel zeroes the others.
    """

    tokens: int
    rank: int

    def own(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        # `lax.div`, because `//` adds a correction for signs that an index does not need.
        return jax.lax.div(rows, jnp.int32(self.tokens)) == jax.lax.div(
            columns, jnp.int32(self.rank)
        )


class Kernels(Protocol):
    """A hashable value. Sums are float32."""

    def project(
        self, x: jax.Array, w: jax.Array | None, a: jax.Array, b: jax.Array, members: Members | None
    ) -> jax.Array:
        """x·W + (x·A)·B, or the second term alone."""

    def accumulate(self, b: jax.Array, x: jax.Array, a: jax.Array, g: jax.Array) -> jax.Array:
        """B + (x·A)ᵀ·g"""

    def delta_rule(
        self, steps: Steps, state: jax.Array, erase: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The outputs and the last state. These have heads, and no groups."""

    def nearest(self, queries: jax.Array, keys: jax.Array, bias: jax.Array, k: int) -> jax.Array:
        """The places of each row's k largest of queries·keysᵀ + bias."""

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None
    ) -> jax.Array:
        """See `attention.py`. It has rows, and no groups, and keeps its operands' type."""


def padded(x: jax.Array, rows: int, columns: int) -> jax.Array:
    """With zeros, to whole tiles of that shape in the last two axes."""
    tiled = [(0, -x.shape[-2] % rows), (0, -x.shape[-1] % columns)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + tiled)


def groups_of(*arrays: jax.Array | None) -> int:
    return max(len(x) for x in arrays if x is not None)
