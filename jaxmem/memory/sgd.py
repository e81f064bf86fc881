"""The TMEM paper's write rule (arXiv 2606.04536): a few epochs of SGD on B, with A frozen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxmem.batching import in_batches, run_if, run_or, take
from jaxmem.errors import require_positive
from jaxmem.memory.learned import load_params
from jaxmem.memory.objective import Split, measure_fit, run_prefix, run_trunk, split_model
from jaxmem.memory.rows import Batch, WriteBatch, pack_rows
from jaxmem.memory.rule import MemoryState, WriteStats, sites_of
from jaxmem.memory.unrolling import Unrolling
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights, LowRank, Site
from jaxmem.models.forward import Cache
from jaxmem.settings import NOWHERE, Location


class SgdParams(NamedTuple):
    """The parameters of `Sgd`, which all episodes share and meta-training can learn."""

    subspace: dict[Site, Float[Array, "inputs rank"]]
    """A"""
    initial_b: dict[Site, Float[Array, "rank outputs"]]
    """B₀, which is 0 until it is trained."""
    learning_rate: Float[Array, ""]
    step_scales: dict[Site, Float[Array, "rank"]]
    """A factor on the step of each row of B, which is 1 until it is trained."""


def svd_subspace(weight: Float[Array, "inputs outputs"], rank: int) -> Float[Array, "inputs rank"]:
    """TMEM's A₀ = Σ_r V_rᵀ, transposed: the input directions that W amplifies most, times σ."""
    directions, strengths, _ = jnp.linalg.svd(weight, full_matrices=False)
    return directions[:, :rank] * strengths[:rank]


def random_subspace(
    weight: Float[Array, "inputs outputs"], rank: int, key: Array
) -> Float[Array, "inputs rank"]:
    """Gaussian directions of about unit length."""
    inputs = len(weight)
    return jax.random.normal(key, (inputs, rank), weight.dtype) * inputs**-0.5


def adam(learning_rate: Array) -> optax.GradientTransformation:
    """Adam that can be differentiated: Optax's default takes the root of an exact zero."""
    return optax.adam(learning_rate, eps_root=1e-8)


class _Factors(NamedTuple):
    """The factors that a write trains."""

    a: dict[Site, Array]
    """Empty while A is frozen."""
    b: dict[Site, Array]


class _SgdState(NamedTuple):
    factors: _Factors
    optimizer_state: optax.OptState


def _loss_and_gradient(
    split: Split,
    delta: Callable[[_Factors], FastWeights],
    factors: _Factors,
    lines: Batch,
    hidden: Array,
    unrolling: Unrolling,
) -> tuple[Array, _Factors]:
    """Summed a line at a time, so empty lines are skipped. The prefix runs once for them all."""
    shared, through_prefix = jax.vjp(lambda f: run_prefix(split, delta(f)).cache.runs, factors)

    def loss(inputs: tuple[_Factors, Any], line: Batch, hidden: Array) -> Array:
        cache = Cache(inputs[1], split.prefix.cache.mask)
        mean = line.mean(measure_fit(split, line, hidden, delta(inputs[0]), cache).losses)
        return mean * line.targets.length / jnp.maximum(lines.targets.length.sum(), 1)

    def add(total: Any, inputs: tuple[Batch, Array]) -> tuple[Any, None]:
        def added() -> Any:
            return jax.tree.map(
                jnp.add, total, jax.value_and_grad(loss)((factors, shared), *inputs)
            )

        return run_or(inputs[0].targets.mask.any(), added, total), None

    zeros = jnp.zeros((), hidden.dtype), jax.tree.map(jnp.zeros_like, (factors, shared))
    (value, (direct, of_prefix)), _ = unrolling.scan(add, zeros, (lines, hidden))
    return value, jax.tree.map(jnp.add, direct, *through_prefix(of_prefix))


@dataclass(frozen=True)
class Sgd:
    """TMEM's write rule: B ← B − η ∇_B L on the answer tokens, with A frozen.

    The defaults are the paper's. It gives no LoRA scale, loss mask or clipping: ours are 1, the
    answer's tokens, and none.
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
    train_a: bool = False
    """Fit A too, as plain LoRA does."""
    line_tokens: int = 256
    """A step's rows go through the model this many tokens at a time. It changes only the speed."""
    learned: Location = NOWHERE
    """Parameters from `jaxmem train`, in place of the layers, subspace and learning rate."""

    learnable: ClassVar = SgdParams._fields
    positive: ClassVar = ("learning_rate", "step_scales")
    """Parameters that are trained as logarithms."""
    schedule: ClassVar = ("epochs", "batch", "optimizer")
    """Settings that learned parameters are fitted to, but do not hold."""
    superseded: ClassVar = ("layers", "projections", "rank", "subspace", "learning_rate")
    """Settings that learned parameters take the place of."""

    def __post_init__(self) -> None:
        require_positive(self, "rank", "learning_rate", "epochs", "batch", "line_tokens")

    def sites(self, config: DecoderConfig) -> list[Site]:
        """The matrices that Δ changes.

        Args:
            config: the model's shape.

        Returns:
            Each of `projections` in each of `layers`.
        """
        return sites_of(config, self.layers, self.projections)

    def prepare(self, model: Decoder, generic: WriteBatch, key: Array) -> SgdParams:
        """Chooses A at each site and sets B₀ = 0, or loads the `learned` parameters.

        Args:
            model: θ₀.
            generic: ordinary pairs. Only their prefix is used, to check learned parameters.
            key: the PRNG key for a random subspace.

        Returns:
            A, B₀, the learning rate and the step scales.
        """
        if self.learned:
            return load_params(Path(self.learned), SgdParams, self, model, generic.prefix)
        dtype = model.memory_dtype
        params = SgdParams({}, {}, jnp.asarray(self.learning_rate, dtype), {})
        for index, site in enumerate(self.sites(model.config)):
            weight = model.weight(site).astype(dtype)
            if self.subspace == "svd":
                a = svd_subspace(weight, self.rank)
            else:
                a = random_subspace(weight, self.rank, jax.random.fold_in(key, index))
            params.subspace[site] = a
            params.initial_b[site] = jnp.zeros((a.shape[1], weight.shape[1]), dtype)
            params.step_scales[site] = jnp.ones(a.shape[1], dtype)
        return params

    def init(self, model: Decoder, params: SgdParams) -> MemoryState:
        """Makes the initial memory.

        Args:
            model: unused.
            params: the result of `prepare`.

        Returns:
            A memory with the factors A and B₀ at each site.
        """
        return MemoryState({s: LowRank(a, params.initial_b[s]) for s, a in params.subspace.items()})

    def _packed(self, lesson: WriteBatch) -> Batch:
        """[batches, lines, ...]: each step's rows end to end, so that padding costs little."""
        rows, longest = lesson.rows.real_first(), lesson.longest_answer
        size, width = min(self.batch, len(rows.real)), rows.tokens.width
        tokens = min(max(self.line_tokens, width), size * width)
        # All of a text is targets, but only about a fifth of a pair.
        targets = tokens if longest >= width - 1 else max(tokens // 4, longest)
        return jax.lax.map(
            lambda some: pack_rows(lesson.replace(rows=some), tokens, targets),
            in_batches(rows, size),
        )

    def write(
        self,
        model: Decoder,
        params: SgdParams,
        state: MemoryState,
        lesson: WriteBatch,
        unrolling: Unrolling,
    ) -> tuple[MemoryState, WriteStats]:
        """Runs `epochs` passes of the optimiser over the rows, `batch` rows in a step.

        Args:
            model: θ₀.
            params: the result of `prepare`.
            state: the memory so far.
            lesson: the rows to write.
            unrolling: how an outer gradient passes through the steps.

        Returns:
            The new memory, and statistics whose `loss` is the mean of the first epoch.
        """
        batches = self._packed(lesson)
        split = split_model(model, state.fast_weights, lesson.prefix)

        def through_trunk(line: Batch) -> Array:
            return run_if(line.targets.mask.any(), partial(run_trunk, split), line)

        trunks = jax.lax.map(partial(jax.lax.map, through_trunk), batches)
        optimizer = self.optimizer(params.learning_rate)

        def delta(new: _Factors) -> FastWeights:
            old = state.fast_weights
            return {site: LowRank(new.a.get(site, old[site].a), new.b[site]) for site in old}

        def update(now: _SgdState, batch: Batch, hidden: Array) -> tuple[_SgdState, Array]:
            value, gradient = unrolling.inner(
                _loss_and_gradient(split, delta, now.factors, batch, hidden, unrolling)
            )
            steps, optimizer_state = optimizer.update(gradient, now.optimizer_state, now.factors)
            scaled = {site: params.step_scales[site][:, None] * x for site, x in steps.b.items()}
            factors = jax.tree.map(jnp.add, now.factors, steps._replace(b=scaled))
            return _SgdState(factors, optimizer_state), value

        def step(now: _SgdState, number: Array) -> tuple[_SgdState, Array]:
            # A batch of padding takes no step at all: momentum would move B even with no gradient.
            batch, hidden = take((batches, trunks), number % len(trunks))
            skipped = now, jnp.zeros((), model.memory_dtype)
            return run_or(batch.targets.mask.any(), partial(update, now, batch, hidden), skipped)

        a = {site: change.a for site, change in state.fast_weights.items() if self.train_a}
        first = _Factors(a, {site: change.b for site, change in state.fast_weights.items()})
        numbers = jnp.arange(self.epochs * len(trunks))
        end, losses = unrolling.scan(step, _SgdState(first, optimizer.init(first)), numbers)
        counts = batches.targets.length.sum(1)
        first_loss = (losses[: len(counts)] * counts).sum() / jnp.maximum(counts.sum(), 1)
        return MemoryState(delta(end.factors)), WriteStats(first_loss)
