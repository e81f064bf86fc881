"""The ridge rule: an MLP's down projection as a key-value store.

Each new key is written along the direction that least disturbs ordinary text and all earlier keys.
This is recursive least squares, which MEMIT and AlphaEdit brought to editing language models.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, Float

from jaxmem.errors import require, require_positive
from jaxmem.memory import slots
from jaxmem.memory.calibration import calibrate
from jaxmem.memory.objective import Split, measure_fit, run_trunk, split_model
from jaxmem.memory.rows import Batch, Lesson, newest_answers, pack_rows
from jaxmem.memory.rule import MemoryState, WriteStats, memory_dtype, sites_of
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import LowRank, Site


class RidgeParams(NamedTuple):
    inverse_moments: dict[Site, Float[Array, "inputs inputs"]]
    """C⁻¹, where C is the damped second moment of the keys of ordinary text."""
    strength: Float[Array, ""]
    """λ"""
    step_size: Float[Array, ""]
    """η"""
    protection: Float[Array, ""]
    """w"""


def damped_inverse(moment: Float[Array, "f f"], damping: float) -> Float[Array, "f f"]:
    """(C + damping · trace(C)/f · I)⁻¹"""
    identity = jnp.eye(len(moment), dtype=moment.dtype)
    return cho_solve(cho_factor(moment + damping * moment.diagonal().mean() * identity), identity)


def normalised(gradient: Float[Array, "keys width"]) -> Float[Array, "keys width"]:
    """g_i / (‖g_i‖ + 0.1 max_j ‖g_j‖): every key moves about as far, unless it hardly matters."""
    norms = jnp.sqrt((gradient**2).sum(-1, keepdims=True) + 1e-24)
    return gradient / (norms + 0.1 * norms.max())


@dataclass(frozen=True)
class Ridge:
    """Δ ← Δ + A Z, where A = (M + KᵀK)⁻¹ Kᵀ reaches the keys K, and Z is fitted to the answers.

    The rule's state is the number of slots in use. M lives in the slots too: see `memory.slots`.
    """

    layers: tuple[int, ...] = (-4, -3, -2, -1)
    slots: int = 1024
    """The rank of Δ. Each answer token that the model gets wrong takes one."""
    strength: float = 500.0
    """λ: ordinary text weighs as much as this many written keys."""
    step: float = 0.03
    """η, as a share of the residual stream's norm."""
    steps: int = 10
    protection: float = 10.0
    """w: once written, a key weighs this many times as much as a new one."""
    floor: float = 0.1
    """A token whose cross-entropy is below this is known: it takes no slot and does not push."""
    batch_tokens: int = 512
    """The write batch: rows are fitted together until they hold this many tokens."""
    damping: float = 0.02
    calibration_tokens: float = 4.0
    """Tokens of ordinary text to calibrate on, for each dimension of a key."""

    def __post_init__(self) -> None:
        require_positive(self, "slots", "strength", "step", "steps", "floor", "batch_tokens")
        require_positive(self, "protection", "damping", "calibration_tokens")

    def prepare(self, model: Decoder, generic: Lesson, key: Array) -> RidgeParams:
        tokens = round(self.calibration_tokens * model.config.mlp_width)
        measured = calibrate(model, sites_of(model, self.layers, ["down"]), generic, tokens)
        return RidgeParams(
            {site: damped_inverse(c, self.damping) for site, c in measured.moments.items()},
            jnp.asarray(self.strength, memory_dtype(model)),
            self.step * measured.residual_norm,
            jnp.asarray(self.protection, memory_dtype(model)),
        )

    def init(self, model: Decoder, params: RidgeParams) -> MemoryState:
        config, dtype = model.config, memory_dtype(model)
        empty = LowRank(
            jnp.zeros((config.mlp_width, self.slots), dtype),
            jnp.zeros((self.slots, config.width), dtype),
        )
        return MemoryState(dict.fromkeys(params.inverse_moments, empty), jnp.int32(0))

    def write(
        self, model: Decoder, params: RidgeParams, state: MemoryState, lesson: Lesson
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
            nothing = WriteStats(jnp.zeros((), memory_dtype(model)), jnp.int32(0), jnp.int32(0))
            return jax.lax.cond(
                batch.targets.mask.any(),
                lambda: self._write_batch(split, params, state, batch),
                lambda: (state, nothing),
            )

        state, each = jax.lax.scan(write_batch, state, batches)
        counts = batches.targets.length
        loss = (each.loss * counts).sum() / jnp.maximum(counts.sum(), 1)
        return state, WriteStats(loss, each.slots.sum(), each.evicted.sum())

    def _write_batch(
        self, split: Split, params: RidgeParams, state: MemoryState, batch: Batch
    ) -> tuple[MemoryState, WriteStats]:
        hidden = run_trunk(split, batch)
        before = measure_fit(split, batch, hidden, state.fast_weights)
        wrong = before.losses > self.floor
        needed = wrong.sum(dtype=jnp.int32)

        # Room is made before the fit, so that the newest rows are always stored whole.
        used = jnp.minimum(state.rule_state, self.slots - needed)
        delta = jax.lax.cond(
            used < state.rule_state,
            lambda: {site: slots.compress(old, used) for site, old in state.fast_weights.items()},
            lambda: state.fast_weights,
        )
        directions = {
            site: slots.write_directions(
                inverse / params.strength,
                delta[site].a,
                before.keys[site].astype(inverse.dtype) * wrong[:, None],
                params.protection,
            )
            for site, inverse in params.inverse_moments.items()
        }
        count = jnp.maximum(batch.targets.length, 1)

        def loss(values: dict[Site, Array]) -> Array:
            trial = {
                s: slots.extended(delta[s], directions[s].change(z)) for s, z in values.items()
            }
            losses = measure_fit(split, batch, hidden, trial).losses
            return jnp.maximum(losses, self.floor).sum() / count

        def descend(values: dict[Site, Array], _: None) -> tuple[dict[Site, Array], None]:
            gradient = jax.grad(loss)(values)
            return {
                s: z - params.step_size * normalised(gradient[s]) for s, z in values.items()
            }, None

        zeros = jnp.zeros((len(wrong), hidden.shape[-1]), params.step_size.dtype)
        values, _ = jax.lax.scan(descend, dict.fromkeys(delta, zeros), length=self.steps)
        written = {
            site: slots.append(delta[site], used, directions[site].change(z), wrong)
            for site, z in values.items()
        }
        stats = WriteStats(before.losses.sum() / count, needed, state.rule_state - used)
        return MemoryState(written, used + needed), stats
