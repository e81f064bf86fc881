"""Choosing the frozen input factor A of a low-rank change to W."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def svd_subspace(weight: Float[Array, "inputs outputs"], rank: int) -> Float[Array, "inputs rank"]:
    """TMEM's A₀ = Σ_r V_rᵀ, transposed: the input directions that W amplifies most, times σ."""
    directions, strengths, _ = jnp.linalg.svd(weight, full_matrices=False)
    return directions[:, :rank] * strengths[:rank]


def random_subspace(
    weight: Float[Array, "inputs outputs"], rank: int, key: Array
) -> Float[Array, "inputs rank"]:
    """Gaussian directions of about unit length."""
    inputs = len(weight)
    return jax.random.normal(key, (inputs, rank), weight.dtype) * inputs**-0.5
