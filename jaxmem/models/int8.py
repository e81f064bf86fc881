"""Frozen weights in int8: W = Q·diag(s), with a scale for each output. Activations stay floats.

So x·W is linear in x, and gradients pass through it as through any other matrix.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int8

from jaxmem_kernels.reference import precision_for

_BLOCK = 128  # outputs


@jax.jit
def quantise(
    w: Float[Array, "outputs inputs"],
) -> tuple[Int8[Array, "outputs inputs"], Float[Array, "outputs"]]:
    """Q, and s in the type of `w`, which products will be computed in."""
    dtype, w = w.dtype, w.astype(jnp.float32)
    scale = (jnp.maximum(jnp.abs(w).max(1), 1e-20) / 127).astype(dtype)
    return jnp.clip(jnp.round(w / scale[:, None]), -127, 127).astype(jnp.int8), scale


def int8_product(
    x: Float[Array, "rows time inputs"], q: Array, scale: Float[Array, "outputs"], by_output: bool
) -> Float[Array, "rows time outputs"]:
    """x·W. `q` is [outputs, inputs] if `by_output`, as on a CPU, and else [inputs, outputs].

    An accelerator widens Q inside the product. A CPU would first write out all of it as floats,
    so it takes a block of outputs at a time, which stays in its cache.
    """
    rounded, last = x.astype(scale.dtype), x.ndim - 1
    # `dot_general` takes mixed types, so a backward pass keeps no widened copy.
    dot = partial(
        jax.lax.dot_general, precision=precision_for(scale.dtype), preferred_element_type=x.dtype
    )
    if not by_output:
        return dot(rounded, q, (((last,), (0,)), ((), ()))) * scale
    if x.shape[-2] == 1 and len(x) <= _BLOCK // 4:  # a decoding step
        # XLA makes one loop of this sum, which widens Q in registers. It would write out the terms
        # if there were an axis of length 1, or if two products shared x.
        q, wide = jax.lax.optimization_barrier((q, rounded.astype(x.dtype).squeeze()))
        y = jax.lax.optimization_barrier((q.astype(x.dtype) * wide[..., None, :]).sum(-1))
        return y.reshape(*x.shape[:-1], -1) * scale
    blocks = rearrange(q, "(blocks o) i -> blocks o i", o=math.gcd(len(q), _BLOCK))
    # A product's right side is first copied into tiles, so that should be the smaller one.
    few = math.prod(x.shape[:-1]) < _BLOCK // 2

    def step(y: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        first, block = inputs
        if few:
            part = dot(block, rounded, (((1,), (last,)), ((), ())))
        else:
            part = dot(rounded, block, (((last,), (1,)), ((), ())))
        return jax.lax.dynamic_update_slice_in_dim(y, part, first, 0 if few else last), None

    # Zeros would depend on nothing, so XLA would make every layer's at once.
    shape = (len(q), *x.shape[:-1]) if few else (*x.shape[:-1], len(q))
    start = jnp.broadcast_to(x.ravel()[:1].sum(), shape)
    y, _ = jax.lax.scan(step, start, (jnp.arange(0, len(q), blocks.shape[1]), blocks))
    return (jnp.moveaxis(y, 0, -1) if few else y) * scale
