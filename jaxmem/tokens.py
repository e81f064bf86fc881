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
        """Pads one sequence on the right.

        Args:
            ids: token ids.
            width: the padded length. The default adds no padding.

        Returns:
            Tokens of shape [width].
        """
        batch = cls.batch([ids], width)
        return cls(batch.ids[0], batch.mask[0])

    @classmethod
    def batch(cls, rows: Sequence[Sequence[int]], width: int | None = None) -> "Tokens":
        """Pads several sequences on the right.

        Args:
            rows: each sequence's token ids.
            width: the padded length. The default is the longest row's.

        Returns:
            Tokens of shape [rows, width].

        Raises:
            ValueError: if a row is longer than `width`.
        """
        ids, mask = padded(rows, width)
        return cls(jnp.asarray(ids), jnp.asarray(mask))

    @classmethod
    def empty(cls, *shape: int) -> "Tokens":
        """Makes tokens that are all padding.

        Args:
            *shape: the sizes of the axes, with time last.

        Returns:
            Tokens of that shape, with ids of 0 and a false mask.
        """
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool))

    @property
    def width(self) -> int:
        """The size of the time axis, padding included."""
        return self.ids.shape[-1]

    @property
    def length(self) -> Int[Array, "*rows"]:
        """The number of real tokens in each row."""
        return self.mask.sum(-1, dtype=jnp.int32)

    def where(self, keep: Bool[Array, "*rows"]) -> "Tokens":
        """Masks out whole rows.

        Args:
            keep: true for each row to keep, [*rows].

        Returns:
            Tokens of the same shape, in which the other rows are all padding.
        """
        return Tokens(self.ids, self.mask & keep[..., None])

    def flatten(self) -> "Tokens":
        """Concatenates all rows, padding included.

        Returns:
            Tokens of shape [rows · time].
        """
        return Tokens(self.ids.reshape(-1), self.mask.reshape(-1))

    def pack(self, width: int | None = None) -> "Tokens":
        """Moves each row's real tokens to its front, and zeroes the rest.

        Args:
            width: the most columns to keep. The default keeps all.

        Returns:
            Tokens of shape [*rows, min(width, time)].
        """
        order = jnp.argsort(~self.mask, axis=-1, stable=True)[..., :width]
        mask = jnp.take_along_axis(self.mask, order, -1)
        return Tokens(jnp.take_along_axis(self.ids, order, -1) * mask, mask)

    def to_lists(self) -> list[list[int]]:
        """Copies the real ids to the host.

        Returns:
            A list of ids for each row. Leading axes are flattened.
        """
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
