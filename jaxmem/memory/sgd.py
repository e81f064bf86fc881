"""The TMEM paper's write rule (arXiv 2606.04536): a few epochs of SGD on B, with A frozen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxmem.batching import in_batches, run_if
from jaxmem.errors import require_positive
from jaxmem.memory.objective import measure_fit, run_trunk, split_model
from jaxmem.memory.rows import Batch, Lesson, as_batch
from jaxmem.memory.rule import MemoryState, WriteStats, memory_dtype, sites_of
from jaxmem.memory.subspace import random_subspace, svd_subspace
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights, LowRank, Site


class SgdParams(NamedTuple):
    initial: FastWeights
    """The subspace A, and B₀ = 0."""
    learning_rate: Float[Array, ""]


class _Training(NamedTuple):
    b: dict[Site, Array]
    optimizer_state: optax.OptState


@dataclass(frozen=True)
class Sgd:
    """Fits B to the answer tokens. The defaults are the paper's.

    It gives no LoRA scale, loss mask or clipping: ours are 1, the answer's tokens, and none.
    """

    layers: tuple[int, ...] = (-4, -3, -2, -1)
    projections: tuple[str, ...] = ("gate", "up", "down")
    rank: int = 6
    subspace: Literal["svd", "random"] = "svd"
    learning_rate: float = 5e-4
    epochs: int = 5
    batch: int = 16
    optimizer: Callable[[Array], optax.GradientTransformation] = optax.sgd
    """From a learning rate to any Optax transform. Its state starts afresh with each write."""

    def __post_init__(self) -> None:
        require_positive(self, "rank", "learning_rate", "epochs", "batch")

    def prepare(self, model: Decoder, generic: Lesson, key: Array) -> SgdParams:
        dtype, initial = memory_dtype(model), {}
        for index, site in enumerate(sites_of(model, self.layers, self.projections)):
            weight = model.weight(site).astype(dtype)
            if self.subspace == "svd":
                a = svd_subspace(weight, self.rank)
            else:
                a = random_subspace(weight, self.rank, jax.random.fold_in(key, index))
            initial[site] = LowRank(a, jnp.zeros((a.shape[1], weight.shape[1]), dtype))
        return SgdParams(initial, jnp.asarray(self.learning_rate, dtype))

    def init(self, model: Decoder, params: SgdParams) -> MemoryState:
        return MemoryState(params.initial)

    def write(
        self, model: Decoder, params: SgdParams, state: MemoryState, lesson: Lesson
    ) -> tuple[MemoryState, WriteStats]:
        rows = lesson.rows.real_first()
        size = min(self.batch, len(rows.real))
        batches = jax.vmap(partial(as_batch, max_targets=size * lesson.longest_answer))(
            in_batches(rows, size)
        )
        split = split_model(model, state.fast_weights, lesson.prefix)
        trunks = jax.lax.map(
            lambda batch: run_if(batch.targets.mask.any(), partial(run_trunk, split), batch),
            batches,
        )
        optimizer = self.optimizer(params.learning_rate)

        def with_b(b: dict[Site, Array]) -> FastWeights:
            return {site: LowRank(old.a, b[site]) for site, old in state.fast_weights.items()}

        def loss(b: dict[Site, Array], batch: Batch, hidden: Array) -> Array:
            losses = measure_fit(split, batch, hidden, with_b(b)).losses
            return losses.sum() / jnp.maximum(batch.targets.length, 1)

        def update(now: _Training, batch: Batch, hidden: Array) -> tuple[_Training, Array]:
            value, gradient = jax.value_and_grad(loss)(now.b, batch, hidden)
            updates, optimizer_state = optimizer.update(gradient, now.optimizer_state, now.b)
            return _Training(optax.apply_updates(now.b, updates), optimizer_state), value

        def step(now: _Training, inputs: tuple[Batch, Array]) -> tuple[_Training, Array]:
            # A batch of padding takes no step at all: momentum would move B even with no gradient.
            def skip(now: _Training, *_: object) -> tuple[_Training, Array]:
                return now, jnp.zeros((), memory_dtype(model))

            return jax.lax.cond(inputs[0].targets.mask.any(), update, skip, now, *inputs)

        def epoch(now: _Training, _: None) -> tuple[_Training, Array]:
            return jax.lax.scan(step, now, (batches, trunks))

        b = {site: change.b for site, change in state.fast_weights.items()}
        end, losses = jax.lax.scan(epoch, _Training(b, optimizer.init(b)), length=self.epochs)
        counts = batches.targets.length
        first_loss = (losses[0] * counts).sum() / jnp.maximum(counts.sum(), 1)
        return MemoryState(with_b(end.b)), WriteStats(first_loss, jnp.int32(0), jnp.int32(0))
