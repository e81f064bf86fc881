"""The kernels for a TPU. Each is one launch, in which x·A never leaves the chip.

A TPU visits its grid in order, and fetches a block only when its index changes. So a kernel can
work in phases: an operand that a phase does not use keeps its index, and costs nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxmem_kernels.attention import splash_attention
from jaxmem_kernels.delta.reference import Steps
from jaxmem_kernels.delta.tpu import delta_rule
from jaxmem_kernels.kernel import Members, groups_of, padded
from jaxmem_kernels.nearest.tpu import nearest

_LANES, _SUBLANES = 128, 16  # a register's shape, for bfloat16
_MOST_VMEM = 48 * 2**20  # all that the largest tiles can use
_MOST_TOKENS = 512  # in a tile, so that its x·A at a rank of 2,048 leaves room for the blocks


def vmem_budget() -> int:
    """The bytes to ask for. A v4 has 16 MiB, a v5p 64, and a v5e or v6e 128."""
    if not pltpu.is_tpu_device():  # interpreted, or lowered for no generation in particular
        return _MOST_VMEM
    return min(pltpu.get_tpu_info().vmem_capacity_bytes * 7 // 8, _MOST_VMEM)


def _dot(left: jax.Array, right: jax.Array, over: int = 1) -> jax.Array:
    """`over` is the axis of `left` that is summed. Float32 is multiplied at full precision."""
    precision = "highest" if right.dtype == jnp.float32 else "default"
    return jax.lax.dot_general(
        left.astype(right.dtype),
        right,
        (((over,), (0,)), ((), ())),
        precision=precision,
        preferred_element_type=jnp.float32,
    )


def _wide(ref: Any) -> jax.Array:
    return ref[...].astype(jnp.float32)


def _project(
    members: Members | None, inputs: int, x: Any, w: Any, a: Any, b: Any, y: Any, xa: Any
) -> None:
    """The grid is (group, tokens, column, step), and `inputs` counts tiles.

    The first columns are tiles of x·A. Each later one is a tile of y, which takes a step for each
    tile of W's inputs, and then one for each tile of the rank.
    """
    tile, column, step = pl.program_id(1), pl.program_id(2), pl.program_id(3)
    ranks, rows, width = xa.shape
    shrinking = column < ranks

    @pl.when(shrinking & (step == 0))
    def _clear() -> None:
        xa[column] = jnp.zeros((rows, width), jnp.float32)

    @pl.when(shrinking & (step < inputs))
    def _shrink() -> None:
        part = _dot(x[...], _wide(a))
        if members:
            row, rank = (jax.lax.broadcasted_iota(jnp.int32, part.shape, axis) for axis in (0, 1))
            part = jnp.where(members.own(tile * rows + row, column * width + rank), part, 0)
        xa[column] += part

    @pl.when(~shrinking & (step == 0))
    def _begin() -> None:
        y[...] = jnp.zeros(y.shape, y.dtype)

    if w is not None:

        @pl.when(~shrinking & (step < inputs))
        def _base() -> None:
            y[...] += _dot(x[...], w[...])

    @pl.when(~shrinking & (step >= inputs))
    def _expand() -> None:
        y[...] += _dot(xa[step - inputs], _wide(b))


def _accumulate(inputs: int, b: Any, x: Any, a: Any, g: Any, total: Any, xa: Any) -> None:
    """The grid is (group, rank, tokens, step). A tile's rows of B stay on the chip throughout.

    A step takes a tile of inputs until x·A is whole, and then a tile of outputs.
    """
    tile, step, width = pl.program_id(2), pl.program_id(3), g.shape[1]

    @pl.when(step == 0)
    def _clear() -> None:
        xa[...] = jnp.zeros(xa.shape, xa.dtype)

    @pl.when(step < inputs)
    def _shrink() -> None:
        xa[...] += _dot(x[...], _wide(a))

    @pl.when(step >= inputs)
    def _add() -> None:
        whole = width == total.shape[1]
        columns = (
            slice(None) if whole else pl.ds(pl.multiple_of((step - inputs) * width, width), width)
        )

        @pl.when(tile == 0)
        def _begin() -> None:
            total[:, columns] = _wide(b)

        total[:, columns] += _dot(xa[...], _wide(g), over=0)


def _block(x: jax.Array, shape: tuple[int, int], index: Callable[..., Any]) -> pl.BlockSpec:
    """`index` may run out of range, where a phase has no use for `x`: it is held at the edge."""

    def held(group: Any, *rest: Any) -> tuple[Any, ...]:
        counts = (len(x), x.shape[1] // shape[0], x.shape[2] // shape[1])
        return tuple(
            jnp.clip(i, 0, n - 1) for i, n in zip((group, *index(*rest)), counts, strict=True)
        )

    return pl.BlockSpec((None, *shape), held)


@dataclass(frozen=True)
class Tpu:
    tile: int = 512
    """The longest side of a block, unless a width of up to twice this is best taken whole."""
    interpret: Any = False
    """For tests: True, or `pltpu.InterpretParams`."""

    def _side(self, size: int) -> int:
        """A side that divides `size` if it can, because padding W would copy it."""
        most = self.tile
        dividing = [side for side in range(_LANES, most + 1, _LANES) if size % side == 0]
        return max(dividing, default=size if size <= 2 * most else most)

    def _rows(self, tokens: int) -> int:
        tiles = pl.cdiv(tokens, min(self.tile, _MOST_TOKENS))
        return pl.cdiv(tokens, tiles * _SUBLANES) * _SUBLANES

    def _overflows(self, fetched: int, held: int) -> bool:
        """With so many numbers in blocks that are fetched, and in results and scratch space.

        A fetched block is there twice, for the next step too, and as much again in a product.
        """
        return self.tile > _LANES and 4 * (4 * fetched + held) > vmem_budget()

    def _call(self, kernel: Callable[..., None], shape: tuple[int, ...], **layout: Any) -> Any:
        order: Any = ("parallel", "parallel", "arbitrary", "arbitrary")
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(shape, jnp.float32),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=order, vmem_limit_bytes=vmem_budget()
            ),
            interpret=self.interpret,
            **layout,
        )

    def project(
        self, x: jax.Array, w: jax.Array | None, a: jax.Array, b: jax.Array, members: Members | None
    ) -> jax.Array:
        (_, tokens, width), (_, rank, outputs) = x.shape, b.shape
        t, k, n = self._rows(tokens), self._side(width), self._side(outputs)
        r = self._side(pl.cdiv(rank, _LANES) * _LANES)
        if self._overflows(k * (t + n + r) + r * n, t * (2 * n + rank + r)):
            return replace(self, tile=self.tile // 2).project(x, w, a, b, members)
        x, a, b = padded(x, t, k), padded(a, k, r), padded(b, r, n)
        w = None if w is None else padded(w, k, n)
        inputs, ranks = x.shape[2] // k, b.shape[1] // r
        shape = (groups_of(x, w, a, b), x.shape[1], b.shape[2])

        def of_x(tile: Any, column: Any, step: Any) -> Any:
            return tile, jnp.where(column < ranks, step, inputs) if w is None else step

        def of_w(tile: Any, column: Any, step: Any) -> Any:
            return jnp.where(column < ranks, 0, step), column - ranks

        def of_a(tile: Any, column: Any, step: Any) -> Any:
            return jnp.where(column < ranks, step, inputs), column

        def of_b(tile: Any, column: Any, step: Any) -> Any:
            return jnp.where(column < ranks, 0, step - inputs), column - ranks

        y = self._call(
            partial(_project, members, inputs),
            shape,
            grid=(shape[0], shape[1] // t, ranks + shape[2] // n, inputs + ranks),
            in_specs=[
                _block(x, (t, k), of_x),
                None if w is None else _block(w, (k, n), of_w),
                _block(a, (k, r), of_a),
                _block(b, (r, n), of_b),
            ],
            out_specs=pl.BlockSpec(
                (None, t, n), lambda g, tile, column, _: (g, tile, jnp.maximum(column - ranks, 0))
            ),
            scratch_shapes=[pltpu.VMEM((ranks, t, r), jnp.float32)],
            name="low_rank_projection",
        )(x, w, a, b)
        return y[:, :tokens, :outputs]

    def accumulate(self, b: jax.Array, x: jax.Array, a: jax.Array, g: jax.Array) -> jax.Array:
        (_, tokens, width), (_, rank, outputs) = x.shape, b.shape
        t, k, n, r = self._rows(tokens), self._side(width), self._side(outputs), _LANES
        if self._overflows((t + r) * (k + n), r * (2 * outputs + t)):
            return replace(self, tile=self.tile // 2).accumulate(b, x, a, g)
        b, x, a, g = padded(b, r, n), padded(x, t, k), padded(a, k, r), padded(g, t, n)
        inputs, columns = x.shape[2] // k, b.shape[2] // n
        shape = (groups_of(b, x, a, g), *b.shape[1:])

        def of_b(row: Any, tile: Any, step: Any) -> Any:
            return row, jnp.where(tile == 0, step - inputs, columns)

        total = self._call(
            partial(_accumulate, inputs),
            shape,
            grid=(shape[0], shape[1] // r, x.shape[1] // t, inputs + columns),
            in_specs=[
                _block(b, (r, n), of_b),
                _block(x, (t, k), lambda row, tile, step: (tile, step)),
                _block(a, (k, r), lambda row, tile, step: (step, row)),
                _block(g, (t, n), lambda row, tile, step: (tile, step - inputs)),
            ],
            out_specs=pl.BlockSpec((None, r, shape[2]), lambda group, row, *_: (group, row, 0)),
            scratch_shapes=[pltpu.VMEM((t, r), jnp.float32)],
            name="low_rank_update",
        )(b, x, a, g)
        return total[:, :rank, :outputs]

    def delta_rule(
        self, steps: Steps, state: jax.Array, erase: bool
    ) -> tuple[jax.Array, jax.Array]:
        return delta_rule(steps, state, erase, self.interpret)

    def nearest(self, queries: jax.Array, keys: jax.Array, bias: jax.Array, k: int) -> jax.Array:
        return nearest(queries, keys, bias, k, self.interpret)

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None
    ) -> jax.Array:
        return splash_attention(queries, keys, values, window, self.interpret)
