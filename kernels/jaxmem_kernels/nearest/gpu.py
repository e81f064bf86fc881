"""The search for a Hopper GPU, in Mosaic GPU. Each block takes a run of the keys' tiles.

Keys are the left side of a product, so that they are read as they lie, and a lane is a row.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmem_kernels.kernel import groups_of, padded
from jaxmem_kernels.nearest.lanes import Kept, best_places, insert
from jaxmem_kernels.tensor_cores import PIECES, SIDE, multiply, registers, shared_tile, swizzled

_MOST_BLOCKS = 128  # about one for each multiprocessor
_MOST_KEPT = 4  # each takes two tiles of shared memory
_LEAST_TILES = 4  # of a block, which would otherwise write more than it was spared


def _kernel(*refs: Any, best: Any, tiles: Any, staged: Any, spare: Any, arrived: Any) -> None:
    group, block, column = map(jax.lax.axis_index, ("group", "block", "column"))
    keys, queries, bias, *kept = (ref.at[group if ref.shape[0] > 1 else 0] for ref in refs)
    mine, count = pl.ds(column * SIDE, SIDE), keys.shape[0] // SIDE
    each = pl.cdiv(count, kept[0].shape[0])

    def filled(value: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full((SIDE, SIDE), value, jnp.float32), plgpu.Layout.WGMMA)

    def held(rank: int) -> Kept:
        return registers(best[rank]), registers(tiles[rank])

    for rank in range(len(best)):
        best[rank][...], tiles[rank][...] = filled(-jnp.inf), filled(0)

    @pl.loop(block * each, jnp.minimum((block + 1) * each, count))
    def _score(tile: Any) -> None:
        def products(total: Any) -> jax.Array:
            indices = (lambda n: (tile, n)), (lambda n: (n, column))
            plgpu.emit_pipeline(
                lambda _, one, other: multiply(total, one, other, spare),
                grid=(keys.shape[1] // SIDE,),
                in_specs=[
                    plgpu.BlockSpec((SIDE, SIDE), index, transforms=swizzled(ref.dtype))
                    for ref, index in zip((keys, queries), indices, strict=True)
                ],
            )(keys, queries)
            return total[...]

        plgpu.commit_smem()  # the last tile's bias was read before this one's is copied in
        plgpu.copy_gmem_to_smem(bias.at[pl.ds(tile * SIDE, SIDE), mine], staged, arrived)
        scores = pl.run_scoped(products, plgpu.ACC((SIDE, SIDE), jnp.float32))
        plgpu.barrier_wait(arrived)
        new = scores + registers(staged), filled(tile)  # float32 counts exactly to 2²⁴ tiles
        for rank in reversed(range(len(best))):
            above = held(rank - 1) if rank else None
            best[rank][...], tiles[rank][...] = insert(new, above, held(rank))

    plgpu.commit_smem()
    for ranks, out in zip((best, tiles), kept, strict=True):
        for rank, ref in enumerate(ranks):
            plgpu.copy_smem_to_gmem(ref, out.at[block, rank, :, mine])
    plgpu.wait_smem_to_gmem(0)


def nearest(
    queries: jax.Array, keys: jax.Array, bias: jax.Array, k: int, interpret: Any
) -> jax.Array:
    if k > _MOST_KEPT:
        raise ValueError(f"The GPU's kernel keeps up to {_MOST_KEPT} keys, not {k}.")
    rows, slots = bias.shape[1:]
    bias = jnp.pad(bias.mT, [(0, 0), (0, -slots % SIDE), (0, 0)], constant_values=-jnp.inf)
    keys, queries, bias = (padded(x, SIDE, SIDE) for x in (keys, queries.mT, bias))
    blocks = min(pl.cdiv(keys.shape[1], SIDE * _LEAST_TILES), _MOST_BLOCKS)
    shape = groups_of(queries, keys, bias), blocks, k, SIDE, queries.shape[2]

    kept = plgpu.kernel(
        _kernel,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32)] * 2,
        scratch_types={
            "best": [shared_tile()] * k,
            "tiles": [shared_tile()] * k,
            "staged": shared_tile(),
            "spare": [shared_tile(jnp.bfloat16)] * PIECES,
            "arrived": plgpu.Barrier(),
        },
        grid=(shape[0], blocks, shape[4] // SIDE),
        grid_names=("group", "block", "column"),
        interpret=interpret,
    )(keys, queries, bias)
    best, tiles = (jnp.moveaxis(jax.lax.collapse(x[..., :rows], 1, 3), -1, 1) for x in kept)
    return best_places(best, tiles, k)
