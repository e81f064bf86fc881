"""The gated delta rule for a TPU: one launch, in which a head's state never leaves the chip."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxmem_kernels.delta.chunked import advance
from jaxmem_kernels.delta.reference import Steps
from jaxmem_kernels.kernel import padded

_SIDE = 128  # of the matrix unit, and so of a chunk


def _kernel(erase: bool, chunk: Steps, first: Any, outputs: Any, state: Any) -> None:
    """The grid is (head, chunk). The block of `state` stays in place until the head changes."""

    @pl.when(pl.program_id(1) == 0)
    def _begin() -> None:
        state[...] = first[...]

    loaded = Steps(*(ref[...].astype(jnp.float32) for ref in chunk))
    state[...], outputs[...] = advance(state[...], loaded, erase)


def delta_rule(
    steps: Steps, state: jax.Array, erase: bool, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    (heads, key_width, value_width), time = state.shape, len(steps.keys)
    steps = Steps(*(x.swapaxes(0, 1) for x in steps))
    steps = Steps(
        *(padded(x, _SIDE, _SIDE) for x in steps[:3]), *(padded(x, _SIDE, 1) for x in steps[3:])
    )
    state = padded(state, _SIDE, _SIDE)

    def a_chunk(x: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, _SIDE, x.shape[2]), lambda head, chunk: (head, chunk, 0))

    a_state = pl.BlockSpec((None, *state.shape[1:]), lambda head, _: (head, 0, 0))
    outputs, state = pl.pallas_call(
        partial(_kernel, erase),
        [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (steps.values, state)],
        grid=(heads, steps.keys.shape[1] // _SIDE),
        in_specs=[jax.tree.map(a_chunk, steps), a_state],
        out_specs=[a_chunk(steps.values), a_state],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="gated_delta_rule",
    )(steps, state)
    return outputs[:, :time, :value_width].swapaxes(0, 1), state[:, :key_width, :value_width]
