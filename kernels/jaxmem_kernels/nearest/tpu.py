"""The search for a TPU: one launch, which reads each key once and writes out no tile's scores."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxmem_kernels.kernel import groups_of, padded
from jaxmem_kernels.nearest.lanes import best_places, insert

_LANES, _SUBLANES, _MOST_ROWS = 128, 8, 64


def _kernel(queries: Any, keys: Any, bias: Any, best: Any, tiles: Any) -> None:
    """The grid is (group, rows, tile). `best` and `tiles` stay on the chip until the last tile."""
    tile = pl.program_id(2)

    @pl.when(tile == 0)
    def _begin() -> None:
        best[...] = jnp.full(best.shape, -jnp.inf, best.dtype)
        tiles[...] = jnp.zeros(tiles.shape, tiles.dtype)

    left, right = (ref[...].astype(jnp.float32) for ref in (queries, keys))
    scores = jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())), "highest") + bias[...]
    new = scores, jnp.full(scores.shape, tile)
    for rank in reversed(range(best.shape[0])):
        above = (best[rank - 1], tiles[rank - 1]) if rank else None
        best[rank], tiles[rank] = insert(new, above, (best[rank], tiles[rank]))


def nearest(
    queries: jax.Array, keys: jax.Array, bias: jax.Array, k: int, interpret: Any
) -> jax.Array:
    (_, rows, width), slots = queries.shape, keys.shape[1]
    size = min(pl.cdiv(rows, _SUBLANES) * _SUBLANES, _MOST_ROWS)
    # The keys are not padded, which would copy them. What lies past their end gets a bias of −∞.
    bias = jnp.pad(bias, [(0, 0), (0, 0), (0, -slots % _LANES)], constant_values=-jnp.inf)
    queries, bias = padded(queries, size, 1), padded(bias, size, 1)
    shape = groups_of(queries, keys, bias), k, queries.shape[1], _LANES

    def block(x: jax.Array, sides: tuple[int, int], index: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *sides), lambda group, *at: (group * (len(x) > 1), *index(*at)))

    kept = pl.BlockSpec((None, k, size, _LANES), lambda group, row, _: (group, 0, row, 0))
    best, tiles = pl.pallas_call(
        _kernel,
        [jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.float32, jnp.int32)],
        grid=(shape[0], shape[2] // size, bias.shape[2] // _LANES),
        in_specs=[
            block(queries, (size, width), lambda row, _: (row, 0)),
            block(keys, (_LANES, width), lambda _, tile: (tile, 0)),
            block(bias, (size, _LANES), lambda row, tile: (row, tile)),
        ],
        out_specs=[kept, kept],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="nearest_keys",
    )(queries, keys, bias)
    return best_places(best.swapaxes(1, 2), tiles.swapaxes(1, 2), k)[:, :rows]
