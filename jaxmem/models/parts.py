"""Projections and norms. Modules hold parameters and are never changed; Δ is an argument."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmem.errors import InputError, require
from jaxmem.models.attention import at_least_float32
from jaxmem.models.collectives import add_up, fan_out, gather, own_part
from jaxmem.models.config import DecoderConfig
from jaxmem.models.fast_weights import LowRank, Site
from jaxmem.models.int8 import int8_product
from jaxmem_kernels import low_rank_projection, projection
from jaxmem_kernels.reference import exact_product, precision_for

_FEW_TOKENS = 128  # up to so many, `weights_first` is the faster product

Source = Callable[[str, tuple[int, ...]], Array]
"""Gives the parameter with a Hugging Face name and shape: from a checkpoint, or at random."""


class Projection(NamedTuple):
    checkpoint_name: str
    inputs: str | None
    outputs: str | None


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
    gates = 1 + (config.gated_attention and name == "q")  # a gate beside each query
    sizes: dict[str | None, int] = {
        "embed": config.width,
        "mlp": config.mlp_width,
        "heads": gates * config.heads * config.head_width,
        "kv_heads": config.kv_heads * config.head_width,
    }
    return sizes[PROJECTIONS[name].inputs], sizes[PROJECTIONS[name].outputs]


def projections_of(config: DecoderConfig, layer: int) -> tuple[str, ...]:
    """Those that can have fast weights. Gated DeltaNet and a mixture of experts have none."""
    attention = () if config.key_heads(layer) else ("q", "k", "v", "o")
    return attention + (() if config.has_experts(layer) else ("gate", "up", "down"))


def require_site(config: DecoderConfig, site: Site) -> None:
    layer, name = site
    require(
        layer in range(config.layers) and name in PROJECTIONS,
        f"{site} is not in a model with layers 0 to {config.layers - 1} "
        f"and the projections {', '.join(PROJECTIONS)}.",
    )
    if name not in projections_of(config, layer):
        part = "a mixture of experts" if name in ("gate", "up", "down") else "Gated DeltaNet"
        others = [n for n in range(config.layers) if name in projections_of(config, n)]
        raise InputError(
            f"Layer {layer} has {part} in place of the projection {name}, and no low-rank change "
            f"applies to that. The layers with {name}: {', '.join(map(str, others)) or 'none'}."
        )


def weights_first(x: Float[Array, "*rows inputs"], w: Float[Array, "outputs inputs"]) -> Array:
    """x·Wᵀ as (W·xᵀ)ᵀ. A CPU first copies a product's right side into tiles, and with few rows
    that takes longer than the product. The barrier keeps XLA from swapping the sides back."""
    product = partial(jnp.einsum, precision=precision_for(w.dtype), preferred_element_type=x.dtype)
    y = product("oi,...i->o...", w, x.astype(w.dtype))
    return jnp.moveaxis(jax.lax.optimization_barrier(y), 0, -1)


class Linear(nnx.Module):
    """y = x·W, plus any Δ. `by_output` stores W as [outputs, inputs], which is faster on a CPU.

    Under `shard_map`, W may be a device's own part of its outputs or of its inputs. Then y or x is
    that part too. Δ is always whole.

    If `source` gives int8, W is that times a `scale` for each output. Δ stays as it is.
    """

    def __init__(
        self,
        source: Source,
        place: Projection,
        shape: tuple[int, ...],
        by_output: bool,
        biased: bool = False,
    ) -> None:
        path, axes, (*experts, inputs, outputs) = place[0], place[1:], shape
        self.path, self.by_output, self.whole_shape = path, by_output, (inputs, outputs)
        weight = source(f"{path}.weight", (*experts, outputs, inputs))
        self.weight = nnx.Param(
            weight if by_output else weight.mT, logical_axes=axes[:: -1 if by_output else 1]
        )
        self.scale = (
            nnx.Param(source(f"{path}.weight_scale", (outputs,)), logical_axes=axes[1:])
            if weight.dtype == jnp.int8
            else None
        )
        self.bias = (
            nnx.Param(source(f"{path}.bias", (outputs,)), logical_axes=axes[1:]) if biased else None
        )

    def tensors(self) -> Iterator[tuple[str, Array]]:
        """What `source` gave."""
        yield f"{self.path}.weight", self.matrix.mT
        if self.bias is not None:
            yield f"{self.path}.bias", self.bias[...]

    @property
    def matrix(self) -> Float[Array, "*layers inputs outputs"]:
        stored = self.weight[...].mT if self.by_output else self.weight[...]
        return stored if self.scale is None else stored * self.scale[...][..., None, :]

    @property
    def dtype(self) -> jnp.dtype:
        """The type that W is multiplied in."""
        return (self.weight if self.scale is None else self.scale)[...].dtype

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

    def __call__(self, x: Float[Array, "rows time inputs"], change: LowRank | None = None) -> Array:
        x = fan_out(x) if self.splits_outputs else x
        rows, time, _ = x.shape
        few = time == 1 or (change is None and rows * time <= _FEW_TOKENS)
        change = change and self.part_of(change)
        if self.scale is not None or (self.by_output and few):
            w = self.weight[...]
            if self.scale is None:
                y = weights_first(x, w)
            else:
                y = int8_product(x, w, self.scale[...], self.by_output)
            y += reduce(exact_product, change, x) if change else 0
        elif change:
            y = low_rank_projection(x, self.matrix, *change)
        else:
            y = projection(x, self.matrix)
        y = add_up(y) if self.splits_inputs else y
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(
        self, config: DecoderConfig, source: Source, path: str, width: int, centred: bool = True
    ) -> None:
        """`centred`: if the model's norms store their gain less 1, so does this."""
        self.scale = nnx.Param(source(f"{path}.weight", (width,)), logical_axes=(None,))
        self.path, self.epsilon = path, config.norm_epsilon
        self.centred = centred and config.centred_norms

    def tensors(self) -> Iterator[tuple[str, Array]]:
        yield f"{self.path}.weight", self.scale[...]

    @property
    def gain(self) -> Float[Array, "width"]:
        return 1 + at_least_float32(self.scale[...]) if self.centred else self.scale[...]

    def __call__(self, x: Array) -> Array:
        wide = at_least_float32(x)
        wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + self.epsilon)
        return wide.astype(x.dtype) * self.gain
