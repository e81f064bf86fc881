"""Tensor-parallel collectives, between replicated and sharded values on the `model` axis.

A replicated value's gradient is replicated too. Each operation's gradient is its conjugate's
forward pass, so they have gradients of every order (Shoeybi et al., arXiv 1909.08053, section 3).
"""

from functools import partial

import jax
from jaxtyping import Array

from jaxmem.models.mesh import MODEL


@jax.custom_vjp
def fan_out(x: Array) -> Array:
    """The identity, whose backward pass sums the gradient over the shards."""
    return x


@jax.custom_vjp
def add_up(x: Array) -> Array:
    return jax.lax.psum(x, MODEL)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def own_part(x: Array, axis: int) -> Array:
    size = x.shape[axis] // jax.lax.axis_size(MODEL)
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(MODEL) * size, size, axis % x.ndim)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def gather(x: Array, axis: int) -> Array:
    return jax.lax.all_gather(x, MODEL, axis=axis % x.ndim, tiled=True)


fan_out.defvjp(lambda x: (fan_out(x), None), lambda _, g: (add_up(g),))
add_up.defvjp(lambda x: (add_up(x), None), lambda _, g: (fan_out(g),))
own_part.defvjp(lambda x, axis: (own_part(x, axis), None), lambda axis, _, g: (gather(g, axis),))
gather.defvjp(lambda x, axis: (gather(x, axis), None), lambda axis, _, g: (own_part(g, axis),))
