"""`vmap` for the kernels: its axis joins their axis of groups, and shared operands stay shared."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmem_kernels.kernel import Kernels, Members, groups_of

_GROUP_TOKENS, _GROUP_RANK = 128, 1024  # the most, where episodes are folded into one group


def in_groups(call: Callable[..., jax.Array], *matrices: jax.Array | None) -> jax.Array:
    """Calls a function of groups on one episode's matrices, or under `vmap` on all episodes'."""

    @jax.custom_batching.custom_vmap
    def grouped(*operands: jax.Array | None) -> jax.Array:
        return call(*operands)

    @grouped.def_vmap
    def _(size: int, batched: list[Any], *operands: jax.Array | None) -> tuple[jax.Array, bool]:
        groups = max(x.shape[-3] for x in operands if x is not None)

        def merged(x: jax.Array | None, mapped: bool) -> jax.Array | None:
            if x is None or (len(x) == 1 and not mapped):
                return x
            matrix = x.shape[-2:]
            return jnp.broadcast_to(x, (size, groups, *matrix)).reshape(-1, *matrix)

        result = grouped(*map(merged, operands, batched))
        return result.reshape(size, groups, *result.shape[1:]), True

    return grouped(*(None if x is None else x[None] for x in matrices))[0]


def project_folded(
    kernels: Kernels, x: jax.Array, w: jax.Array | None, a: jax.Array, b: jax.Array
) -> jax.Array:
    """`kernels.project`, with as many episodes in a group as fit: see `Members`."""
    episodes, tokens, rank = groups_of(x, w, a, b), x.shape[1], b.shape[1]
    if groups_of(w, a, b) == 1:  # one Δ, so all tokens are alike
        y = kernels.project(x.reshape(1, -1, x.shape[2]), w, a, b, None)
        return y.reshape(episodes, tokens, -1)
    most = min(_GROUP_TOKENS // tokens, _GROUP_RANK // rank) if w is not None and len(w) == 1 else 1
    size = max((n for n in range(2, most + 1) if episodes % n == 0), default=1)
    if size == 1:
        return kernels.project(x, w, a, b, None)

    def stacked(z: jax.Array) -> jax.Array:
        count = size if len(z) == 1 else episodes
        return jnp.broadcast_to(z, (count, *z.shape[1:])).reshape(count // size, -1, z.shape[2])

    # Zero times NaN is NaN, so one episode's broken B would reach the rest of its group.
    broken = ~jnp.isfinite(b).all(1, keepdims=True)
    project = partial(kernels.project, members=Members(tokens, rank))
    y = project(stacked(x), w, stacked(a.mT).mT, stacked(jnp.where(broken, 0, b)))
    return jnp.where(broken, jnp.nan, y.reshape(episodes, tokens, -1))
