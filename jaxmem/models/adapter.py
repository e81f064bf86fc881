"""An outer adapter: a slow, trained, low-rank change to θ₀. Every episode's Δ goes on top of it.

    W′ = W + (α / r) (A B − A₀ B₀)

So W′ is W at the start, whatever A₀ and B₀ are, and the trained change has rank 2r at most.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmem.batching import take
from jaxmem.errors import require, require_positive, unknown
from jaxmem.models.attention import at_least_float32
from jaxmem.models.collectives import unsharded
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights, LowRank, Site
from jaxmem.models.parts import PROJECTIONS, projection_shape, projections_of

Factors = dict[str, LowRank]
"""For each projection, A and B with a leading axis of the adapted layers."""
Matrix = Float[Array, "inputs outputs"]

_dot = partial(jnp.matmul, precision="highest")


def singular_factors(w: Matrix, which: slice) -> LowRank:
    """A = U √Σ and B = √Σ Vᵀ, for some of the singular values, which come largest first."""
    u, values, vt = jnp.linalg.svd(w, full_matrices=False)
    roots = jnp.sqrt(values[which])
    return LowRank(u[:, which] * roots, roots[:, None] * vt[which])


def geometric_part(w: Matrix, rank: int, sparsity: float) -> Matrix:
    """GeoRA's (arXiv 2601.09361): the entries that are small in W, or in its principal part."""

    def smallest(x: Array) -> Array:
        return jnp.abs(x) <= jnp.quantile(jnp.abs(x), float(sparsity))

    return w * (smallest(_dot(*singular_factors(w, slice(rank)))) | smallest(w))


@dataclass(frozen=True)
class Adapter:
    """The settings of the outer adapter, with its initialisation and merging."""

    start: Literal["lora", "pissa", "milora", "geora"] = "lora"
    rank: int = 16
    alpha: float = 32.0
    sparsity: float = 0.2
    """GeoRA's ρ."""
    projections: tuple[str, ...] = tuple(PROJECTIONS)
    top_layers: int = 0
    """Adapt only so many, and no backward pass goes below them. 0 adapts all."""

    def __post_init__(self) -> None:
        require_positive(self, "rank", "alpha")
        require(0 < self.sparsity <= 1, "sparsity must be above 0 and at most 1.")
        require(self.top_layers >= 0, "top_layers must be 0 or more.")
        require(bool(self.projections), "projections must name at least one.")
        for name in set(self.projections) - set(PROJECTIONS):
            raise unknown("projection", name, PROJECTIONS)

    def factors(self, w: Matrix, key: Array) -> LowRank:
        """A₀ and B₀ of one matrix."""
        (inputs, outputs), rank = w.shape, self.rank
        if self.start == "lora":
            a = jax.random.normal(key, (inputs, rank), w.dtype) * inputs**-0.5
            return LowRank(a, jnp.zeros((rank, outputs), w.dtype))
        if self.start == "geora":
            w = geometric_part(w, rank, self.sparsity)
        return singular_factors(w, slice(-rank, None) if self.start == "milora" else slice(rank))

    def first_layer(self, model: Decoder) -> int:
        layers = model.config.layers
        require(self.top_layers <= layers, f"adapter.top_layers must be at most {layers}.")
        return -self.top_layers % layers

    def _layers(self, model: Decoder, name: str) -> list[int]:
        """Gated DeltaNet has no q, k, v or o, so there the MLP is adapted alone."""
        config = model.config
        layers = range(self.first_layer(model), config.layers)
        for layer in layers if name in ("gate", "up", "down") else ():
            require(
                not config.has_experts(layer),
                f"Layer {layer} has a mixture of experts in place of the projection {name}. "
                'Set adapter.projections to some of ["q", "k", "v", "o"].',
            )
        return [layer for layer in layers if name in projections_of(config, layer)]

    def init(self, model: Decoder, key: Array) -> Factors:
        def of_layers(name: str, key: Array) -> LowRank:
            shape = projection_shape(model.config, name)
            require(
                self.rank <= min(shape),
                f"adapter.rank must be at most {min(shape)}, the size of the projection {name}.",
            )
            every = [run.params.projections.get(name) for run in model.runs]
            weights = jnp.concatenate(
                [x.matrix.reshape(-1, *shape) for x in every if x is not None]
            )
            weights = weights[-len(self._layers(model, name)) :]
            keys = jax.random.split(key, len(weights))
            return jax.lax.map(
                lambda x: self.factors(at_least_float32(x[0]), x[1]), (weights, keys)
            )

        keys = dict(zip(PROJECTIONS, jax.random.split(key, len(PROJECTIONS)), strict=True))
        names = [name for name in self.projections if self._layers(model, name)]
        require(bool(names), "The adapted layers are Gated DeltaNet, which has no q, k, v or o.")
        return {name: of_layers(name, keys[name]) for name in names}

    def change(self, now: LowRank, start: LowRank) -> Matrix:
        """(α / r) (A B − A₀ B₀), in a form that subtracts no two large products."""
        moved = _dot(now.a - start.a, now.b) + _dot(start.a, now.b - start.b)
        return self.alpha / self.rank * moved

    def merged(self, model: Decoder, now: Factors, start: Factors) -> Decoder:
        """The sum is taken in float32, and only then rounded to the model's type.

        A matrix in int8 keeps its scales, and becomes floats.
        """
        changes, first, dtype = {}, self.first_layer(model), model.embedding[...].dtype
        model = model.cut_at(first)
        for run in (run for run in model.runs if run.layers.start >= first):
            for name in (name for name in now if name in run.params.projections):
                place = self._layers(model, name).index(run.layers.start)
                layers = slice(place, place + len(run.layers))
                linear = run.params.projections[name]
                change = self.change(*map(linear.part_of, take((now[name], start[name]), layers)))
                if linear.scale is not None:
                    change /= linear.scale[...][..., None, :]
                changes[id(linear.weight)] = change.mT if linear.by_output else change

        def changed(param: nnx.Param) -> nnx.Param:
            if (change := changes.get(id(param))) is None:
                return param
            return jax.tree.map(lambda w: (w + change.reshape(w.shape)).astype(dtype), param)

        return jax.tree.map(changed, model, is_leaf=lambda x: isinstance(x, nnx.Param))

    def unmerged(self, model: Decoder, now: Factors) -> FastWeights:
        """The change of a `lora` start, as factors. Their gradient needs none of a whole W."""
        scale = self.alpha / self.rank
        return {
            Site(layer, name): LowRank(a[n], scale * b[n])
            for name, (a, b) in now.items()
            for n, layer in enumerate(self._layers(model, name))
        }


def as_fast_weights(model: Decoder, factors: Factors) -> FastWeights:
    """What `with_factors` adds, as a Δ, which needs no second copy of the weights."""
    layers, rank = max(b.shape[:2] for _, b in factors.values())
    unscaled = Adapter(rank=rank, alpha=rank, top_layers=layers)
    return jax.device_put(unscaled.unmerged(model, jax.device_get(factors)))


def with_factors(model: Decoder, factors: Factors) -> Decoder:
    """W + A B, on as many of the top layers as there are factors for."""
    if not factors:
        return model
    layers, rank = max(b.shape[:2] for _, b in factors.values())
    adapter = Adapter(rank=rank, alpha=rank, top_layers=layers)
    whole = unsharded(model, model.config.width)
    return adapter.merged(whole, factors, jax.tree.map(jnp.zeros_like, factors))
