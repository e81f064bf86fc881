"""A linear layer with a low-rank change, in XLA."""

import jax
import jax.numpy as jnp


def low_rank_projection(x: jax.Array, w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """y = x·W + (x·A)·B, in the type of `x`, without forming A·B.

    The low-rank path runs in the factors' own type and at full precision: a written fact is a
    small difference between similar inputs, which bfloat16 would round away.

    Args:
        x: inputs, [..., inputs].
        w: the base weights, [inputs, outputs].
        a: the input factor, [inputs, rank].
        b: the output factor, [rank, outputs].
    """
    coefficients = jnp.matmul(x.astype(a.dtype), a, precision="highest")
    change = jnp.matmul(coefficients, b, precision="highest")
    return (x @ w + change).astype(x.dtype)
