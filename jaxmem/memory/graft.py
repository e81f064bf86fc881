"""The graft rule: each token of an answer gets a neuron of the last MLP.

The neuron is inactive unless the context is like the one that the token was written in, and then
pushes the output towards the token. It takes the place of one that ordinary text hardly needs.

A neuron sees only linear functions of its input x. So the cosine of φ(x) with a stored φ(k) needs
both φ and its length to be linear: φ is by construction, and the length is fitted.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import run_if, take
from jaxmem.errors import require, require_positive
from jaxmem.memory.calibration import (
    PROMPT_WEIGHT,
    Moments,
    damped_solve,
    first_lines,
    moments,
    output_gain,
    probes,
    scatter,
    token_statistics,
    whitening,
)
from jaxmem.memory.factorisations import cholesky, dot
from jaxmem.memory.learned import load_params
from jaxmem.memory.objective import Fit, measure_fit, run_prefix, run_tail, run_trunk, split_model
from jaxmem.memory.rows import Batch, WriteBatch, newest_answers, pack_rows
from jaxmem.memory.rule import MemoryState, WriteStats, sites_of
from jaxmem.memory.unrolling import Unrolling
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights, LowRank, Site
from jaxmem.models.layers import ACTIVATIONS
from jaxmem.models.slots import unit
from jaxmem.settings import NOWHERE, Location
from jaxmem.tokens import Tokens

_SHARPNESS = 32.0  # β: silu(βg)·βu / β² is nearly max(g, 0)·u, and still fits float16
_SAME = 0.99  # a cosine
_CONSTANT_DAMPING = 1e-3
_LENGTH_DAMPING = 0.03
_LINE = 192  # tokens that go through the model at once


class Mlp(NamedTuple):
    gate: Site
    up: Site
    down: Site


def last_mlp(model: Decoder) -> Mlp:
    return Mlp(*sites_of(model.config, [-1], Mlp._fields))


def _activations(model: Decoder, inputs: Array, gates: Array, ups: Array) -> Array:
    return ACTIVATIONS[model.config.activation](dot(inputs, gates)) * dot(inputs, ups)


def _norm_gain(model: Decoder) -> Float[Array, "width"] | float:
    """Of any norm of the last MLP's output. The head sees a push through it."""
    norm = model.layer(model.config.layers - 1).mlp_output_norm
    return 1.0 if norm is None else norm.gain


class MlpStats(NamedTuple):
    """The last MLP's activations. Each array but the first has a row per token, padding too."""

    importance: Float[Array, "neurons"]
    """The sum over tokens of the squared length of what a neuron adds to the residual stream."""
    inputs: Float[Array, "tokens width"]
    output_norms: Float[Array, "tokens"]
    """Of the residual stream after the MLP."""
    real: Bool[Array, "tokens"]
    answering: Bool[Array, "tokens"]
    """The next token is part of an answer."""
    opens: Int[Array, "tokens"]
    """The row whose answer starts with the next token, or -1."""


@jax.jit
def mlp_stats(model: Decoder, prefix: Tokens, lines: Batch) -> MlpStats:
    mlp = last_mlp(model)
    split, zero = split_model(model, mlp, prefix), probes(model, [mlp.gate, mlp.down])
    shared = run_prefix(split, zero).cache

    def measure(line: Batch) -> MlpStats:
        tail, [real] = run_tail(split, line, run_trunk(split, line), zero, shared), line.tokens.mask
        places = jnp.where(line.targets.mask, line.places, len(real))
        opened = jnp.where(line.opens_answer, line.rows, -1)
        return MlpStats(
            (tail.keys[mlp.down][0] ** 2).sum(0, where=real[:, None]),
            tail.keys[mlp.gate][0],
            jnp.linalg.norm(tail.hidden[0], axis=-1),
            real,
            jnp.zeros_like(real).at[places].set(True, mode="drop"),
            jnp.full(real.shape, -1).at[places].set(opened, mode="drop"),
        )

    activity, *by_token = jax.lax.map(measure, lines)
    outputs = (model.weight(mlp.down).astype(activity.dtype) ** 2).sum(1)
    return MlpStats(activity.sum(0) * outputs, *(x.reshape(-1, *x.shape[2:]) for x in by_token))


def constant(inputs: Moments) -> Float[Array, "width"]:
    """c with x·c ≈ 1. The inputs' mean is far outside their spread, so it can serve as a bias."""
    direction = damped_solve(inputs.covariance, inputs.mean, _CONSTANT_DAMPING)
    return direction / dot(direction, inputs.mean)


def fit_features(
    inputs: Moments, nuisance: Float[Array, "width width"], damping: float
) -> Float[Array, "width width"]:
    """F with φ(x) = x F ≈ (x − μ) W, where W whitens the inputs' covariance plus `nuisance`."""
    w = whitening(inputs.covariance + nuisance, damping)
    return w - jnp.outer(constant(inputs), dot(inputs.mean, w))


def fit_length(
    features: Float[Array, "width width"],
    one: Float[Array, "width"],
    inputs: Float[Array, "rows width"],
    weights: Float[Array, "rows"],
) -> Float[Array, "width"]:
    """ν with x·ν ≈ ‖φ(x)‖, by ridge regression on φ(x). `one` is the `constant`."""
    mapped = dot(inputs, features)
    lengths = jnp.linalg.norm(mapped, axis=1, keepdims=True)
    mean, covariance = moments(jnp.hstack([mapped, lengths]), weights)
    slopes = damped_solve(covariance[:-1, :-1], covariance[:-1, -1], _LENGTH_DAMPING)
    return dot(features, slopes) + (mean[-1] - dot(mean[:-1], slopes)) * one


class Detectors(NamedTuple):
    """For a key k, x·match − bar x·ν is proportional to cos(φ(x), φ(k)) − θ."""

    matches: Float[Array, "keys width"]
    """k·match = 1."""
    bars: Float[Array, "keys"]


def detectors(
    features: Float[Array, "width width"],
    length: Float[Array, "width"],
    threshold: Float[Array, ""],
    keys: Float[Array, "keys width"],
) -> Detectors:
    """Builds the detector of each key. A key of zeros gives zeros."""
    mapped, real = dot(keys, features), keys.any(1)
    squares = jnp.where(real, (mapped**2).sum(1), 1)
    # A key whose length is overestimated might otherwise not pass its own bar.
    lengths = jnp.maximum(jnp.sqrt(squares), dot(keys, length))
    return Detectors(dot(mapped, features.T) / squares[:, None], real * threshold / lengths)


class GraftParams(NamedTuple):
    """The calibrated parameters of `Graft`, which all episodes share."""

    features: Float[Array, "width width"]
    """F, with φ(x) = x F."""
    length: Float[Array, "width"]
    """ν, with x·ν ≈ ‖φ(x)‖."""
    token_mean: Float[Array, "width"]
    token_metric: Float[Array, "width width"]
    """From a token's row of the head, less the mean, to a push that raises it and few others."""
    importance: Float[Array, "neurons"]
    """Neurons are taken over from the least important up."""
    threshold: Float[Array, ""]
    """θ"""
    step_size: Float[Array, ""]
    """η"""
    strength: Float[Array, ""]
    """λ"""


class GraftState(NamedTuple):
    """The stored keys and values, a row for each slot. Δ is a function of them."""

    keys: Float[Array, "slots width"]
    """The MLP's input where the token is predicted."""
    values: Float[Array, "slots width"]
    """The token's direction, times the weight of its pair."""
    order: Int[Array, "slots"]
    """Counts up from 1 as tokens are written. An empty slot has 0, and zeros in the others."""


def _where(keep: Bool[Array, "slots"], store: GraftState) -> GraftState:
    return GraftState(store.keys * keep[:, None], store.values * keep[:, None], store.order * keep)


def admit(store: GraftState, new: GraftState, features: Array) -> tuple[GraftState, Int[Array, ""]]:
    """Adds the rows of `new` that have an order, and counts the rows that found no room.

    A new row replaces one with the same context. The others take the empty slots, and then the
    oldest.
    """
    slots, count = len(store.order), (new.order > 0).sum()
    cosines = dot(unit(dot(store.keys, features)), unit(dot(new.keys, features)).T)
    store = _where(~(cosines > _SAME).any(1), store)
    evicted = jnp.maximum((store.order > 0).sum() + count - slots, 0)

    new = new._replace(order=jnp.where(new.order > 0, new.order + store.order.max(), 0))
    new = take(new, jnp.argsort(-new.order)[:slots])
    places = jnp.argsort(store.order, stable=True)[: len(new.order)]
    places = jnp.where(new.order > 0, places, slots)
    return jax.tree.map(lambda x, y: x.at[places].set(y, mode="drop"), store, new), evicted


def _halves(rows: Array) -> Array:
    """Neuron j serves the slot j of each half of the store."""
    return rearrange(rows, "(two neurons) ... -> two neurons ...", two=2)


def neuron_inputs(params: GraftParams, store: GraftState) -> tuple[Array, Array]:
    """The gate and up vectors of the new neurons, [width, neurons].

    With one key, both are its detector. With two, the gate sums their matches, and if their
    tokens differ, the sign of `up` says which it was.
    """
    found = detectors(params.features, params.length, params.threshold, store.keys)
    matches, bars, values = map(_halves, (*found, unit(store.values)))
    lower_bar = jnp.where((bars > 0).all(0), bars.min(0), bars.sum(0))
    either = matches.sum(0) - jnp.outer(lower_bar, params.length)
    which = matches[0] - matches[1] - jnp.outer(bars[0] - bars[1], params.length)
    same_token = (values[0] * values[1]).sum(1, keepdims=True) > _SAME
    return _SHARPNESS * either.T, _SHARPNESS * jnp.where(same_token, either, which).T


def fast_weights(model: Decoder, params: GraftParams, store: GraftState) -> FastWeights:
    """The new neurons less the old. Their outputs are Z = (AᵀA + λ(1 − θ)⁴ I)⁻¹ Aᵀ ηV.

    A is what each neuron gives on each key, so Z makes up for neighbours that fire too.
    """
    gates, ups = neuron_inputs(params, store)
    activations = _activations(model, store.keys, gates, ups) / _SHARPNESS**2
    used = _halves(store.order > 0).any(0)
    penalty = params.strength * (1 - params.threshold) ** 4  # a key's own activation is (1 − θ)²
    root = cholesky(dot(activations.T, activations) + penalty * jnp.eye(len(used))).inverse
    outputs = params.step_size * dot(root.T, dot(root, dot(activations.T, store.values)))

    neurons = jnp.argsort(params.importance)[: len(used)]
    chosen = jax.nn.one_hot(neurons, len(params.importance), dtype=gates.dtype) * used[:, None]
    gate, up, down = last_mlp(model)
    return {
        gate: LowRank(gates - model.weight(gate)[:, neurons], chosen),
        up: LowRank(ups - model.weight(up)[:, neurons], chosen),
        down: LowRank(chosen.T, outputs / _SHARPNESS**2 - model.weight(down)[neurons]),
    }


@partial(jax.jit, static_argnames="neurons")
def shrunk(model: Decoder, params: GraftParams, store: GraftState, neurons: int) -> FastWeights:
    """Δ of a lower rank, from the newest tokens that fit. An SVD would blur the thresholds."""
    smaller = jax.tree.map(lambda x: jnp.zeros_like(x[: 2 * neurons]), store)
    return fast_weights(model, params, admit(smaller, store, params.features)[0])


@dataclass(frozen=True)
class Graft:
    """Stores answer tokens in MLP neurons, by one forward pass and one linear solve per write."""

    neurons: int = 2048
    """The rank of Δ: the most to take over, though a fifth are always left. Each has two slots."""
    threshold: float = 0.5
    """θ: the cosine with its key at which a neuron starts to fire."""
    step: float = 2.0
    """η: the push at a key, as a share of the residual stream's norm."""
    strength: float = 0.016
    """λ: a key that is unlike all others gets about 1 / (1 + λ) of its value."""
    rewording: float = 15.0
    """γ: how much the cosine ignores the directions in which wordings of one question differ."""
    damping: float = 0.01
    calibration_tokens: int = 24_000
    learned: Location = NOWHERE
    """Parameters from `jaxmem train`, in place of a calibration and the settings that it uses."""

    learnable: ClassVar = ("threshold", "step_size", "strength")
    positive: ClassVar = learnable
    """Parameters that are trained as logarithms."""
    schedule: ClassVar = ()
    """Settings that learned parameters are fitted to, but do not hold."""
    superseded: ClassVar = (
        *("threshold", "step", "strength"),
        *("rewording", "damping", "calibration_tokens"),
    )
    """Settings that learned parameters take the place of."""

    def __post_init__(self) -> None:
        require_positive(self, "neurons", "step", "strength", "damping", "calibration_tokens")
        require(0 < self.threshold < 1, "threshold must be above 0 and below 1.")
        require(self.rewording >= 0, "rewording must be 0 or more.")

    def sites(self, config: DecoderConfig) -> list[Site]:
        return sites_of(config, [-1], Mlp._fields)

    def prepare(self, model: Decoder, generic: WriteBatch, key: Array) -> GraftParams:
        if self.learned:
            return load_params(Path(self.learned), GraftParams, self, model, generic.prefix)
        dtype = model.memory_dtype
        lines, rows = first_lines(generic, self.calibration_tokens, count_prompts=True)
        seen = mlp_stats(model, generic.prefix, lines)
        answering, opens = seen.answering.astype(dtype), jnp.flatnonzero(seen.opens >= 0, size=rows)
        inputs = moments(seen.inputs, jnp.maximum(answering, PROMPT_WEIGHT * seen.real))
        wordings = scatter(seen.inputs[opens], generic.rows.sources[seen.opens[opens]])
        features = fit_features(inputs, self.rewording * wordings, self.damping)
        token_mean, token_metric = token_statistics(model, _norm_gain(model))
        gate, up, down = last_mlp(model)
        keys = _activations(model, seen.inputs[opens], model.weight(gate), model.weight(up))
        push = self.step * seen.output_norms.mean(where=seen.answering)
        return GraftParams(
            features=features,
            length=fit_length(features, constant(inputs), seen.inputs, answering),
            token_mean=token_mean,
            token_metric=token_metric,
            importance=seen.importance,
            threshold=jnp.asarray(self.threshold, dtype),
            step_size=push / output_gain(model, down, keys),
            strength=jnp.asarray(self.strength, dtype),
        )

    def rank(self, mlp_width: int) -> int:
        return min(self.neurons, mlp_width * 4 // 5)

    def init(self, model: Decoder, params: GraftParams) -> MemoryState:
        width, neurons = model.config.width, model.config.mlp_width
        rank = self.rank(neurons)
        zeros = partial(jnp.zeros, dtype=model.memory_dtype)
        gate, up, down = last_mlp(model)
        inward = LowRank(zeros((width, rank)), zeros((rank, neurons)))
        outward = LowRank(zeros((neurons, rank)), zeros((rank, width)))
        rows = zeros((2 * rank, width))
        store = GraftState(rows, rows, jnp.zeros(2 * rank, jnp.int32))
        return MemoryState({gate: inward, up: inward, down: outward}, store)

    def write(
        self,
        model: Decoder,
        params: GraftParams,
        state: MemoryState,
        lesson: WriteBatch,
        unrolling: Unrolling,
    ) -> tuple[MemoryState, WriteStats]:
        lesson = lesson.replace(rows=newest_answers(lesson.rows))
        tokens = max(_LINE, lesson.rows.tokens.width)
        lines = pack_rows(lesson, tokens, max(tokens // 3, lesson.longest_answer))
        split = split_model(model, state.fast_weights, lesson.prefix)
        shared = run_prefix(split, {}).cache  # nothing attends to the last MLP's output

        def read(_: None, line: Batch) -> tuple[None, Fit]:
            def fit(line: Batch) -> Fit:
                return measure_fit(split, line, run_trunk(split, line), state.fast_weights, shared)

            return None, run_if(line.targets.mask.any(), fit, line)

        _, fits = unrolling.scan(read, None, lines)
        fit, (ids, real), weights = jax.tree.map(
            lambda x: rearrange(x, "lines targets ... -> (lines targets) ..."),
            (fits, lines.targets, lines.weights),
        )
        # Tokens that the model already predicts are written too, or a neighbour would take them.
        directions = model.readout(ids) * _norm_gain(model) - params.token_mean
        values = unit(dot(directions, params.token_metric))
        keys, count = fit.keys[last_mlp(model).gate], real.sum(dtype=jnp.int32)
        new = _where(
            real, GraftState(keys, values * weights[:, None], real.cumsum(dtype=jnp.int32))
        )

        store, evicted = admit(state.rule_state, new, params.features)
        loss = (fit.losses * weights).sum() / jnp.maximum(count, 1)
        stats = WriteStats(loss, count, evicted.astype(jnp.int32))
        return MemoryState(fast_weights(model, params, store), store), stats
