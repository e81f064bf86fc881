"""The gated rule: each pair gets a slot of its own, which only a question like its own opens.

A write reads its rows once under θ₀. Each answer token's state in the middle of the model becomes a
key, and its value is what a few gradient steps add to the last state there. So no slot depends on
another, nor on the order of the writes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from jaxmem.batching import run_if, take
from jaxmem.data.arrays import load_arrays
from jaxmem.data.bundled import GATE, LEARNED_GATE
from jaxmem.errors import require, require_positive
from jaxmem.memory.bank import BAG, LONGEST_ANSWER, Bank, Entries, Slots, add, bags, question_hashes
from jaxmem.memory.calibration import token_statistics
from jaxmem.memory.factorisations import dot
from jaxmem.memory.gate import NEAREST, VIEW_SHARES, Encoder, fit_encoder, question_keys
from jaxmem.memory.learned import load_params, names_file
from jaxmem.memory.rows import Batch, WriteBatch, pack_rows
from jaxmem.memory.rule import MemoryState, WriteStats
from jaxmem.memory.unrolling import Unrolling
from jaxmem.models.decoder import Decoder
from jaxmem.models.forward import forward, run_layers
from jaxmem.models.signature import is_for
from jaxmem.models.slots import token_keys, unit
from jaxmem.settings import AUTO, Location

_LINE = 192  # tokens that go through the model at once
_TOKENS_PER_SLOT = 8
_OF_THE_GATE = ("threshold", "sharpness", "overlap")


class GatedParams(NamedTuple):
    """The calibrated parameters of `Gated`, which all episodes share."""

    token_weights: Float[Array, "vocab"]
    mark: Float[Array, ""]
    means: Float[Array, "views width"]
    whitenings: Float[Array, "views width width"]
    """These four are the `Encoder` of questions."""
    token_metric: Float[Array, "width width"]
    """P, the inverse covariance of the head's rows. With it, a step raises few other tokens."""
    threshold: Float[Array, ""]
    """θ"""
    sharpness: Float[Array, ""]
    """β"""
    overlap: Float[Array, ""]
    """λ"""
    step_size: Float[Array, ""]
    """η"""

    @property
    def encoder(self) -> Encoder:
        return Encoder(*self[: len(Encoder._fields)])


def log_odds_loss(logits: Float[Array, "n vocab"], targets: Int[Array, "n"]) -> Float[Array, "n"]:
    """log (1 − p) / p. Unlike the cross-entropy, it has a gradient where p is already near 1."""
    is_target = jnp.arange(logits.shape[-1]) == targets[:, None]
    others = jax.nn.logsumexp(jnp.where(is_target, -jnp.inf, logits), -1)
    return others - (logits * is_target).sum(-1)


def fit_values(
    model: Decoder,
    params: GatedParams,
    hidden: Float[Array, "n width"],
    targets: Int[Array, "n"],
    steps: int,
    unrolling: Unrolling,
) -> tuple[Float[Array, "n width"], Float[Array, "n"]]:
    """v ← v − (η ‖h‖ / steps) unit(P ∇ℓ(h + v)), from v = 0. Also each cross-entropy before it."""
    length = params.step_size / steps * jnp.sqrt((hidden**2).sum(1, keepdims=True) + 1e-24)

    def loss(values: Array) -> tuple[Array, Array]:
        each = log_odds_loss(model.unembed(hidden + values), targets)
        return each.sum(), jax.nn.softplus(each)

    def step(values: Array, _: Array) -> tuple[Array, Array]:
        gradient, cross_entropies = jax.grad(loss, has_aux=True)(values)
        direction = unit(dot(unrolling.inner(gradient), params.token_metric))
        return values - (length * direction).astype(values.dtype), cross_entropies

    values, losses = unrolling.scan(step, jnp.zeros_like(hidden), jnp.arange(steps))
    return values, losses[0]


@dataclass(frozen=True)
class Gated:
    """Stores each pair in a slot of a bank that grows, behind a gate that reads the question."""

    threshold: float = 0.33
    """θ: the score at which a slot's gate starts to open."""
    overlap: float = 0.45
    """λ: the part of a score that is from shared tokens. The rest is the questions' cosine."""
    sharpness: float = 200.0
    """β: how fast it opens, and how much the nearest slot outweighs the next."""
    step: float = 2.0
    """η: the length of all inner steps together, as a share of the residual stream's norm."""
    steps: int = 3
    slots: int = 256
    """The bank's first size."""
    rewording: float = 100.0
    """γ: how much the cosine ignores the directions in which wordings of one question differ."""
    damping: float = 0.3
    calibration_questions: int = 8192
    learned: Location = AUTO
    """Parameters from `jaxmem train`, in place of a calibration and the settings that it uses.
    `auto` is the bundled gate, for its own model, while the gate's settings are as here."""

    learnable: ClassVar = ("threshold", "sharpness", "step_size")
    positive: ClassVar = learnable
    """Parameters that are trained as logarithms."""
    schedule: ClassVar = ("steps",)
    """Settings that learned parameters are fitted to, but do not hold."""
    superseded: ClassVar = (
        *("threshold", "overlap", "sharpness", "step"),
        *("rewording", "damping", "calibration_questions"),
    )
    """Settings that learned parameters take the place of."""

    def __post_init__(self) -> None:
        require_positive(self, "sharpness", "step", "steps", "damping")
        require(0 < self.threshold < 1, "threshold must be above 0 and below 1.")
        require(0 <= self.overlap <= 1, "overlap must be from 0 to 1.")
        require(self.slots >= NEAREST, f"slots must be {NEAREST} or more.")
        require(self.rewording >= 0, "rewording must be 0 or more.")
        require(self.calibration_questions >= 16, "calibration_questions must be 16 or more.")

    def calibrate(self, model: Decoder, generic: WriteBatch) -> Encoder:
        with jax.ensure_compile_time_eval():
            rows = take(generic.rows, slice(self.calibration_questions))
            questions = rows.questions
        dtype = model.memory_dtype
        return fit_encoder(model, questions, rows.sources, self.rewording, self.damping, dtype)

    def prepare(self, model: Decoder, generic: WriteBatch, key: Array) -> GatedParams:
        if names_file(self):
            return load_params(Path(self.learned), GatedParams, self, model, generic.prefix)

        def as_usual(*names: str) -> bool:
            return all(getattr(self, name) == getattr(Gated, name) for name in names)

        arrays: dict[str, Any] = {name: getattr(self, name) for name in _OF_THE_GATE}
        if as_usual("rewording", "damping", "calibration_questions") and is_for(GATE, model):
            arrays |= load_arrays(GATE)[0]
            arrays |= load_arrays(LEARNED_GATE)[0] if as_usual("learned", *_OF_THE_GATE) else {}
        else:
            arrays |= self.calibrate(model, generic)._asdict()
        arrays |= {"token_metric": token_statistics(model)[1], "step_size": self.step}
        return GatedParams(**{k: jnp.asarray(x, model.memory_dtype) for k, x in arrays.items()})

    def init(self, model: Decoder, params: GatedParams) -> MemoryState:
        width, dtype = model.config.width, model.memory_dtype
        none, size = jnp.zeros((self.slots, 2), jnp.uint32), _TOKENS_PER_SLOT * self.slots
        keys = jnp.zeros((self.slots, len(VIEW_SHARES) * width), dtype)
        slots = Slots(keys, jnp.zeros((self.slots, BAG), jnp.int32), none)
        factor = jnp.zeros((size, width), dtype)
        entries = Entries(factor, factor, jnp.zeros(size, jnp.int32))
        gate = params.encoder, params.threshold, params.sharpness, params.overlap
        return MemoryState(Bank(slots, entries, *gate))

    def write(
        self,
        model: Decoder,
        params: GatedParams,
        state: MemoryState,
        lesson: WriteBatch,
        unrolling: Unrolling,
    ) -> tuple[MemoryState, WriteStats]:
        require(
            lesson.longest_answer <= LONGEST_ANSWER,
            f"The gated rule writes answers of up to {LONGEST_ANSWER * 3 // 4} tokens.",
        )
        bank: Bank = state.fast_weights
        rows = lesson.rows.where(lesson.rows.real)
        asked = question_hashes(bank.encoder, rows.questions)
        newest = ~jnp.triu((asked[:, None] == asked).all(-1), 1).any(1)
        rows = rows.where(newest)
        keys = question_keys(model, bank.encoder, rows.questions)
        slots = Slots(keys, bags(rows.questions, rows.contexts), asked * newest[:, None])

        size = min(max(_LINE, rows.tokens.width), rows.targets.size)
        lines = pack_rows(lesson.replace(rows=rows), size, max(size // 3, lesson.longest_answer))
        prefix = forward(model, take(lesson.prefix, None), {}).cache

        def entries_of(line: Batch) -> tuple[Entries, Array]:
            (ids, mask), (targets, real) = line.tokens, line.targets
            read = run_layers(
                model,
                model.runs,
                model.embed(ids),
                mask,
                {},
                prefix=prefix,
                segments=line.segments,
                places=line.places,
            )
            values, losses = fit_values(
                model, params, read.hidden[0], targets, self.steps, unrolling
            )
            keys = token_keys(read.middle[0], bank.encoder.means[1])
            owners = ((line.rows + 1) * real).astype(jnp.int32)
            return Entries(
                keys, values * line.weights[:, None], owners
            ), losses * line.weights * real

        def step(_: None, line: Batch) -> tuple[None, tuple[Entries, Array]]:
            return None, run_if(line.targets.mask.any(), entries_of, line)

        entries, losses = jax.tree.map(
            lambda x: rearrange(x, "lines targets ... -> (lines targets) ..."),
            unrolling.scan(step, None, lines)[1],
        )
        bank, fits = add(bank, slots, entries)
        loss = losses.sum() / jnp.maximum(entries.used.sum(), 1)
        filled = slots.used.sum(dtype=jnp.int32)
        # An infinite loss has the write rejected whole.
        return MemoryState(bank), WriteStats(jnp.where(fits, loss, jnp.inf), filled, jnp.int32(0))
