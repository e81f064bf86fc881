"""Singular values of states and of Δ, with their effective rank and nuclear norm."""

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
    """Counts the singular values above a relative threshold: #{i : σ_i > threshold · σ₁}.

    Args:
        spectra: singular values, largest first, [*matrices, values].
        threshold: a share of the largest.

    Returns:
        Each matrix's count, [*matrices].
    """
    return (spectra > threshold * spectra[..., :1]).sum(-1)


def nuclear_norm(spectra: Spectra) -> Float[Array, "*matrices"]:
    """Sums the singular values: Σ_i σ_i.

    Args:
        spectra: singular values, [*matrices, values].

    Returns:
        Each matrix's norm, [*matrices].
    """
    return spectra.sum(-1)


def change_spectrum(change: LowRank) -> Float[Array, "rank"]:
    """The singular values of a·b, from a rank × rank core."""
    left, right = (jnp.linalg.qr(x, mode="r") for x in (change.a, change.b.T))
    return singular_values(dot(left, right.T))


@partial(jax.jit, static_argnames="times")
def _through(model: Decoder, run: Run, hidden: Array, times: tuple[int, ...]) -> tuple[Array, list]:
    layer, mask = run.params, jnp.ones(hidden.shape[:2], bool)
    after = run_layers(model, [run], hidden, mask, {}).hidden
    if layer.delta_net is None:
        return after, []
    assert layer.attention_norm is not None
    states = layer.delta_net.states(layer.attention_norm(hidden), times)
    return after, [singular_values(states[:, 0])]


def state_spectra(
    model: Decoder, ids: Int[Array, "time"], times: tuple[int, ...]
) -> Float[Array, "times heads values"]:
    """Computes the singular values of every linear-attention head's state as it reads a text.

    Only one layer's states exist at once.

    Args:
        model: a decoder with Gated DeltaNet layers.
        ids: one sequence, [time].
        times: the rising numbers of tokens after which to measure.

    Returns:
        Singular values, largest first, [times, heads, values]. Heads are in the order of layers.
    """
    hidden, spectra = model.embed(ids[None]), []
    for run in model.runs:
        for index in run.layers:
            # Numbered 0, so that layers of one shape share a compilation.
            layer = Run(run.part(range(index, index + 1)).params, range(1))
            hidden, found = _through(model, layer, hidden, times)
            spectra += found
    return jnp.concatenate(spectra, 1)
