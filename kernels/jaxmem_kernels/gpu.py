"""The kernels for a Hopper GPU, in Mosaic GPU. They need jax 0.11.2 or later.

A GPU's blocks run side by side, and cannot hand x·A to each other. So each operation is two
launches of one kernel, a sum of products: the first gives the small x·A, and the second the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmem_kernels.kernel import Members, groups_of, padded

_SIDE = 64  # the rows of one `wgmma`, and 128 bytes of bfloat16
_PIECES = 3  # of 8 bits each, for float32's 24


def _pieces(x: jax.Array) -> list[jax.Array]:
    """Bfloat16 arrays that add up to `x`, largest first: tensor cores have no full float32."""
    pieces = [x.astype(jnp.bfloat16)]
    while x.dtype != jnp.bfloat16 and len(pieces) < _PIECES:
        x -= pieces[-1].astype(x.dtype)
        pieces.append(x.astype(jnp.bfloat16))
    return pieces


def _swizzled(dtype: Any) -> tuple[Any, ...]:
    """The layout in shared memory that tensor cores read without bank conflicts."""
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)


def _registers(ref: Any) -> jax.Array:
    return plgpu.layout_cast(ref[...], plgpu.Layout.WGMMA)


def _multiply(total: Any, left: Any, right: Any, spare: Sequence[Any]) -> None:
    """total += left·right, for two tiles in shared memory."""
    lefts = [left] if left.dtype == jnp.bfloat16 else _pieces(_registers(left))
    rights = [right]
    if right.dtype != jnp.bfloat16:  # this side has to be in shared memory
        rights = list(spare)
        for ref, piece in zip(spare, _pieces(_registers(right)), strict=True):
            ref[...] = piece
        plgpu.commit_smem()
    for order, piece in enumerate(lefts):
        for other in rights[: _PIECES - order]:  # the other products are below float32's rounding
            plgpu.wgmma(total, piece, other)
    plgpu.wgmma_wait(0)


@dataclass(frozen=True)
class Gpu:
    tile: int = 128
    """The most columns that a block computes: 64 or 128."""
    stages: int = 2
    """Tiles that are fetched ahead."""
    interpret: Any = None
    """For tests: `plgpu.InterpretGPUParams`."""

    def _sum_of_products(
        self, terms: Sequence[tuple[jax.Array, jax.Array]], start: jax.Array | None = None
    ) -> jax.Array:
        """start + Σ left·right"""
        rows, columns = terms[0][0].shape[1], terms[0][1].shape[2]
        width = self.tile if columns % self.tile == 0 else _SIDE
        operands = [padded(x, _SIDE, _SIDE) for term in terms for x in term]
        operands += [] if start is None else [padded(start.astype(jnp.float32), _SIDE, _SIDE)]
        shape = (groups_of(*operands), operands[0].shape[1], operands[1].shape[2])

        def kernel(*refs: Any, staged: Any, spare: Any, arrived: Any) -> None:
            group, row, column = map(jax.lax.axis_index, ("group", "row", "column"))
            *given, out = (ref.at[group if ref.shape[0] > 1 else 0] for ref in refs)
            mine = pl.ds(row * _SIDE, _SIDE), pl.ds(column * width, width)

            def products(total: Any) -> jax.Array:
                for left, right in zip(given[::2], given[1::2], strict=False):
                    plgpu.emit_pipeline(
                        lambda _, one, other: _multiply(total, one, other, spare),
                        grid=(left.shape[1] // _SIDE,),
                        in_specs=[
                            plgpu.BlockSpec(
                                (_SIDE, _SIDE), lambda k: (row, k), transforms=_swizzled(left.dtype)
                            ),
                            plgpu.BlockSpec(
                                (_SIDE, width),
                                lambda k: (k, column),
                                transforms=_swizzled(right.dtype),
                            ),
                        ],
                        max_concurrent_steps=self.stages,
                    )(left, right)
                return total[...]

            if start is not None:
                plgpu.copy_gmem_to_smem(given[-1].at[mine], staged, arrived)
            result = pl.run_scoped(products, plgpu.ACC((_SIDE, width), jnp.float32))
            if start is not None:
                plgpu.barrier_wait(arrived)
                result += _registers(staged)
            staged[...] = result
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, out.at[mine])
            plgpu.wait_smem_to_gmem(0)

        def tile(dtype: Any) -> Any:
            return plgpu.SMEM((_SIDE, width), dtype, transforms=_swizzled(dtype))

        total = plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
            scratch_types={
                "staged": tile(jnp.float32),
                "spare": [tile(jnp.bfloat16)] * _PIECES,
                "arrived": plgpu.Barrier(),
            },
            grid=(shape[0], shape[1] // _SIDE, shape[2] // width),
            grid_names=("group", "row", "column"),
            interpret=self.interpret,
        )(*operands)
        return total[:, :rows, :columns]

    def project(
        self, x: jax.Array, w: jax.Array | None, a: jax.Array, b: jax.Array, members: Members | None
    ) -> jax.Array:
        xa = self._sum_of_products([(x, a)])
        if members:
            xa = jnp.where(members.own(*jnp.indices(xa.shape[1:], jnp.int32)), xa, 0)
        return self._sum_of_products([(xa, b)] if w is None else [(xa, b), (x.astype(w.dtype), w)])

    def accumulate(self, b: jax.Array, x: jax.Array, a: jax.Array, g: jax.Array) -> jax.Array:
        return self._sum_of_products([(self._sum_of_products([(x, a)]).mT, g)], b)
