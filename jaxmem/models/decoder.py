"""The decoder's parameters: an embedding, runs of layers, and a head."""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmem.batching import take
from jaxmem.models.attention import at_least_float32
from jaxmem.models.collectives import add_up, fan_out, gather, unsharded
from jaxmem.models.config import DecoderConfig
from jaxmem.models.fast_weights import Site
from jaxmem.models.layers import Layer
from jaxmem.models.mesh import MODEL
from jaxmem.models.parts import RMSNorm, Source, require_site, weights_first
from jaxmem_kernels.reference import precision_for


class Run(struct.PyTreeNode):
    """Consecutive layers. Several are stacked on a leading axis and scanned; one is just called."""

    params: Layer
    layers: range = struct.field(pytree_node=False)

    def part(self, layers: range) -> "Run":
        if layers == self.layers:
            return self
        start = layers.start - self.layers.start
        index = start if len(layers) == 1 else slice(start, start + len(layers))
        return Run(take(self.params, index), layers)


class Decoder(nnx.Module):
    """θ₀, as a read-only pytree for plain `jax` transforms.

    With `scan_layers` consecutive layers of one shape form a run, which compiles in the time of
    one. Otherwise each is its own run, which decodes faster on a CPU, where a scan copies weights.
    """

    def __init__(self, config: DecoderConfig, source: Source, *, scan_layers: bool) -> None:
        def table(name: str) -> nnx.Param:
            values = source(f"{name}.weight", (config.vocab_size, config.width))
            return nnx.Param(values, logical_axes=("vocab", "embed"))

        def run(layers: range) -> Run:
            def stacked(name: str, shape: tuple[int, ...]) -> Array:
                arrays = [source(f"model.layers.{index}.{name}", shape) for index in layers]
                return arrays[0] if len(layers) == 1 else jnp.stack(arrays)

            return Run(Layer(config, layers.start, stacked, by_output=not scan_layers), layers)

        self.config = config
        self.embedding = table("model.embed_tokens")
        self.head = None if config.tied_head else table("lm_head")
        self.norm = RMSNorm(config, source, "model.norm", config.width)

        def shape_of(layer: int) -> object:
            return config.kind(layer) if scan_layers else layer

        alike = (list(layers) for _, layers in itertools.groupby(range(config.layers), shape_of))
        self.runs = nnx.data(tuple(run(range(layers[0], layers[-1] + 1)) for layers in alike))

    @property
    def memory_dtype(self) -> jnp.dtype:
        """Δ is float32 even over a bfloat16 model, and float64 over a float64 one."""
        return jnp.promote_types(self.embedding[...].dtype, jnp.float32)

    @property
    def dtype_name(self) -> str:
        """The `dtype` that `load_model` would be given."""
        linears = (x for run in self.runs for x in run.params.projections.values())
        quantised = any(linear.scale is not None for linear in linears)
        return "int8" if quantised else self.embedding[...].dtype.name

    def tensors(self) -> Iterator[tuple[str, Array]]:
        """Every parameter, with the name and shape that `source` was asked for."""
        yield "model.embed_tokens.weight", self.embedding[...]
        yield from self.norm.tensors()
        if self.head is not None:
            yield "lm_head.weight", self.head[...]
        for run in self._cut(set(range(self.config.layers))):
            yield from (
                (f"model.layers.{run.layers.start}.{k}", x) for k, x in run.params.tensors()
            )

    def embed(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        """In at least float32, as all activations are: only a product's inputs are rounded."""
        table = unsharded(self.embedding, self.config.width)[...]
        return self._look_up(table, ids) * self.config.embedding_scale

    def unembed(self, hidden: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]:
        """Logits, in at least float32."""

        def product(x: Array, head: Array) -> Array:
            dot = partial(jnp.einsum, precision=precision_for(head.dtype))
            return dot("...d,vd->...v", x.astype(head.dtype), head, preferred_element_type=x.dtype)

        return self._logits(product, hidden)

    def unembed_step(self, hidden: Float[Array, "rows width"]) -> Float[Array, "rows vocab"]:
        """The same, in the form that is faster for the few rows of a decoding step."""
        return self._logits(weights_first, hidden)

    def readout(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        """The direction of the last residual stream that each token's logit measures."""
        return self._look_up(self.head_table(), ids) * self.norm.gain

    def head_table(self) -> Float[Array, "vocab width"]:
        return unsharded(self.embedding if self.head is None else self.head, self.config.width)[...]

    def _look_up(self, table: Array, ids: Array) -> Array:
        """Under `shard_map`, `table` may be a device's own part of the vocabulary."""
        if len(table) == self.config.vocab_size:
            return at_least_float32(table[ids])
        own = ids - jax.lax.axis_index(MODEL) * len(table)
        rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return add_up(at_least_float32(rows))

    def _logits(self, product: Callable[[Array, Array], Array], hidden: Array) -> Array:
        normed, head = self.norm(hidden) * self.config.logit_scale, self.head_table()
        if len(head) == self.config.vocab_size:
            return product(normed, head)
        return gather(product(fan_out(normed), head), -1)

    def layer(self, number: int) -> Layer:
        return next(x.params for x in self._cut({number, number + 1}) if number in x.layers)

    def weight(self, site: Site) -> Float[Array, "inputs outputs"]:
        require_site(self.config, site)
        return self.layer(site.layer).projections[site.projection].whole_matrix()

    def runs_for(self, sites: Iterable[Site]) -> tuple[Run, ...]:
        """The runs, cut so that each layer with fast weights is a run of its own."""
        cuts = set()
        for site in sites:
            require_site(self.config, site)
            cuts |= {site.layer, site.layer + 1}
        return self._cut(cuts)

    def lower_half(self) -> tuple[Run, ...]:
        half = self.config.half
        return tuple(run for run in self._cut({half}) if run.layers.start < half)

    def cut_at(self, layer: int) -> "Decoder":
        """The same model, with a run that starts at `layer`."""
        model = copy.copy(self)
        vars(model)["runs"] = self._cut({layer})  # NNX refuses an assignment under `grad`
        return model

    def _cut(self, cuts: set[int]) -> tuple[Run, ...]:
        parts = []
        for run in self.runs:
            edges = sorted({run.layers.start, run.layers.stop} | cuts.intersection(run.layers))
            parts += [run.part(range(*pair)) for pair in itertools.pairwise(edges)]
        return tuple(parts)


def random_model(
    config: DecoderConfig, key: Array, dtype: DTypeLike = jnp.float32, *, scan_layers: bool = True
) -> Decoder:
    """An untrained decoder, for tests and for experiments that need no download.

    Args:
        config: its shape, as from `decoder_config`.
        key: the PRNG key for the weights.
        dtype: the weights' type.
        scan_layers: see `Decoder`.

    Returns:
        θ₀, with Gaussian matrices of variance 1 / fan-in.
    """

    def source(name: str, shape: tuple[int, ...]) -> Array:
        if name.endswith("norm.weight"):
            return jnp.full(shape, not config.centred_norms or "linear_attn" in name, dtype)
        own = jax.random.fold_in(key, zlib.crc32(name.encode()))
        # As in Mamba 2, so that a head starts by remembering from one token to a thousand.
        if name.endswith("A_log"):
            return jnp.log(jax.random.uniform(own, shape, minval=1, maxval=16)).astype(dtype)
        if name.endswith("dt_bias"):
            return jax.random.uniform(own, shape, minval=-6.9, maxval=-2.3).astype(dtype)
        return (jax.random.normal(own, shape) * shape[-1] ** -0.5).astype(dtype)

    return Decoder(config, source, scan_layers=scan_layers)
