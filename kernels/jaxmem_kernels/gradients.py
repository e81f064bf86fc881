"""The kernels as differentiable functions of one episode's matrices.

Each one's gradient is made of calls of the two, so they have gradients of every order. And a write
rule that takes `jax.grad` of a projection gets its gradient for B from the update's kernel.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmem_kernels.batching import in_groups, project_folded
from jaxmem_kernels.kernel import Kernels
from jaxmem_kernels.reference import precision_for


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def project(
    kernels: Kernels, x: jax.Array, w: jax.Array | None, a: jax.Array, b: jax.Array
) -> jax.Array:
    """x·W + (x·A)·B in float32, or the second term alone."""
    return in_groups(partial(project_folded, kernels), x, w, a, b)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def accumulate(
    kernels: Kernels, b: jax.Array, x: jax.Array, a: jax.Array, g: jax.Array
) -> jax.Array:
    """B + (x·A)ᵀ·g in float32."""
    return in_groups(kernels.accumulate, b, x, a, g)


def _outer(kernels: Kernels, x: jax.Array, a: jax.Array, g: jax.Array) -> jax.Array:
    return accumulate(kernels, jnp.zeros((a.shape[1], g.shape[1]), jnp.float32), x, a, g)


def _typed_as(inputs: Any, *gradients: Any) -> Any:
    """XLA drops each of these that nothing asks for, such as the full-size one for W."""
    return jax.tree.map(lambda x, gradient: gradient.astype(x.dtype), inputs, gradients)


def _project_backward(kernels: Kernels, inputs: Any, dy: jax.Array) -> Any:
    x, w, a, b = inputs
    dx = project(kernels, dy, None if w is None else w.T, b.T, a.T)
    dw = (
        None if w is None else jnp.matmul(x.astype(w.dtype).T, dy, precision=precision_for(w.dtype))
    )
    return _typed_as(inputs, dx, dw, _outer(kernels, dy, b.T, x).T, _outer(kernels, x, a, dy))


def _accumulate_backward(kernels: Kernels, inputs: Any, db: jax.Array) -> Any:
    _, x, a, g = inputs
    dx, dg = project(kernels, g, None, db.T, a.T), project(kernels, x, None, a, db)
    return _typed_as(inputs, db, dx, _outer(kernels, g, db.T, x).T, dg)


project.defvjp(lambda kernels, *xs: (project(kernels, *xs), xs), _project_backward)
accumulate.defvjp(lambda kernels, *xs: (accumulate(kernels, *xs), xs), _accumulate_backward)
