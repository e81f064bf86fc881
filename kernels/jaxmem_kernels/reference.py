"""The operations in XLA. They are the specification of the kernels."""

import jax
import jax.numpy as jnp


def precision_for(dtype: jax.typing.DTypeLike) -> str:
    """Unless told otherwise, an accelerator rounds float32 to TF32 or bfloat16 for a product."""
    return "default" if dtype == jnp.bfloat16 else "highest"


def projection(x: jax.Array, w: jax.Array) -> jax.Array:
    """y = x·W, multiplied in the type of `w` and summed in at least float32.

    On a CPU, XLA reaches the bfloat16 instructions only if the sum is asked for in float32.
    """
    total = jnp.promote_types(x.dtype, jnp.float32)
    y = jnp.matmul(
        x.astype(w.dtype), w, precision=precision_for(w.dtype), preferred_element_type=total
    )
    return y.astype(x.dtype)


def exact_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """In at least float32, on any device. A written fact is a small difference between similar
    inputs, which bfloat16 would round away."""
    wide = jnp.result_type(left, right, jnp.float32)
    return jnp.matmul(left.astype(wide), right.astype(wide), precision="highest")


def low_rank_projection(x: jax.Array, w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    base = projection(x.astype(jnp.promote_types(x.dtype, jnp.float32)), w)
    # With x·A stored by rank, the gradient for B needs no transposed copy of the one for y.
    by_rank = jax.lax.optimization_barrier(exact_product(jax.lax.collapse(x, 0, -1), a).T)
    return (base + exact_product(by_rank.T, b).reshape(base.shape)).astype(x.dtype)


def low_rank_update(
    b: jax.Array, x: jax.Array, a: jax.Array, g: jax.Array, rate: jax.typing.ArrayLike
) -> jax.Array:
    return (b - rate * exact_product(exact_product(x, a).T, g)).astype(b.dtype)
