"""Fused causal attention, which keeps its scores on the chip: cuDNN's, and splash attention.

Queries are [rows, heads, time, width] and already scaled. Keys and values may have fewer heads.
A token sees the last `window` tokens, itself included, or with None all up to itself.
So no token sees the padding that fills the last block.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax

from jaxmem_kernels.choice import CUDNN, Implementation, kernels_for
from jaxmem_kernels.kernel import padded

Attention = Callable[[jax.Array, jax.Array, jax.Array, int | None], jax.Array]
_BLOCK, _LANES = 512, 128


def fused_attention(implementation: Implementation) -> Attention | None:
    """None for XLA, which has no fused form."""
    if implementation == CUDNN:
        return dot_product_attention
    kernels = kernels_for(implementation)
    return None if kernels is None else kernels.attend


def dot_product_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    window: int | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """cuDNN needs bfloat16, and an A100 or any later card."""
    mixed = jax.nn.dot_product_attention(
        *(padded(x, _LANES, 1).swapaxes(1, 2) for x in (queries, keys, values)),
        scale=1.0,
        is_causal=True,
        local_window_size=(window - 1, 0) if window else None,
        implementation=implementation,
    )
    return mixed.swapaxes(1, 2)[:, :, : queries.shape[2]]


def splash_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None, interpret: Any
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, time, width = queries.shape
    operands = [padded(x, _BLOCK, _LANES) for x in (queries, keys, values)]
    square = (operands[0].shape[2],) * 2
    mask = splash.LocalMask(square, (window - 1, 0), 0) if window else splash.CausalMask(square)
    sides = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{side}": _BLOCK for side in sides}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**blocks),
        interpret=interpret,
    )
    return jax.vmap(kernel)(*operands)[:, :, :time, :width]
