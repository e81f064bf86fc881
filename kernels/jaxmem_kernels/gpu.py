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

from jaxmem_kernels.attention import dot_product_attention
from jaxmem_kernels.delta.gpu import delta_rule
from jaxmem_kernels.delta.reference import Steps
from jaxmem_kernels.kernel import Members, groups_of, padded
from jaxmem_kernels.nearest.gpu import nearest
from jaxmem_kernels.tensor_cores import PIECES, SIDE, multiply, registers, shared_tile, swizzled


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
        width = self.tile if columns % self.tile == 0 else SIDE
        operands = [padded(x, SIDE, SIDE) for term in terms for x in term]
        operands += [] if start is None else [padded(start.astype(jnp.float32), SIDE, SIDE)]
        shape = (groups_of(*operands), operands[0].shape[1], operands[1].shape[2])

        def kernel(*refs: Any, staged: Any, spare: Any, arrived: Any) -> None:
            group, row, column = map(jax.lax.axis_index, ("group", "row", "column"))
            *given, out = (ref.at[group if ref.shape[0] > 1 else 0] for ref in refs)
            mine = pl.ds(row * SIDE, SIDE), pl.ds(column * width, width)

            def products(total: Any) -> jax.Array:
                for left, right in zip(given[::2], given[1::2], strict=False):
                    plgpu.emit_pipeline(
                        lambda _, one, other: multiply(total, one, other, spare),
                        grid=(left.shape[1] // SIDE,),
                        in_specs=[
                            plgpu.BlockSpec(
                                (SIDE, SIDE), lambda k: (row, k), transforms=swizzled(left.dtype)
                            ),
                            plgpu.BlockSpec(
                                (SIDE, width),
                                lambda k: (k, column),
                                transforms=swizzled(right.dtype),
                            ),
                        ],
                        max_concurrent_steps=self.stages,
                    )(left, right)
                return total[...]

            if start is not None:
                plgpu.copy_gmem_to_smem(given[-1].at[mine], staged, arrived)
            result = pl.run_scoped(products, plgpu.ACC((SIDE, width), jnp.float32))
            if start is not None:
                plgpu.barrier_wait(arrived)
                result += registers(staged)
            staged[...] = result
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, out.at[mine])
            plgpu.wait_smem_to_gmem(0)

        total = plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
            scratch_types={
                "staged": shared_tile(jnp.float32, width),
                "spare": [shared_tile(jnp.bfloat16, width)] * PIECES,
                "arrived": plgpu.Barrier(),
            },
            grid=(shape[0], shape[1] // SIDE, shape[2] // width),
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

    def delta_rule(
        self, steps: Steps, state: jax.Array, erase: bool
    ) -> tuple[jax.Array, jax.Array]:
        return delta_rule(steps, state, erase, self.interpret)

    def nearest(self, queries: jax.Array, keys: jax.Array, bias: jax.Array, k: int) -> jax.Array:
        return nearest(queries, keys, bias, k, self.interpret)

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None
    ) -> jax.Array:
        return dot_product_attention(
            queries, keys, values, window, "xla" if self.interpret else "cudnn"
        )
