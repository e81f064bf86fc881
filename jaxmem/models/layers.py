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
from jaxmem.models.collectives import fan_out, gather, own_part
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
ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}


def at_places(x: Float[Array, "rows time d"], places: Int[Array, "places"] | None) -> Array:
    """One row of the tokens at `places`, which count through the flattened rows. None keeps all."""
    return x if places is None else rearrange(x, "rows time d -> 1 (rows time) d")[:, places]


def _through(norm: RMSNorm | None, x: Array) -> Array:
    return x if norm is None else norm(x)


class LayerOutput(NamedTuple):
    hidden: Float[Array, "rows time width"]
    cache: LayerCache
    keys: dict[str, Array]
    """What went into each projection that has fast weights."""


class Layer(nnx.Module):
    """A layer with the shape of the layer number `index`.

    Llama normalises the inputs of attention and the MLP, OLMo 2 their outputs, and Gemma 3 both.
    """

    def __init__(self, config: DecoderConfig, index: int, source: Source, by_output: bool) -> None:
        def linear(name: str) -> Linear:
            shape = projection_shape(config, name)
            return Linear(source, PROJECTIONS[name], shape, by_output, name in config.biased)

        def norm(path: str, present: bool, width: int = config.width) -> RMSNorm | None:
            return RMSNorm(config, source, path, width) if present else None

        self.config, self.window = config, config.window(index)
        self.rotated = index not in config.unrotated_layers
        self.projections = nnx.data({name: linear(name) for name in projections_of(config, index)})
        # Checkpoints give one name to whichever norm follows attention.
        before, after, between = config.input_norms, config.output_norms, "post_attention_layernorm"
        self.attention_norm = norm("input_layernorm", before)
        self.mlp_norm = norm("pre_feedforward_layernorm" if after else between, before)
        self.attention_output_norm = norm(between, after)
        self.mlp_output_norm = norm("post_feedforward_layernorm", after)
        key_heads = config.key_heads(index)
        self.q_norm, self.k_norm = (
            norm(
                f"self_attn.{name}_norm",
                config.qk_norm and not key_heads,
                config.head_width * (heads if config.qk_norm_across_heads else 1),
            )
            for name, heads in (("q", config.heads), ("k", config.kv_heads))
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
        parts: list[Any] = [*self.projections.values(), self.attention_norm, self.mlp_norm]
        parts += [self.attention_output_norm, self.mlp_output_norm, self.q_norm, self.k_norm]
        parts += [self.delta_net, self.experts]
        return (named for part in parts if part is not None for named in part.tensors())

    def empty_cache(self, rows: int, slots: int) -> LayerCache:
        """For one layer, even if this is a stack of them."""
        if self.delta_net is not None:
            return self.delta_net.empty(rows)
        keys, width = self.projections["k"], self.config.head_width
        heads = keys.weight.shape[-2 if keys.by_output else -1] // width  # this device's own
        return KV(*(jnp.zeros((rows, heads, slots, width), keys.dtype) for _ in KV._fields))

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

        normed = _through(self.attention_norm, x)
        if self.delta_net is None:
            mixed, cache = self._attend(project, normed, layout, cache, prefix)
            x, mixed, keys = jax.tree.map(partial(at_places, places=places), (x, mixed, keys))
            mixed = project("o", mixed)
        else:  # a row's own state has the prefix in it
            mixed, cache = self.delta_net(normed, layout, prefix if cache is None else cache)
            x, mixed = at_places(x, places), at_places(mixed, places)
        x += self.config.residual_scale * _through(self.attention_output_norm, mixed)

        normed = _through(self.mlp_norm, x)
        if self.experts is None:
            gates = ACTIVATIONS[self.config.activation](project("gate", normed))
            added = project("down", gates * project("up", normed))
        else:
            added = self.experts(normed)
        x += self.config.residual_scale * _through(self.mlp_output_norm, added)
        return LayerOutput(x, cache, keys)

    def _normalise_heads(self, norm: RMSNorm | None, x: Float[Array, "r h t d"]) -> Array:
        split = self.projections["q"].splits_outputs
        if norm is None or not self.config.qk_norm_across_heads:
            return _through(jax.tree.map(fan_out, norm) if split else norm, x)
        joined = rearrange(x, "r h t d -> r t (h d)")
        joined = own_part(norm(gather(joined, -1)), -1) if split else norm(joined)
        return rearrange(joined, "r t (h d) -> r h t d", d=x.shape[-1])

    def _attend(
        self,
        project: Callable[[str, Array], Array],
        x: Array,
        layout: Layout,
        cache: KV | None,
        prefix: KV | None,
    ) -> tuple[Float[Array, "rows time heads*head_width"], KV]:
        head_width, parts = self.config.head_width, 1 + self.config.gated_attention

        def heads(name: str, width: int = head_width) -> Array:
            return rearrange(project(name, x), "r t (h d) -> r h t d", d=width)

        q, *gate = jnp.split(heads("q", parts * head_width), parts, -1)
        q, k = self._normalise_heads(self.q_norm, q), self._normalise_heads(self.k_norm, heads("k"))
        if self.rotated:
            rotation = layout.sliding_rotation if self.window else layout.rotation
            assert rotation is not None
            q, k = rotate(q, rotation), rotate(k, rotation)
        stored = self.projections["k"].dtype
        kv = KV(k.astype(stored), heads("v").astype(stored))
        if cache is not None:
            kv = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, layout.start, 2),
                cache,
                kv,
            )
        scale = self.config.attention_scale or head_width**-0.5
        mixed = attend(q * scale, kv, prefix, layout, self.window)
        mixed = mixed * jax.nn.sigmoid(*gate) if gate else mixed
        return rearrange(mixed, "r h t d -> r t (h d)"), kv
