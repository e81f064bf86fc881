"""One transformer layer. Modules hold parameters and are never changed; Δ is an argument."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmem.models.attention import KV, Layout, at_least_float32, attend, rotate
from jaxmem.models.config import DecoderConfig
from jaxmem.models.fast_weights import LowRank
from jaxmem.parallel.collectives import add_up, fan_out, gather, own_part
from jaxmem_kernels import low_rank_projection, projection

Source = Callable[[str, tuple[int, ...]], Array]
"""Gives the parameter with a Hugging Face name and shape: from a checkpoint, or at random."""


class Projection(NamedTuple):
    checkpoint_name: str
    inputs: str
    outputs: str


# The logical axes give each matrix its shape, and say how it may be sharded.
PROJECTIONS = {
    "q": Projection("self_attn.q_proj", "embed", "heads"),
    "k": Projection("self_attn.k_proj", "embed", "kv_heads"),
    "v": Projection("self_attn.v_proj", "embed", "kv_heads"),
    "o": Projection("self_attn.o_proj", "heads", "embed"),
    "gate": Projection("mlp.gate_proj", "embed", "mlp"),
    "up": Projection("mlp.up_proj", "embed", "mlp"),
    "down": Projection("mlp.down_proj", "mlp", "embed"),
}


def projection_shape(config: DecoderConfig, name: str) -> tuple[int, int]:
    """(inputs, outputs)"""
    sizes = {
        "embed": config.width,
        "mlp": config.mlp_width,
        "heads": config.heads * config.head_width,
        "kv_heads": config.kv_heads * config.head_width,
    }
    return sizes[PROJECTIONS[name].inputs], sizes[PROJECTIONS[name].outputs]


def weights_first(x: Float[Array, "*rows inputs"], w: Float[Array, "outputs inputs"]) -> Array:
    """x·Wᵀ as (W·xᵀ)ᵀ. A CPU first copies a product's right side into tiles, and with few rows
    that takes longer than the product. The barrier keeps XLA from swapping the sides back."""
    y = jnp.einsum("oi,...i->o...", w, x.astype(w.dtype), preferred_element_type=x.dtype)
    return jnp.moveaxis(jax.lax.optimization_barrier(y), 0, -1)


class Linear(nnx.Module):
    """`by_output` keeps W as [outputs, inputs], which a CPU decodes faster from.

    Under `shard_map`, W may be a device's own part of its outputs or of its inputs. Then y or x is
    that part too. Δ is always whole.
    """

    def __init__(self, config: DecoderConfig, source: Source, name: str, by_output: bool) -> None:
        path, *axes = PROJECTIONS[name]
        inputs, outputs = projection_shape(config, name)
        self.by_output, self.whole_shape = by_output, (inputs, outputs)
        weight = source(f"{path}.weight", (outputs, inputs))
        self.weight = nnx.Param(
            weight if by_output else weight.mT, logical_axes=tuple(axes[:: -1 if by_output else 1])
        )
        self.bias = (
            nnx.Param(source(f"{path}.bias", (outputs,)), logical_axes=(axes[1],))
            if name in config.biased
            else None
        )

    @property
    def matrix(self) -> Float[Array, "*layers inputs outputs"]:
        return self.weight[...].mT if self.by_output else self.weight[...]

    @property
    def splits_inputs(self) -> bool:
        return self.weight.shape[-1 if self.by_output else -2] < self.whole_shape[0]

    @property
    def splits_outputs(self) -> bool:
        return self.weight.shape[-2 if self.by_output else -1] < self.whole_shape[1]

    def whole_matrix(self) -> Float[Array, "*layers inputs outputs"]:
        if self.splits_inputs or self.splits_outputs:
            return gather(self.matrix, -2 if self.splits_inputs else -1)
        return self.matrix

    def part_of(self, change: LowRank) -> LowRank:
        """The factors of as much of a change as this device has of W."""
        if self.splits_inputs:
            return LowRank(own_part(change.a, -2), fan_out(change.b))
        return LowRank(fan_out(change.a), own_part(change.b, -1)) if self.splits_outputs else change

    def __call__(self, x: Float[Array, "rows time inputs"], change: LowRank | None) -> Array:
        x = fan_out(x) if self.splits_outputs else x
        if change is not None:
            y = low_rank_projection(x, self.matrix, *self.part_of(change))
        elif self.by_output and x.shape[1] == 1:
            y = weights_first(x, self.weight[...])
        else:
            y = projection(x, self.matrix)
        y = add_up(y) if self.splits_inputs else y
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, config: DecoderConfig, source: Source, path: str, width: int) -> None:
        self.scale = nnx.Param(source(f"{path}.weight", (width,)), logical_axes=(None,))
        self.epsilon = config.norm_epsilon

    def __call__(self, x: Array) -> Array:
        wide = at_least_float32(x)
        wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + self.epsilon)
        return wide.astype(x.dtype) * self.scale[...]


def at_places(x: Float[Array, "rows time d"], places: Int[Array, "places"] | None) -> Array:
    """One row of the tokens at `places`, which count through the flattened rows. None keeps all."""
    return x if places is None else rearrange(x, "rows time d -> 1 (rows time) d")[:, places]


class LayerOutput(NamedTuple):
    hidden: Float[Array, "rows time width"]
    kv: KV
    keys: dict[str, Array]
    """What went into each projection that has fast weights."""


class Layer(nnx.Module):
    """Pre-norm attention and a gated MLP, as in Llama and Qwen."""

    def __init__(self, config: DecoderConfig, source: Source, by_output: bool) -> None:
        self.head_width = config.head_width
        self.projections = nnx.data(
            {name: Linear(config, source, name, by_output) for name in PROJECTIONS}
        )
        self.attention_norm = RMSNorm(config, source, "input_layernorm", config.width)
        self.mlp_norm = RMSNorm(config, source, "post_attention_layernorm", config.width)
        self.q_norm, self.k_norm = (
            RMSNorm(config, source, path, config.head_width) if config.qk_norm else None
            for path in ("self_attn.q_norm", "self_attn.k_norm")
        )

    def __call__(
        self,
        x: Float[Array, "rows time width"],
        layout: Layout,
        cache: KV | None,
        prefix: KV | None,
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
        q, k, v = (
            rearrange(project(name, normed), "r t (h d) -> r h t d", d=self.head_width)
            for name in "qkv"
        )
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
        mixed = rearrange(attend(rotate(q, layout), kv, prefix, layout), "r h t d -> r t (h d)")
        x, mixed, keys = jax.tree.map(partial(at_places, places=places), (x, mixed, keys))
        x += project("o", mixed)

        normed = self.mlp_norm(x)
        x += project("down", jax.nn.silu(project("gate", normed)) * project("up", normed))
        return LayerOutput(x, kv, keys)
