"""The nearest keys of one episode's bank. `vmap` gives every episode its own."""

import operator
from functools import partial

import jax
import jax.numpy as jnp

from jaxmem_kernels.batching import in_groups
from jaxmem_kernels.choice import Implementation, Problem, chosen, kernels_for
from jaxmem_kernels.operands import check_shapes, check_types
from jaxmem_kernels.reference import exact_product
from jaxmem_kernels.tuning import Trial

_MASKED = -1e38  # in a kernel, −∞ stands for no slot at all


def nearest_keys(
    queries: jax.Array,
    keys: jax.Array,
    bias: jax.Array,
    k: int,
    *,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """The k largest of q·key + bias for each query, in at least float32. The first wins a tie.

    A kernel only finds their places. Those k keys are then gathered and scored again, so the scores
    have gradients of every order, and a backward pass multiplies no other key.

    Args:
        queries: [rows, width].
        keys: [slots, width].
        bias: [rows, slots]. −∞ masks a slot.
        k: how many to keep, which is static under `jit`. The GPU's kernel has room for 4.
        implementation: `auto`, `xla`, `tpu` or `gpu`: see `using`.

    Returns:
        The scores, largest first, and their places among the keys. Both are [rows, k].
    """
    check_shapes("rw sw rs", queries=queries, keys=keys, bias=bias)
    if not 0 < (k := operator.index(k)) <= len(keys):
        raise ValueError(f"k must be from 1 to the number of keys, {len(keys)}, not {k}.")
    problem = Problem.of_search(len(queries), keys, k)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (queries, keys, bias)]
    trial = Trial(lambda q, held, added: nearest_keys(q, held, added, k)[0], shapes)
    kernels = kernels_for(chosen(problem, implementation, trial, keys))
    if kernels is None or not queries.size:
        scores, places = jax.lax.top_k(exact_product(queries, keys.T) + bias, k)
        return scores, places
    check_types(queries, keys, bias)
    fixed = jax.lax.stop_gradient((queries, keys, jnp.maximum(bias.astype(jnp.float32), _MASKED)))
    places = in_groups(partial(kernels.nearest, k=k), *fixed)
    products = exact_product(jnp.take(keys, places, 0), queries[..., None])[..., 0]
    return products + jnp.take_along_axis(bias, places, 1), places
