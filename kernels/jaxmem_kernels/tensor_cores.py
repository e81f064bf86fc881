"""Products of tiles on a Hopper GPU's tensor cores, at float32's precision."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

SIDE = 64  # the rows of one `wgmma`, and 128 bytes of bfloat16
PIECES = 3  # of 8 bits each, for float32's 24


def _pieces(x: jax.Array) -> list[jax.Array]:
    """Bfloat16 arrays that add up to `x`, largest first: tensor cores have no full float32."""
    pieces = [x.astype(jnp.bfloat16)]
    while x.dtype != jnp.bfloat16 and len(pieces) < PIECES:
        x -= pieces[-1].astype(x.dtype)
        pieces.append(x.astype(jnp.bfloat16))
    return pieces


def swizzled(dtype: Any) -> tuple[Any, ...]:
    """The layout in shared memory that tensor cores read without bank conflicts."""
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)


def shared_tile(dtype: Any = jnp.float32, columns: int = SIDE) -> Any:
    return plgpu.SMEM((SIDE, columns), dtype, transforms=swizzled(dtype))


def registers(ref: Any) -> jax.Array:
    return plgpu.layout_cast(ref[...], plgpu.Layout.WGMMA)


def multiply(total: Any, left: Any, right: Any, spare: Sequence[Any]) -> None:
    """total += left·right, for two tiles in shared memory."""
    lefts = [left] if left.dtype == jnp.bfloat16 else _pieces(registers(left))
    rights = [right]
    if right.dtype != jnp.bfloat16:  # this side has to be in shared memory
        rights = list(spare)
        for ref, piece in zip(spare, _pieces(registers(right)), strict=True):
            ref[...] = piece
        plgpu.commit_smem()
    for order, piece in enumerate(lefts):
        for other in rights[: PIECES - order]:  # the other products are below float32's rounding
            plgpu.wgmma(total, piece, other)
    plgpu.wgmma_wait(0)
