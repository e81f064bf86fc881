"""One layer: attention or Gated DeltaNet, and then an MLP or a mixture of experts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmem.models.attention import KV, Layout, attend, rotate
from jaxmem.models.collectives import fan_out, gather
from jaxmem.models.config import DecoderConfig
from jaxmem.models.delta_net import DeltaNet, Recurrent
from jaxmem.models.experts import Experts
from jaxmem.models.fast_weights import LowRank
from jaxmem.models.parts import (
    PROJECTIONS,
    Linear,
    RMSNorm,
    Source,
    projection_shape,
    projections_of,
)

LayerCache = KV | Recurrent


def at_places(x: Float[Array, "rows time d"], places: Int[Array, "places"] | None) -> Array:
    """One row of the tokens at `places`, which count through the flattened rows. None keeps all."""
    return x if places is None else rearrange(x, "rows time d -> 1 (rows time) d")[:, places]


class LayerOutput(NamedTuple):
    hidden: Float[Array, "rows time width"]
    cache: LayerCache
    keys: dict[str, Array]
    """What went into each projection that has fast weights."""


class Layer(nnx.Module):
    """A pre-norm layer, as in Llama and Qwen, with the shape of the layer number `index`."""

    def __init__(self, config: DecoderConfig, index: int, source: Source, by_output: bool) -> None:
        def linear(name: str) -> Linear:
            shape = projection_shape(config, name)
            return Linear(source, PROJECTIONS[name], shape, by_output, name in config.biased)

        self.head_width, self.gated = config.head_width, config.gated_attention
        self.projections = nnx.data({name: linear(name) for name in projections_of(config, index)})
        self.attention_norm = RMSNorm(config, source, "input_layernorm", config.width)
        self.mlp_norm = RMSNorm(config, source, "post_attention_layernorm", config.width)
        key_heads = config.key_heads(index)
        self.q_norm, self.k_norm = (
            RMSNorm(config, source, path, config.head_width)
            if config.qk_norm and not key_heads
            else None
            for path in ("self_attn.q_norm", "self_attn.k_norm")
        )
        self.delta_net = (
            DeltaNet(config, config.delta_net, key_heads, source, by_output)
            if config.delta_net and key_heads
            else None
        )
        self.experts = (
            Experts(config.width, config.experts, source)
            if config.experts and config.has_experts(index)
            else None
        )

    def tensors(self) -> Iterator[tuple[str, Array]]:
        norms = self.attention_norm, self.mlp_norm, self.q_norm, self.k_norm
        parts: list[Any] = [*self.projections.values(), *norms, self.delta_net, self.experts]
        return (named for part in parts if part is not None for named in part.tensors())

    def __call__(
        self,
        x: Float[Array, "rows time width"],
        layout: Layout,
        cache: Any,
        prefix: Any,
        changes: dict[str, LowRank],
        places: Int[Array, "places"] | None = None,
    ) -> LayerOutput:
        """With `places`, all that follows attention is computed for those tokens alone."""
        keys: dict[str, Array] = {}

        def project(name: str, inputs: Array) -> Array:
            linear = self.projections[name]
            if name in changes:
                keys[name] = gather(inputs, -1) if linear.splits_inputs else inputs
            return linear(inputs, changes.get(name))

        normed = self.attention_norm(x)
        if self.delta_net is None:
            mixed, cache = self._attend(project, normed, layout, cache, prefix)
            x, mixed, keys = jax.tree.map(partial(at_places, places=places), (x, mixed, keys))
            x += project("o", mixed)
        else:  # a row's own state has the prefix in it
            mixed, cache = self.delta_net(normed, layout, prefix if cache is None else cache)
            x = at_places(x + mixed, places)

        normed = self.mlp_norm(x)
        if self.experts is None:
            x += project("down", jax.nn.silu(project("gate", normed)) * project("up", normed))
        else:
            x += self.experts(normed)
        return LayerOutput(x, cache, keys)

    def _attend(
        self,
        project: Callable[[str, Array], Array],
        x: Array,
        layout: Layout,
        cache: KV | None,
        prefix: KV | None,
    ) -> tuple[Float[Array, "rows time heads*head_width"], KV]:
        def heads(name: str, width: int = self.head_width) -> Array:
            return rearrange(project(name, x), "r t (h d) -> r h t d", d=width)

        q, *gate = jnp.split(heads("q", (1 + self.gated) * self.head_width), 1 + self.gated, -1)
        k, v = heads("k"), heads("v")
        if self.q_norm is not None and self.k_norm is not None:
            q_norm, k_norm = self.q_norm, self.k_norm
            if self.projections["q"].splits_outputs:
                q_norm, k_norm = jax.tree.map(fan_out, (q_norm, k_norm))
            q, k = q_norm(q), k_norm(k)
        stored = self.projections["k"].weight[...].dtype
        kv = KV(rotate(k, layout).astype(stored), v.astype(stored))
        if cache is not None:
            kv = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, layout.start, 2),
                cache,
                kv,
            )
        mixed = attend(rotate(q, layout), kv, prefix, layout)
        mixed = mixed * jax.nn.sigmoid(*gate) if gate else mixed
        return rearrange(mixed, "r h t d -> r t (h d)"), kv
