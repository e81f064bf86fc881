"""Collectives, between replicated and sharded values. All but the last are on the `model` axis.

A replicated value's gradient is replicated too. Each operation's gradient is its conjugate's
forward pass, so they have gradients of every order (Shoeybi et al., arXiv 1909.08053, section 3).
"""

from functools import partial
from typing import Any, TypeVar

import jax
from flax import nnx
from jaxtyping import Array

from jaxmem.models.attention import at_least_float32
from jaxmem.models.mesh import DATA, MODEL

Tree = TypeVar("Tree")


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


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _gather_over_data(x: Array, axis: int) -> Array:
    return jax.lax.all_gather(x, DATA, axis=axis, tiled=True)


def _scatter_sum(axis: int, _: None, gradient: Array) -> tuple[Array]:
    """Each row of the mesh has its own episodes' gradient. Their sum is taken in float32."""
    part = jax.lax.psum_scatter(
        at_least_float32(gradient), DATA, scatter_dimension=axis, tiled=True
    )
    return (part.astype(gradient.dtype),)


_gather_over_data.defvjp(lambda x, axis: (_gather_over_data(x, axis), None), _scatter_sum)


def unsharded(params: Tree, width: int) -> Tree:
    """Under `shard_map`, gathers any weights that are sharded over `data`, for one use (FSDP).

    Every row of the mesh must get here together: see `in_lockstep`.
    """

    def is_param(x: Any) -> bool:
        return isinstance(x, nnx.Param)

    def whole(param: Any) -> Any:
        if not is_param(param) or "embed" not in (axes := param.logical_axes):
            return param
        axis = param.ndim - len(axes) + axes.index("embed")
        if param.shape[axis] == width:
            return param
        return jax.tree.map(lambda x: _gather_over_data(x, axis), param)

    return jax.tree.map(whole, params, is_leaf=is_param)
