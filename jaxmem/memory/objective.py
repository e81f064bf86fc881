"""The loss that a write lowers, split at the first layer with fast weights.

The layers below it, the trunk, do not depend on Δ. A write runs them once and iterates on the tail.
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import optax
from jaxtyping import Array, Bool, Float

from jaxmem.batching import take
from jaxmem.memory.rows import Batch
from jaxmem.models.decoder import Decoder, Run
from jaxmem.models.fast_weights import FastWeights, Site
from jaxmem.models.forward import Cache, Pass, run_layers
from jaxmem.tokens import Tokens


class Split(NamedTuple):
    """A model split into trunk and tail, with the shared prefix already run through the trunk."""

    model: Decoder
    trunk: tuple[Run, ...]
    tail: tuple[Run, ...]
    prefix: Pass


class Fit(NamedTuple):
    """Each target's loss, whether it is the argmax, and its keys."""

    losses: Float[Array, "targets"]
    """Cross-entropy of each target; 0 for padding."""
    likeliest: Bool[Array, "targets"]
    """The target is the model's first choice."""
    keys: dict[Site, Float[Array, "targets inputs"]]
    """The input of each site where a target is predicted."""


def split_model(model: Decoder, sites: Collection[Site], prefix: Tokens) -> Split:
    runs = model.runs_for(sites)
    first = min((site.layer for site in sites), default=model.config.layers)
    cut = sum(run.layers.start < first for run in runs)
    row = take(prefix, None)
    through_trunk = run_layers(model, runs[:cut], model.embed(row.ids), row.mask, {})
    return Split(model, runs[:cut], runs[cut:], through_trunk)


def run_trunk(split: Split, batch: Batch) -> Float[Array, "rows time width"]:
    model, (ids, mask), shared = split.model, batch.tokens, split.prefix.cache
    return run_layers(
        model, split.trunk, model.embed(ids), mask, {}, prefix=shared, segments=batch.segments
    ).hidden


def run_prefix(split: Split, fast_weights: FastWeights) -> Pass:
    """Δ changes the prefix too, so its part of the tail runs again for each Δ."""
    prefix = split.prefix
    return run_layers(split.model, split.tail, prefix.hidden, prefix.cache.mask, fast_weights)


def run_tail(
    split: Split,
    batch: Batch,
    hidden: Array,
    fast_weights: FastWeights,
    shared: Cache,
    places: Array | None = None,
) -> Pass:
    """`shared` is the cache of `run_prefix`."""
    run = partial(run_layers, split.model, split.tail, hidden, batch.tokens.mask, fast_weights)
    return run(prefix=shared, segments=batch.segments, places=places)


def measure_fit(
    split: Split,
    batch: Batch,
    hidden: Array,
    fast_weights: FastWeights,
    shared: Cache | None = None,
) -> Fit:
    """How well θ₀+Δ predicts the targets, given `hidden` from `run_trunk`.

    `shared` is a cache of the prefix, to use in place of the one under this Δ.
    """
    shared = run_prefix(split, fast_weights).cache if shared is None else shared
    tail = run_tail(split, batch, hidden, fast_weights, shared, batch.places)
    logits = split.model.unembed_step(tail.hidden[0])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets.ids)
    return Fit(
        losses * batch.targets.mask, logits.argmax(-1) == batch.targets.ids, take(tail.keys, 0)
    )
