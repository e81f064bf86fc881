"""The two operations, each for one episode. `vmap` gives every episode its own A, B or both."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from jaxmem_kernels import gradients, reference
from jaxmem_kernels.choice import DECODE_TOKENS, Implementation, Problem, chosen, kernels_for
from jaxmem_kernels.kernel import Kernels
from jaxmem_kernels.operands import check_shapes, check_types
from jaxmem_kernels.tuning import EPISODES, Trial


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
    check_shapes("io ir ro i", w=w, a=a, b=b, x=jax.ShapeDtypeStruct(x.shape[-1:], x.dtype))
    tokens = math.prod(x.shape[:-1])
    kernels = _kernels("projection", tokens, a, b, w, implementation)
    if kernels is None:
        return reference.low_rank_projection(x, w, a, b)
    check_types(x, w, a, b)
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
    check_shapes("ro ti ir to", b=b, x=x, a=a, g=g)
    if jnp.ndim(rate):
        raise ValueError(f"The rate must be a scalar, not of shape {jnp.shape(rate)}.")
    kernels = _kernels("update", len(x), a, b, x, implementation)
    if kernels is None:
        return reference.low_rank_update(b, x, a, g, rate)
    check_types(b, x, a, g)
    step = -jnp.asarray(rate, jnp.float32) * g
    return gradients.accumulate(kernels, b, x, a, step).astype(b.dtype)


def _trial(operation: str, tokens: int, a: jax.Array, b: jax.Array, largest: jax.Array) -> Trial:
    """Episodes with a B each. Past a few tokens, a backward pass is likely to follow."""
    (inputs, _), outputs, tokens = a.shape, b.shape[1], min(tokens, 256)
    own = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    x, b_each = own((EPISODES, tokens, inputs)), own((EPISODES, *b.shape))
    if operation == "update":
        update = jax.vmap(partial(low_rank_update, rate=0.1), (0, 0, None, 0))
        x = x.update(dtype=largest.dtype)
        return Trial(update, [b_each, x, own(a.shape), own((EPISODES, tokens, outputs))])

    def project(b: jax.Array, x: jax.Array, w: jax.Array, a: jax.Array) -> jax.Array:
        alike = a * a.shape[1] ** -0.5  # so that an error in either term shows
        return jax.vmap(low_rank_projection, (0, None, None, 0))(x, w, alike, b)

    w = jax.ShapeDtypeStruct(largest.shape, largest.dtype)
    return Trial(project, [b_each, x, w, own(a.shape)], 2 * (tokens > DECODE_TOKENS))


def _kernels(
    operation: str,
    tokens: int,
    a: jax.Array,
    b: jax.Array,
    largest: jax.Array,
    implementation: Implementation,
) -> Kernels | None:
    if not (tokens and a.size and b.size):
        return None
    call = operation, tokens, a, b, largest
    return kernels_for(chosen(Problem.of(*call), implementation, _trial(*call), largest))
