"""The two operations, each for one episode. `vmap` gives every episode its own A, B or both."""

import math

import jax
import jax.numpy as jnp

from jaxmem_kernels import gradients, reference
from jaxmem_kernels.choice import Implementation, Problem, chosen, kernels_for


def low_rank_projection(
    x: jax.Array,
    w: jax.Array,
    a: jax.Array,
    b: jax.Array,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """y = x·W + (x·A)·B, in the type of `x`, without forming A·B.

    x·W is multiplied in the type of `w`, and the rest in full float32.

    Args:
        x: inputs, [..., inputs].
        w: the base weights, [inputs, outputs].
        a: the input factor, [inputs, rank].
        b: the output factor, [rank, outputs].
        implementation: `auto`, `xla`, `tpu` or `gpu`: see `using`.

    Returns:
        y, [..., outputs].
    """
    _check("io ir ro i", w=w, a=a, b=b, x=jax.ShapeDtypeStruct(x.shape[-1:], x.dtype))
    tokens = math.prod(x.shape[:-1])
    kernels = kernels_for(chosen(Problem.of("projection", tokens, a, b, w), implementation))
    if kernels is None or not (x.size and b.size):
        return reference.low_rank_projection(x, w, a, b)
    _check_types(x, w, a, b)
    y = gradients.project(kernels, x.reshape(tokens, -1), w, a, b)
    return y.reshape(*x.shape[:-1], -1).astype(x.dtype)


def low_rank_update(
    b: jax.Array,
    x: jax.Array,
    a: jax.Array,
    g: jax.Array,
    rate: jax.typing.ArrayLike,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """B − η (x·A)ᵀ·g, in the type of `b`: a step of SGD that forms no [inputs, outputs] gradient.

    Args:
        b: the output factor, [rank, outputs].
        x: inputs, [tokens, inputs].
        a: the input factor, [inputs, rank].
        g: the gradient of the loss at their outputs, [tokens, outputs].
        rate: η, a scalar.
        implementation: `auto`, `xla`, `tpu` or `gpu`: see `using`.

    Returns:
        The new B.
    """
    _check("ro ti ir to", b=b, x=x, a=a, g=g)
    if jnp.ndim(rate):
        raise ValueError(f"The rate must be a scalar, not of shape {jnp.shape(rate)}.")
    kernels = kernels_for(chosen(Problem.of("update", len(x), a, b, x), implementation))
    if kernels is None or not (x.size and b.size):
        return reference.low_rank_update(b, x, a, g, rate)
    _check_types(b, x, a, g)
    step = -jnp.asarray(rate, jnp.float32) * g
    return gradients.accumulate(kernels, b, x, a, step).astype(b.dtype)


def _check(axes: str, **arrays: jax.Array | jax.ShapeDtypeStruct) -> None:
    """Padding would hide a mismatch from a kernel."""
    sizes: dict[str, int] = {}
    for names, x in zip(axes.split(), arrays.values(), strict=True):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"The operands must be floating point, not {x.dtype}.")
        pairs = zip(names, x.shape, strict=False)
        if len(names) != x.ndim or any(sizes.setdefault(name, n) != n for name, n in pairs):
            shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
            raise ValueError(f"These shapes do not fit together: {shapes}. For a batch, use vmap.")


def _check_types(*arrays: jax.Array) -> None:
    for x in arrays:
        if x.dtype not in (jnp.float32, jnp.bfloat16):
            raise ValueError(f"The kernels take float32 or bfloat16, not {x.dtype}.")
