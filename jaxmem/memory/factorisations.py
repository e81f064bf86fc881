"""Matrix factorisations that are safe under `vmap`.

On a CPU, a batched LAPACK call holds one of XLA's threads while it waits for others. With as many
such calls at once as there are cores, none ever ends. So there a batch is factorised in turn.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxmem.models.fast_weights import LowRank

Y = TypeVar("Y")

# A TPU multiplies in bfloat16 by default, which is too coarse for solving.
dot = partial(jnp.matmul, precision="highest")


class Root(NamedTuple):
    """A Cholesky factor and its inverse."""

    lower: Float[Array, "n n"]
    inverse: Float[Array, "n n"]


def _in_turn(factorise: Callable[[Array], Y], matrix: Array) -> Y:
    return (sequential_vmap(factorise) if jax.default_backend() == "cpu" else factorise)(matrix)


@jax.custom_jvp
def cholesky(matrix: Float[Array, "n n"]) -> Root:
    """L with L Lᵀ = `matrix`, and L⁻¹."""

    def factorise(matrix: Array) -> Root:
        lower, identity = jnp.linalg.cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)
        return Root(lower, solve_triangular(lower, identity, lower=True))

    return _in_turn(factorise, matrix)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Root, Root]:
    """dL = L Φ and dL⁻¹ = −Φ L⁻¹, where Φ is the lower half of L⁻¹ dM L⁻ᵀ: products alone."""
    root, [change] = cholesky(*primals), tangents
    whole = dot(dot(root.inverse, (change + change.T) / 2), root.inverse.T)
    half = (jnp.tril(whole) + jnp.tril(whole, -1)) / 2
    return root, Root(dot(root.lower, half), -dot(half, root.inverse))


def eigenvectors(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Of a symmetric matrix, as columns, the largest eigenvalue's first. They carry no gradient."""
    return _in_turn(lambda x: jnp.linalg.eigh(x)[1], jax.lax.stop_gradient(matrix))[:, ::-1]


def singular_values(matrices: Float[Array, "*batch m n"]) -> Float[Array, "*batch values"]:
    """Largest first. Not from a Gram matrix, whose float32 cannot resolve 1e-4 of the largest."""
    one = partial(_in_turn, partial(jnp.linalg.svd, compute_uv=False))
    return jnp.vectorize(one, signature="(m,n)->(k)")(matrices)


def truncated(change: LowRank, rank: int) -> LowRank:
    """The nearest change of that rank, by the SVD of a small core and not of the whole product."""
    (left, r_left), (right, r_right) = jnp.linalg.qr(change.a), jnp.linalg.qr(change.b.T)
    u, strengths, v = jnp.linalg.svd(dot(r_left, r_right.T), full_matrices=False)
    roots = jnp.sqrt(strengths[:rank])
    return LowRank(dot(left, u[:, :rank] * roots), dot(roots[:, None] * v[:rank], right.T))
