"""The linear algebra of the ridge rule: recursive least squares, held in a fixed number of slots.

For one projection, with M the second moment of all keys so far and M₀ its value at the start:

    Δ = U B        M⁻¹ = M₀⁻¹ − U Uᵀ

A slot is one column of U with its row of B. As a `LowRank`, U is `a` and B is `b`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmem.memory.factorisations import cholesky, dot, eigenvectors
from jaxmem.models.fast_weights import LowRank


class Directions(NamedTuple):
    """The gain A = (M + KᵀK)⁻¹ Kᵀ, as the product columns · mixing."""

    columns: Float[Array, "inputs keys"]
    """Appending these to U turns M into M + w KᵀK."""
    mixing: Float[Array, "keys keys"]

    def change(self, values: Float[Array, "keys outputs"]) -> LowRank:
        """A Z, ready to go into slots."""
        return LowRank(self.columns, dot(self.mixing, values))


def write_directions(
    prior: Float[Array, "inputs keys"],
    u: Float[Array, "inputs slots"],
    keys: Float[Array, "keys inputs"],
    protection: Float[Array, ""],
) -> Directions:
    """The directions that reach `keys` and least disturb the rest, by Woodbury's identity.

    With P = M⁻¹Kᵀ and L = cholesky(I/w + K P), the columns are P L⁻ᵀ, and A = P (I + K P)⁻¹.
    `prior` is M₀⁻¹Kᵀ and `protection` is w. A key of zeros gets a column of zeros.
    """
    p = prior - dot(u, dot(keys, u).T)
    overlap, identity = dot(keys, p), jnp.eye(len(keys), dtype=keys.dtype)
    root, gain = cholesky(identity / protection + overlap), cholesky(identity + overlap).inverse
    return Directions(dot(p, root.inverse.T), dot(dot(gain, root.lower).T, gain))


def extended(slots: LowRank, change: LowRank) -> LowRank:
    """The sum of two low-rank changes."""
    return LowRank(jnp.hstack([slots.a, change.a]), jnp.vstack([slots.b, change.b]))


def append(
    slots: LowRank, used: Int[Array, ""], change: LowRank, keep: Bool[Array, "keys"]
) -> LowRank:
    """Puts the kept columns of `change` in the slots from `used` on."""
    places = jnp.where(keep, used + keep.cumsum() - 1, len(slots.b))
    return LowRank(
        slots.a.at[:, places].set(change.a, mode="drop"),
        slots.b.at[places].set(change.b, mode="drop"),
    )


def compress(slots: LowRank, count: Int[Array, ""]) -> LowRank:
    """Keeps as much of Δ as `count` slots can hold, and empties the others.

    For any rotation Q, the slots (U Q, Qᵀ B) have the same Δ and the same M. Rotating to B's
    singular directions gathers Δ in the first slots. Δ has rank at most `outputs`, so with that
    many kept it survives whole. What is dropped lowers M, never below M₀: old keys lose some
    protection. The choice of Q carries no gradient.
    """
    rotation = eigenvectors(dot(slots.b, slots.b.T)) * (jnp.arange(len(slots.b)) < count)
    return LowRank(dot(slots.a, rotation), dot(rotation.T, slots.b))
