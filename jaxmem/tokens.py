"""Token sequences of varying length, in arrays of fixed shape."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


class Tokens(NamedTuple):
    """Token ids, and which of them are real.

    Padding is known by position alone, never by id, and may sit anywhere in a row. So joining two
    sequences on the device is a concatenation, and dropping tokens is a change of mask.
    """

    ids: Int[Array, "*rows time"]
    mask: Bool[Array, "*rows time"]

    @classmethod
    def of(cls, ids: Sequence[int], width: int | None = None) -> "Tokens":
        """One sequence, padded on the right to `width`."""
        batch = cls.batch([ids], width)
        return cls(batch.ids[0], batch.mask[0])

    @classmethod
    def batch(cls, rows: Sequence[Sequence[int]], width: int | None = None) -> "Tokens":
        """Several sequences, padded on the right to `width` or to the longest."""
        ids, mask = padded(rows, width)
        return cls(jnp.asarray(ids), jnp.asarray(mask))

    @classmethod
    def empty(cls, *shape: int) -> "Tokens":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool))

    @property
    def width(self) -> int:
        return self.ids.shape[-1]

    @property
    def length(self) -> Int[Array, "*rows"]:
        return self.mask.sum(-1, dtype=jnp.int32)

    def where(self, keep: Bool[Array, "*rows"]) -> "Tokens":
        """Empties the rows that `keep` leaves out."""
        return Tokens(self.ids, self.mask & keep[..., None])

    def flatten(self) -> "Tokens":
        """All rows, one after another."""
        return Tokens(self.ids.reshape(-1), self.mask.reshape(-1))

    def pack(self, width: int | None = None) -> "Tokens":
        """Moves each row's real tokens to its front, zeroes the rest, and keeps `width` columns."""
        order = jnp.argsort(~self.mask, axis=-1, stable=True)[..., :width]
        mask = jnp.take_along_axis(self.mask, order, -1)
        return Tokens(jnp.take_along_axis(self.ids, order, -1) * mask, mask)

    def to_lists(self) -> list[list[int]]:
        """Each row's real ids, on the host. Leading axes are flattened."""
        ids, mask = np.asarray(self.ids), np.asarray(self.mask)
        return [ids[row][mask[row]].tolist() for row in np.ndindex(ids.shape[:-1])]


def padded(rows: Sequence[Sequence[int]], width: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask of `Tokens.batch`, on the host."""
    lengths = np.array([len(row) for row in rows], np.int32)
    longest = int(lengths.max(initial=0))
    width = longest if width is None else width
    if longest > width:
        raise ValueError(f"A row of {longest} tokens does not fit a width of {width}.")
    mask = np.arange(width) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = [token for row in rows for token in row]
    return ids, mask


def join(*parts: Tokens) -> Tokens:
    """Concatenates along time. A single sequence is repeated for every row of the other parts."""
    rows = jnp.broadcast_shapes(*(part.ids.shape[:-1] for part in parts))

    def concatenate(arrays: Sequence[Array]) -> Array:
        return jnp.concatenate([jnp.broadcast_to(x, (*rows, x.shape[-1])) for x in arrays], -1)

    return Tokens(concatenate([p.ids for p in parts]), concatenate([p.mask for p in parts]))
