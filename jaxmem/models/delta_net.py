"""Gated DeltaNet: linear attention with a fixed-size state matrix for each head."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxmem.models.attention import Layout, at_least_float32, positions_in
from jaxmem.models.config import DecoderConfig, DeltaNetConfig
from jaxmem.models.parts import Linear, Projection, RMSNorm, Source
from jaxmem_kernels import delta_states, gated_delta_rule

PATH = "linear_attn"


class Recurrent(NamedTuple):
    """A layer's recurrent state and convolution inputs, in at least float32."""

    state: Float[Array, "*layers rows heads key_width value_width"]
    recent: Float[Array, "*layers rows taps-1 channels"]
    """The convolution's last inputs."""


class _Steps(NamedTuple):
    queries: Float[Array, "rows time heads key_width"]
    keys: Float[Array, "rows time heads key_width"]
    values: Float[Array, "rows time heads value_width"]
    log_decays: Float[Array, "rows time heads"]
    strengths: Float[Array, "rows time heads"]


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _convolve(
    x: Float[Array, "rows earlier+time channels"],
    weights: Float[Array, "channels taps"],
    positions: Int[Array, "rows time"] | None,
) -> Float[Array, "rows time channels"]:
    """With `positions`, every sequence of a row follows the same earlier inputs."""
    earlier = weights.shape[1] - 1
    total = x[:, earlier:] * weights[:, earlier]
    for tap in range(earlier):
        inputs = x[:, tap : tap - earlier]
        if positions is not None:
            slot = (positions + tap)[..., None]
            before = jnp.take_along_axis(x[:, :earlier], slot, 1, mode="clip")
            inputs = jnp.where(slot < earlier, before, inputs)
        total += inputs * weights[:, tap]
    return total


def _each_from(state: Array, steps: _Steps, opens: Bool[Array, "rows time 1"]) -> Array:
    """The outputs of sequences that are packed end to end, and each start from `state`.

    With γ the decay since a sequence began, S = γ S₀ + D. And D follows the rule from zero, for
    the values v − γ S₀ᵀk. So it is enough to clear D wherever a sequence opens.
    """

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0] + jnp.where(right[1], 0, left[0]), left[1] | right[1]

    decay = jnp.exp(jax.lax.associative_scan(add, (steps.log_decays, opens), axis=1)[0])
    queried, keyed = (
        decay[..., None] * jnp.einsum("rthk,rhkv->rthv", x, state, precision="highest")
        for x in steps[:2]
    )
    cleared = jnp.where(opens, -jnp.inf, steps.log_decays)
    outputs, _ = gated_delta_rule(*steps._replace(values=steps.values - keyed, log_decays=cleared))
    return outputs + queried


class DeltaNet(nnx.Module):
    """A Gated DeltaNet block. On a mesh, it is replicated over `model`."""

    def __init__(
        self,
        config: DecoderConfig,
        sizes: DeltaNetConfig,
        key_heads: tuple[int, ...],
        source: Source,
        by_output: bool,
    ) -> None:
        def linear(name: str, outputs: int) -> Linear:
            projection = Projection(f"{PATH}.{name}", "embed", None)
            return Linear(source, projection, (config.width, outputs), by_output)

        def param(name: str, *shape: int) -> nnx.Param:
            return nnx.Param(source(f"{PATH}.{name}", shape), logical_axes=())

        heads, channels = len(key_heads), sizes.channels(key_heads)
        self.key_heads, self.sides = key_heads, (sizes.key_width, sizes.value_width)
        self.qkv = linear("in_proj_qkv", channels)
        self.gate = linear("in_proj_z", heads * sizes.value_width)
        self.strength, self.step = linear("in_proj_b", heads), linear("in_proj_a", heads)
        self.convolution = param("conv1d.weight", channels, 1, sizes.taps)
        self.log_rate, self.step_bias = param("A_log", heads), param("dt_bias", heads)
        self.norm = RMSNorm(config, source, f"{PATH}.norm", sizes.value_width, centred=False)
        out = Projection(f"{PATH}.out_proj", None, "embed")
        self.out = Linear(source, out, (heads * sizes.value_width, config.width), by_output)

    def tensors(self) -> Iterator[tuple[str, Array]]:
        for part in (self.qkv, self.gate, self.strength, self.step, self.norm, self.out):
            yield from part.tensors()
        yield f"{PATH}.conv1d.weight", self.convolution[...]
        yield f"{PATH}.A_log", self.log_rate[...]
        yield f"{PATH}.dt_bias", self.step_bias[...]

    def empty(self, *rows: int) -> Recurrent:
        channels, _, taps = self.convolution.shape[-3:]
        dtype = jnp.promote_types(self.convolution[...].dtype, jnp.float32)
        shapes = (len(self.key_heads), *self.sides), (taps - 1, channels)
        return Recurrent(*(jnp.zeros((*rows, *shape), dtype) for shape in shapes))

    def _steps(
        self, x: Array, recent: Array, count: Int[Array, "rows"], positions: Array | None = None
    ) -> tuple[_Steps, Array]:
        """For rows whose first `count` tokens are real. Also gives the next `recent`."""
        inputs = jnp.concatenate([recent, self.qkv(x)], 1)
        slots = count[:, None] + jnp.arange(recent.shape[1])
        mixed = jax.nn.silu(_convolve(inputs, self.convolution[...][:, 0], positions))

        key_width, value_width = self.sides
        split = mixed.shape[-1] - len(self.key_heads) * value_width
        shared = rearrange(mixed[..., :split], "r t (n h d) -> n r t h d", n=2, d=key_width)
        queries, keys = _unit(shared)[..., jnp.array(self.key_heads), :]
        values = rearrange(mixed[..., split:], "r t (h d) -> r t h d", d=value_width)

        real = jnp.arange(x.shape[1])[:, None] < count[:, None, None]
        rates = jnp.exp(at_least_float32(self.log_rate[...]))
        log_decays = -rates * jax.nn.softplus(self.step(x) + self.step_bias[...])
        gates = (jnp.where(real, y, 0) for y in (log_decays, jax.nn.sigmoid(self.strength(x))))
        steps = _Steps(queries * key_width**-0.5, keys, values, *gates)
        return steps, jnp.take_along_axis(inputs, slots[..., None], 1)

    def __call__(
        self, x: Float[Array, "rows time width"], layout: Layout, before: Recurrent | None
    ) -> tuple[Float[Array, "rows time width"], Recurrent]:
        """`before` may have one row for all. Packed sequences each follow it, and leave it be."""
        rows, time, _ = x.shape
        before = self.empty(1) if before is None else before
        before = Recurrent(*(jnp.broadcast_to(y, (rows, *y.shape[1:])) for y in before))
        # Padding moves to the end of its row, so that the convolution never reaches across any.
        mask = jax.lax.dynamic_slice_in_dim(layout.mask, layout.start, time, 1)
        order = jnp.argsort(~mask, axis=1, stable=True)
        x = jnp.take_along_axis(x, order[..., None], 1)
        if layout.segments is None:
            steps, recent = self._steps(x, before.recent, mask.sum(1))
            outputs, state = gated_delta_rule(*steps, before.state)
            after = Recurrent(state, recent)
        else:
            positions = jnp.take_along_axis(positions_in(mask, layout.segments), order, 1)
            steps, _ = self._steps(x, before.recent, mask.sum(1), positions)
            outputs, after = _each_from(before.state, steps, positions[..., None] == 0), before

        normed = rearrange(self.norm(outputs), "r t h d -> r t (h d)")
        y = self.out(normed * jax.nn.silu(self.gate(x)))
        return jnp.take_along_axis(y, jnp.argsort(order, axis=1)[..., None], 1), after

    def states(
        self, x: Float[Array, "rows time width"], times: Sequence[int]
    ) -> Float[Array, "times rows heads key_width value_width"]:
        """After so many tokens of rows that have no padding."""
        rows, time, _ = x.shape
        steps, _ = self._steps(x, self.empty(rows).recent, jnp.full(rows, time))
        return delta_states(*steps[1:], times=times)
