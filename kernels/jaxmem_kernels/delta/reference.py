"""The gated delta rule, a token at a time. This is the specification of the chunked forms.

    u_t = β_t (v_t − α_t S_{t−1}ᵀ k_t)      S_t = α_t S_{t−1} + k_t u_tᵀ      o_t = S_tᵀ q_t

Without erasing, u_t = β_t v_t, which is additive linear attention.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Steps(NamedTuple):
    """Each is [time, heads, width]. A step of all zeros leaves the state as it was."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    log_decays: jax.Array
    """log α, of width 1."""
    strengths: jax.Array
    """β, of width 1."""


def recurrence(steps: Steps, state: jax.Array, erase: bool) -> tuple[jax.Array, jax.Array]:
    def read(state: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.einsum("hkv,hk->hv", state, key, precision="highest")

    def advance(state: jax.Array, step: Steps) -> tuple[jax.Array, jax.Array]:
        state *= jnp.exp(step.log_decays)[..., None]
        news = step.values - read(state, step.keys) if erase else step.values
        state += step.keys[..., None] * (step.strengths * news)[:, None]
        return state, read(state, step.queries)

    return jax.lax.scan(advance, state, steps)[::-1]
