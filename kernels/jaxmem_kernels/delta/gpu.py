"""The gated delta rule for a Hopper GPU, in Mosaic GPU.

What does not depend on the state is the same work for every chunk, so XLA does it for all at once.
The kernel is the part that goes in order. Columns of a state do not mix, so a block takes 64 of
them through all the chunks, in shared memory.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmem_kernels.delta.chunked import in_chunks, within
from jaxmem_kernels.delta.reference import Steps
from jaxmem_kernels.kernel import padded
from jaxmem_kernels.reference import exact_product
from jaxmem_kernels.tensor_cores import PIECES, SIDE, multiply, registers, shared_tile


class _Linear(NamedTuple):
    """A chunk as U = values + erasing·S, O = queries·S + scores·U and S′ = decay ∘ S + keys·U."""

    values: Any
    erasing: Any
    queries: Any
    scores: Any
    decay: Any
    keys: Any


def _linear(chunk: Steps, erase: bool) -> _Linear:
    from_start, to_end, scores, untangle = within(chunk, erase)
    values, erasing = chunk.strengths * chunk.values, None
    if untangle is not None:
        values = exact_product(untangle, values)
        erasing = exact_product(untangle, -chunk.strengths * from_start * chunk.keys)
    decay = jnp.full((SIDE, SIDE), from_start[-1, 0])
    keys = (to_end * chunk.keys).T
    return _Linear(values, erasing, from_start * chunk.queries, scores, decay, keys)


def _kernel(
    *refs: Any, state: Sequence[Any], written: Any, staged: Any, spare: Any, arrived: Any
) -> None:
    linear, first, outputs, last = refs
    head, mine = jax.lax.axis_index("head"), pl.ds(jax.lax.axis_index("column") * SIDE, SIDE)
    bands = [pl.ds(n * SIDE, SIDE) for n in range(len(state))]

    def fetch(source: Any, tile: Any = staged) -> Any:
        plgpu.commit_smem()  # earlier reads of the tile come before the copy into it
        plgpu.copy_gmem_to_smem(source, tile, arrived)
        plgpu.barrier_wait(arrived)
        return tile

    def send(tile: Any, target: Any) -> None:
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, target)
        plgpu.wait_smem_to_gmem(0)

    def products(*terms: tuple[Any, Any]) -> jax.Array:
        def add_up(total: Any) -> jax.Array:
            for left, right in terms:
                multiply(total, fetch(left), right, spare)
            return total[...]

        return pl.run_scoped(add_up, plgpu.ACC((SIDE, SIDE), jnp.float32))

    def by_state(matrix: Any) -> list[tuple[Any, Any]]:
        return [(matrix.at[:, band], tile) for band, tile in zip(bands, state, strict=True)]

    for band, tile in zip(bands, state, strict=True):
        fetch(first.at[head, band, mine], tile)

    @pl.loop(0, outputs.shape[1])
    def _advance(number: Any) -> None:
        chunk = _Linear(*(None if ref is None else ref.at[head, number] for ref in linear))
        fetch(chunk.values.at[:, mine], written)
        if chunk.erasing is not None:
            written[...] = products(*by_state(chunk.erasing)) + registers(written)
        staged[...] = products(*by_state(chunk.queries), (chunk.scores, written))
        send(staged, outputs.at[head, number, :, mine])
        for band, tile in zip(bands, state, strict=True):
            added = products((chunk.keys.at[band], written))
            tile[...] = added + registers(fetch(chunk.decay)) * registers(tile)

    for band, tile in zip(bands, state, strict=True):
        send(tile, last.at[head, band, mine])


def delta_rule(
    steps: Steps, state: jax.Array, erase: bool, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    (heads, key_width, value_width), time = state.shape, len(steps.keys)
    chunks = in_chunks(Steps._make([*(padded(x, 1, SIDE) for x in steps[:3]), *steps[3:]]), SIDE)
    linear = jax.vmap(jax.vmap(partial(_linear, erase=erase)), in_axes=2)(chunks)
    state = padded(state, SIDE, SIDE)

    outputs, state = plgpu.kernel(
        _kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (linear.values, state)],
        scratch_types={
            "state": [shared_tile()] * (state.shape[1] // SIDE),
            "written": shared_tile(),
            "staged": shared_tile(),
            "spare": [shared_tile(jnp.bfloat16)] * PIECES,
            "arrived": plgpu.Barrier(),
        },
        grid=(heads, state.shape[2] // SIDE),
        grid_names=("head", "column"),
        interpret=interpret,
    )(linear, state)
    outputs = outputs.reshape(heads, -1, state.shape[2])
    return outputs[:, :time, :value_width].swapaxes(0, 1), state[:, :key_width, :value_width]
