"""What ordinary text looks like at the projections that the ridge rule writes to."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmem.batching import take
from jaxmem.memory.factorisations import cholesky
from jaxmem.memory.objective import run_tail, run_trunk, split_model
from jaxmem.memory.rows import Batch, Lesson, pack_rows
from jaxmem.memory.rule import memory_dtype
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import LowRank, Site
from jaxmem.models.layers import projection_shape
from jaxmem.tokens import Tokens

_LINE = 256  # tokens that go through the model at once


class Calibration(NamedTuple):
    moments: dict[Site, Float[Array, "inputs inputs"]]
    """The mean of k kᵀ over the keys k."""
    residual_norm: Float[Array, ""]
    """The mean norm of the residual stream as it enters the first adapted layer."""


def whitening(moment: Float[Array, "f f"], damping: float) -> Float[Array, "f f"]:
    """W with W Wᵀ = (C + damping · trace(C)/f · I)⁻¹: for ordinary keys, k·W is about white."""
    identity = jnp.eye(len(moment), dtype=moment.dtype)
    return cholesky(moment + damping * moment.diagonal().mean() * identity).inverse.T


def calibrate(
    model: Decoder, sites: Sequence[Site], generic: Lesson, tokens: int, *, answers: bool = False
) -> Calibration:
    """Measures the first rows of `generic` that hold `tokens` tokens.

    The prefix is not measured. That leaves out a sequence's first positions, whose activations
    are many times larger than all others. With `answers`, only the keys that predict one count.
    """
    totals = np.cumsum(generic.rows.targets.sum(1) if answers else generic.rows.tokens.length)
    if totals[-1] < tokens:
        logging.getLogger(__name__).warning(
            "Calibrating on %d tokens, fewer than the %d asked for.", totals[-1], tokens
        )
    rows = take(generic.rows, slice(int(np.searchsorted(totals, tokens)) + 1))
    line = max(_LINE, rows.tokens.width)
    batches = pack_rows(generic.replace(rows=rows), line, line)
    used = int(batches.tokens.mask.any((1, 2)).sum())
    return _measure(model, tuple(sites), generic.prefix, take(batches, slice(used)), answers)


@partial(jax.jit, static_argnames=("sites", "answers"))
def _measure(
    model: Decoder, sites: tuple[Site, ...], prefix: Tokens, batches: Batch, answers: bool
) -> Calibration:
    dtype = memory_dtype(model)
    split = split_model(model, sites, prefix)
    shapes = {site: projection_shape(model.config, site.projection) for site in sites}
    # A change of zero makes each site report its keys.
    probes = {
        site: LowRank(jnp.zeros((inputs, 1), dtype), jnp.zeros((1, outputs), dtype))
        for site, (inputs, outputs) in shapes.items()
    }

    def add(sums: Calibration, batch: Batch) -> tuple[Calibration, None]:
        def real(x: Array) -> Array:
            if answers:
                return x[0, batch.places].astype(dtype) * batch.targets.mask[:, None]
            return x[0].astype(dtype) * batch.tokens.mask[0, :, None]

        hidden = run_trunk(split, batch)
        keys = jax.tree.map(real, run_tail(split, batch, hidden, probes).keys)
        moments = jax.tree.map(lambda k: jnp.matmul(k.T, k, precision="highest"), keys)
        norms = jnp.linalg.norm(real(hidden), axis=-1).sum()
        return jax.tree.map(jnp.add, sums, Calibration(moments, norms)), None

    zeros = {site: jnp.zeros((inputs, inputs), dtype) for site, (inputs, _) in shapes.items()}
    sums, _ = jax.lax.scan(add, Calibration(zeros, jnp.zeros((), dtype)), batches)
    count = (batches.targets if answers else batches.tokens).mask.sum()
    return jax.tree.map(lambda x: x / count, sums)
