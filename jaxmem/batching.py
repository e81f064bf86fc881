"""Batched maps and conditional execution over the rows of a pytree, inside `jit`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

X = TypeVar("X")
Y = TypeVar("Y")
_lockstep_axis = jax.make_user_context(None)


def take(rows: X, index: ArrayLike | slice | None) -> X:
    """Indexes the first axis of every array."""
    return jax.tree.map(lambda x: x[index], rows)


def select(condition: Bool[Array, ""], if_true: X, if_false: X) -> X:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), if_true, if_false)


def map_rows(f: Callable[..., Y], *arguments: Any) -> Y:
    """`vmap`, but one row goes without it, so that a `cond` can still skip its padding."""
    if len(jax.tree.leaves(arguments)[0]) == 1:
        return take(f(*take(arguments, 0)), None)
    return jax.vmap(f)(*arguments)


def in_batches(rows: X, size: int) -> X:
    """[rows, ...] to [batches, size, ...]. The last batch is filled with zeros (empty rows)."""

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        return rearrange(padded, "(batches size) ... -> batches size ...", size=size)

    return jax.tree.map(split, rows)


@jax.custom_batching.custom_vmap
def in_any(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag, and under `vmap` whether any member has it."""
    return flag


@in_any.def_vmap
def _any_member(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any(flags.any()), False


def in_lockstep(axis: str) -> AbstractContextManager[Any]:
    """While this is traced, the devices along a mesh's axis all run what any of them needs to.

    One that skipped a collective would leave the others waiting for it.
    """
    return _lockstep_axis(axis)


def run_or(needed: Bool[Array, ""], f: Callable[[], Y], otherwise: Y) -> Y:
    """Runs `f()` if it is needed. If not, it skips `f` and gives `otherwise`.

    Under `vmap`, `f` runs for all members if any needs it, so it must be finite on padding. A
    plain `cond` on a member's own flag would copy all that `f` uses, θ₀ too, for every member.
    """
    by_any = in_any(needed)
    if axis := _lockstep_axis.value:
        by_any = jax.lax.psum(by_any.astype(jnp.int32), axis) > 0
    return select(needed, jax.lax.cond(by_any, f, lambda: otherwise), otherwise)


def run_if(needed: Bool[Array, ""], f: Callable[[X], Y], x: X) -> Y:
    """`run_or`, with zeros of the result's shape where it is not needed."""
    f = jax.jit(f)  # so that asking for its shape and calling it share one trace
    return run_or(needed, lambda: f(x), jax.tree.map(jnp.zeros_like, jax.eval_shape(f, x)))


def map_batches(f: Callable[[X], Y], rows: X, used: Bool[Array, "rows"], size: int) -> Y:
    """Applies `f` to `size` rows at a time, in the backward pass too.

    A batch with no used row is skipped and gives zeros.
    """
    if size >= len(used):
        return run_if(used.any(), f, rows)
    one = jax.checkpoint(lambda batch: run_if(batch[0].any(), f, batch[1]), prevent_cse=False)
    results = jax.lax.map(one, in_batches((used, rows), size))
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[: len(used)], results)


def stack_padded(trees: Sequence[X], fill: float = 0) -> X:
    """Stacks on the host. Each array is first filled up to the shape of the largest."""

    def stack(*arrays: np.ndarray) -> np.ndarray:
        shape = map(max, zip(*(x.shape for x in arrays), strict=True))
        stacked = np.full((len(arrays), *shape), fill, arrays[0].dtype)
        for number, x in enumerate(arrays):
            stacked[number, ...][tuple(slice(n) for n in x.shape)] = x
        return stacked

    return jax.tree.map(stack, *trees)


def bucket(size: int, smallest: int = 16) -> int:
    """Rounds up to 16, 24, 32, 48, 64, 96, ..., so that few shapes are ever compiled."""
    power = smallest
    while power < size:
        power *= 2
    three_quarters = power * 3 // 4
    return three_quarters if three_quarters >= max(size, smallest) else power
