"""The instruments: singular values of states and of Δ, and two numbers that sum them up."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmem.memory.factorisations import dot, singular_values
from jaxmem.models.decoder import Decoder, Run
from jaxmem.models.fast_weights import LowRank
from jaxmem.models.forward import run_layers

THRESHOLD = 1e-4
Spectra = Float[Array | np.ndarray, "*matrices values"]


def effective_rank(spectra: Spectra, threshold: float = THRESHOLD) -> Int[Array, "*matrices"]:
    """#{σ_i > threshold · σ₁}"""
    return (spectra > threshold * spectra[..., :1]).sum(-1)


def nuclear_norm(spectra: Spectra) -> Float[Array, "*matrices"]:
    """Σ σ_i"""
    return spectra.sum(-1)


def change_spectrum(change: LowRank) -> Float[Array, "rank"]:
    """Of a·b, from a core of the size of its rank."""
    left, right = (jnp.linalg.qr(x, mode="r") for x in (change.a, change.b.T))
    return singular_values(dot(left, right.T))


@partial(jax.jit, static_argnames="times")
def _through(model: Decoder, run: Run, hidden: Array, times: tuple[int, ...]) -> tuple[Array, list]:
    layer, mask = run.params, jnp.ones(hidden.shape[:2], bool)
    after = run_layers(model, [run], hidden, mask, {}).hidden
    if layer.delta_net is None:
        return after, []
    states = layer.delta_net.states(layer.attention_norm(hidden), times)
    return after, [singular_values(states[:, 0])]


def state_spectra(
    model: Decoder, ids: Int[Array, "time"], times: tuple[int, ...]
) -> Float[Array, "times heads values"]:
    """Of every linear-attention head, layer after layer, when it has read so many of `ids`.

    Only one layer's states exist at once.
    """
    hidden, spectra = model.embed(ids[None]), []
    for run in model.runs:
        for index in run.layers:
            # Numbered 0, so that layers of one shape share a compilation.
            layer = Run(run.part(range(index, index + 1)).params, range(1))
            hidden, found = _through(model, layer, hidden, times)
            spectra += found
    return jnp.concatenate(spectra, 1)
