"""Working through the rows of a pytree a batch at a time, inside `jit`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

X = TypeVar("X")
Y = TypeVar("Y")


def take(rows: X, index: ArrayLike | slice | None) -> X:
    """Indexes the first axis of every array."""
    return jax.tree.map(lambda x: x[index], rows)


def select(condition: Bool[Array, ""], if_true: X, if_false: X) -> X:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), if_true, if_false)


def in_batches(rows: X, size: int) -> X:
    """[rows, ...] to [batches, size, ...]. The last batch is filled with zeros (empty rows)."""

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        return rearrange(padded, "(batches size) ... -> batches size ...", size=size)

    return jax.tree.map(split, rows)


def run_if(needed: Bool[Array, ""], f: Callable[[X], Y], x: X) -> Y:
    """`f(x)` if it is needed, and zeros of the same shape at no cost if not.

    Under `vmap` the result is the same, but `f` always runs.
    """
    f = jax.jit(f)  # so that asking for its shape and calling it share one trace
    shapes = jax.eval_shape(f, x)
    return jax.lax.cond(needed, f, lambda _: jax.tree.map(jnp.zeros_like, shapes), x)


def map_batches(f: Callable[[X], Y], rows: X, used: Bool[Array, "rows"], size: int) -> Y:
    """Applies `f` to `size` rows at a time. A batch with no used row is skipped and gives zeros."""
    size = min(size, len(used))
    batches = in_batches((used, rows), size)
    results = jax.lax.map(lambda batch: run_if(batch[0].any(), f, batch[1]), batches)
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[: len(used)], results)


def bucket(size: int, smallest: int = 16) -> int:
    """Rounds up to 16, 24, 32, 48, 64, 96, ..., so that few shapes are ever compiled."""
    power = smallest
    while power < size:
        power *= 2
    three_quarters = power * 3 // 4
    return three_quarters if three_quarters >= max(size, smallest) else power
