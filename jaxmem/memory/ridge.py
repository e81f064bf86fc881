"""The ridge rule: an MLP's down projection as a key-value store.

Each new key is written along the direction that least disturbs ordinary text and all earlier keys.
This is recursive least squares, which MEMIT and AlphaEdit brought to editing language models.
For one projection, with M the second moment of all keys so far and M₀ its value at the start:

    Δ = U B        M⁻¹ = M₀⁻¹ − U Uᵀ

A slot is one column of U with its row of B. As a `LowRank`, U is `a` and B is `b`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import run_or
from jaxmem.errors import require, require_positive
from jaxmem.memory.calibration import PROMPT_WEIGHT, calibrate, output_gain, scatter, whitening
from jaxmem.memory.factorisations import cholesky, dot, eigenvectors
from jaxmem.memory.learned import load_params
from jaxmem.memory.objective import Split, measure_fit, run_prefix, run_trunk, split_model
from jaxmem.memory.rows import Batch, WriteBatch, newest_answers, pack_rows
from jaxmem.memory.rule import MemoryState, WriteStats, sites_of
from jaxmem.memory.unrolling import Unrolling
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import LowRank, Site
from jaxmem.settings import NOWHERE, Location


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


class RidgeParams(NamedTuple):
    """The calibrated parameters of `Ridge`, which all episodes share."""

    whitening: dict[Site, Float[Array, "inputs inputs"]]
    """W, with W Wᵀ ∝ (C + γS)⁻¹, scaled so that an ordinary question's k·W has length 1."""
    strength: Float[Array, ""]
    """λ"""
    step_size: Float[Array, ""]
    """η"""
    protection: Float[Array, ""]
    """w"""
    metric_scale: dict[Site, Float[Array, "inputs"]]
    metric_a: dict[Site, Float[Array, "inputs rank"]]
    metric_b: dict[Site, Float[Array, "rank inputs"]]
    """The key metric: s, a and b in `features`. It starts at s = 1 and b = 0."""


def features(params: RidgeParams, site: Site, keys: Float[Array, "keys inputs"]) -> Array:
    """φ(k) = (s ⊙ k) W (I + a b). A write at k changes the output at k′ by about φ(k)·φ(k′)."""
    white = dot(keys * params.metric_scale[site], params.whitening[site])
    return white + dot(dot(white, params.metric_a[site]), params.metric_b[site])


def prior(params: RidgeParams, site: Site, keys: Float[Array, "keys inputs"]) -> Array:
    """M₀⁻¹Kᵀ, where M₀⁻¹ = φ φᵀ / λ. Until the metric is trained, that is W Wᵀ / λ."""
    mapped = features(params, site, keys).T
    white = mapped + dot(params.metric_a[site], dot(params.metric_b[site], mapped))
    return params.metric_scale[site][:, None] * dot(params.whitening[site], white) / params.strength


def normalised(gradient: Float[Array, "keys width"]) -> Float[Array, "keys width"]:
    """g_i / (‖g_i‖ + 0.1 max_j ‖g_j‖): every key moves about as far, unless it hardly matters."""
    norms = jnp.sqrt((gradient**2).sum(-1, keepdims=True) + 1e-24)
    return gradient / (norms + 0.1 * norms.max())


@dataclass(frozen=True)
class Ridge:
    """Δ ← Δ + A Z, where A = (M + KᵀK)⁻¹ Kᵀ reaches the keys K, and Z is fitted to the answers.

    The rule's state is the number of slots in use. The slots hold M too.
    """

    layers: tuple[int, ...] = ()
    """With none, the top quarter: below it, the key that predicts an answer lacks the subject."""
    slots: int = 1536
    """The rank of Δ. Each answer token that the model gets wrong takes one."""
    strength: float = 0.01
    """λ: a key that is unlike all earlier ones gets about 1 / (1 + λ) of its value."""
    step: float = 0.25
    """η for all layers together, as a share of the residual stream's norm."""
    steps: int = 5
    protection: float = 0.2
    """w: the weight of a key once it is written. Below 1, so that a correction wins."""
    floor: float = 0.1
    """A token whose cross-entropy is below this is known: it takes no slot and does not push."""
    batch_tokens: int = 384
    """The write batch: rows are fitted together until they hold this many tokens."""
    rewording: float = 5.0
    """γ: how much more a write avoids the directions in which wordings of one question differ."""
    damping: float = 0.1
    calibration_tokens: int = 24_000
    metric_rank: int = 16
    """The rank of the key metric's trainable mixing."""
    learned: Location = NOWHERE
    """Parameters from `jaxmem train`, in place of a calibration and the settings that it uses."""

    learnable: ClassVar = RidgeParams._fields[1:]
    positive: ClassVar = ("strength", "step_size", "protection", "metric_scale")
    """Parameters that are trained as logarithms."""
    schedule: ClassVar = ("steps", "floor")
    """Settings that learned parameters are fitted to, but do not hold."""
    superseded: ClassVar = (
        *("layers", "strength", "step", "protection"),
        *("rewording", "damping", "calibration_tokens", "metric_rank"),
    )
    """Settings that learned parameters take the place of."""

    def __post_init__(self) -> None:
        require_positive(self, "slots", "strength", "step", "steps", "floor", "batch_tokens")
        require_positive(self, "protection", "damping", "calibration_tokens", "metric_rank")
        require(self.rewording >= 0, "rewording must be 0 or more.")

    def sites(self, config: DecoderConfig) -> list[Site]:
        top_quarter = range(-max(config.layers // 4, 1), 0)
        return sites_of(config, self.layers or top_quarter, ["down"])

    def prepare(self, model: Decoder, generic: WriteBatch, key: Array) -> RidgeParams:
        if self.learned:
            return load_params(Path(self.learned), RidgeParams, self, model, generic.prefix)
        width, dtype = model.config.mlp_width, model.memory_dtype
        sites = self.sites(model.config)
        measured = calibrate(model, sites, generic, self.calibration_tokens, PROMPT_WEIGHT)

        def unit_whitening(site: Site) -> Array:
            keys, moment = measured.first_keys[site], measured.moments[site]
            wordings = scatter(keys, generic.rows.sources[: len(keys)])
            w = whitening(moment + self.rewording * wordings, self.damping)
            return w * jax.lax.rsqrt((dot(keys, w) ** 2).sum(1).mean())

        gains = sum(output_gain(model, site, measured.first_keys[site]) for site in sites)
        mixing = jax.random.normal(key, (len(sites), width, self.metric_rank), dtype) * width**-0.5
        return RidgeParams(
            whitening={site: unit_whitening(site) for site in sites},
            strength=jnp.asarray(self.strength, dtype),
            step_size=self.step * measured.residual_norm / gains,
            protection=jnp.asarray(self.protection, dtype),
            metric_scale=dict.fromkeys(sites, jnp.ones(width, dtype)),
            metric_a=dict(zip(sites, mixing, strict=True)),
            metric_b=dict.fromkeys(sites, jnp.zeros((self.metric_rank, width), dtype)),
        )

    def init(self, model: Decoder, params: RidgeParams) -> MemoryState:
        config, dtype = model.config, model.memory_dtype
        empty = LowRank(
            jnp.zeros((config.mlp_width, self.slots), dtype),
            jnp.zeros((self.slots, config.width), dtype),
        )
        return MemoryState(dict.fromkeys(params.whitening, empty), jnp.int32(0))

    def write(
        self,
        model: Decoder,
        params: RidgeParams,
        state: MemoryState,
        lesson: WriteBatch,
        unrolling: Unrolling,
    ) -> tuple[MemoryState, WriteStats]:
        longest = lesson.longest_answer
        require(self.slots >= longest, f"ridge.slots must hold one whole answer: {longest} tokens.")
        # About a fifth of a row is its answer. Logits are computed for every possible target.
        max_targets = min(max(self.batch_tokens // 4, longest), self.slots)
        max_tokens = max(self.batch_tokens, lesson.rows.tokens.width)
        lesson = lesson.replace(rows=newest_answers(lesson.rows))
        batches = pack_rows(lesson, max_tokens, max_targets)
        split = split_model(model, state.fast_weights, lesson.prefix)

        def write_batch(state: MemoryState, batch: Batch) -> tuple[MemoryState, WriteStats]:
            nothing = WriteStats(jnp.zeros((), model.memory_dtype), jnp.int32(0), jnp.int32(0))
            return run_or(
                batch.targets.mask.any(),
                lambda: self._write_batch(split, params, state, batch, unrolling),
                (state, nothing),
            )

        state, each = unrolling.scan(write_batch, state, batches)
        counts = batches.targets.length
        loss = (each.loss * counts).sum() / jnp.maximum(counts.sum(), 1)
        return state, WriteStats(loss, each.slots.sum(), each.evicted.sum())

    def _write_batch(
        self,
        split: Split,
        params: RidgeParams,
        state: MemoryState,
        batch: Batch,
        unrolling: Unrolling,
    ) -> tuple[MemoryState, WriteStats]:
        hidden = run_trunk(split, batch)
        # The prefix is part of C, so one batch hardly changes it: the fit holds it still.
        shared = run_prefix(split, state.fast_weights).cache
        before = measure_fit(split, batch, hidden, state.fast_weights, shared)
        wrong = before.losses > self.floor
        needed = wrong.sum(dtype=jnp.int32)

        # Room is made before the fit, so that the newest rows are always stored whole. That is
        # costly, so a quarter of the slots are freed at once.
        room = self.slots - needed
        kept = jnp.minimum(room, 3 * self.slots // 4)
        used = jnp.where(state.rule_state > room, kept, state.rule_state)
        delta = run_or(
            used < state.rule_state,
            lambda: {site: compress(old, used) for site, old in state.fast_weights.items()},
            state.fast_weights,
        )
        keys = {s: k.astype(delta[s].a.dtype) * wrong[:, None] for s, k in before.keys.items()}
        directions = {
            site: write_directions(prior(params, site, k), delta[site].a, k, params.protection)
            for site, k in keys.items()
        }

        def loss(values: dict[Site, Array]) -> Array:
            trial = {s: extended(delta[s], directions[s].change(z)) for s, z in values.items()}
            losses = measure_fit(split, batch, hidden, trial, shared).losses
            return batch.mean(jnp.maximum(losses, self.floor))

        def descend(values: dict[Site, Array], _: Array) -> tuple[dict[Site, Array], None]:
            gradient = unrolling.inner(jax.grad(loss)(values))
            return {
                s: z - params.step_size * normalised(gradient[s]) for s, z in values.items()
            }, None

        zeros = jnp.zeros((len(wrong), hidden.shape[-1]), params.step_size.dtype)
        values, _ = unrolling.scan(descend, dict.fromkeys(delta, zeros), jnp.arange(self.steps))
        written = {
            site: append(delta[site], used, directions[site].change(z), wrong)
            for site, z in values.items()
        }
        stats = WriteStats(batch.mean(before.losses), needed, state.rule_state - used)
        return MemoryState(written, used + needed), stats
