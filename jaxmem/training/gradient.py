"""A batch's mean gradient, accumulated over micro-batches and in parallel over `data`."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from jaxmem.batching import in_batches, in_lockstep, map_rows
from jaxmem.models.attention import at_least_float32
from jaxmem.models.mesh import DATA, filling, local
from jaxmem.models.processes import from_all
from jaxmem.models.sharding import specs
from jaxmem.training.objective import Arrays, Measure, Metrics


class ShardedBatch(NamedTuple):
    """A step's rows, laid out over the mesh."""

    rows: Any
    numbers: Int[Array, "rows"]
    """Each row's place in the step, which seeds it. A row that only fills the mesh has -1."""


def deal(rows: Any, count: int, micro_batch: int = 1, mesh: Mesh | None = None) -> ShardedBatch:
    """Shards a step's `count` rows over the mesh, given this process's `my_share` of them."""
    if mesh is None:
        return ShardedBatch(rows, jnp.arange(count))
    leaves, structure = jax.tree.flatten(jax.device_get(rows))
    mine = len(leaves[0])
    places = np.arange(filling(local(mesh), mine, micro_batch))
    numbers = jax.process_index() * mine + places
    numbers = np.where((places < mine) & (numbers < count), numbers, -1).astype(np.int32)
    joined = partial(jax.make_array_from_process_local_data, NamedSharding(mesh, jax.P(DATA)))

    def alike(x: np.ndarray, *shapes: list[int]) -> Array:
        """Another process may have had longer episodes."""
        missing = np.max(shapes, 0) - x.shape
        return joined(np.pad(x, [(0, n) for n in missing])[places % mine])

    shapes = from_all(lambda: [[x.shape for x in leaves]])
    return ShardedBatch(jax.tree.unflatten(structure, map(alike, leaves, *shapes)), joined(numbers))


def _summed_over_data(fully_sharded: bool, x: Array, spec: jax.P) -> Array:
    """Each device keeps the part of the sum that `spec` gives it."""
    if DATA not in spec:
        return jax.lax.psum(x, DATA)
    if fully_sharded:  # the gradient of each gather has done it
        return x
    return jax.lax.psum_scatter(x, DATA, scatter_dimension=tuple(spec).index(DATA), tiled=True)


def mean_gradient(
    measure: Measure,
    micro_batch: int,
    trainable: Arrays,
    frozen: Any,
    batch: ShardedBatch,
    key: Array,
    mesh: Mesh | None = None,
    fully_sharded: bool = False,
) -> tuple[Arrays, Metrics]:
    """The gradient of the loss, and the metrics, each as a mean over the batch's examples.

    Args:
        fully_sharded: every model stays sharded over `data`, and a layer is gathered as it runs.
    """
    as_master = mesh and specs(trainable, mesh, master=True)
    add_up = partial(_summed_over_data, fully_sharded)

    def summed(gradient: Arrays) -> Arrays:
        wide = jax.tree.map(at_least_float32, gradient)
        return jax.tree.map(add_up, wide, as_master) if mesh else wide

    def on_a_device(shared: Any, batch: ShardedBatch) -> tuple[Arrays, Metrics]:
        trainable, frozen, key, count = shared

        def share(trainable: Arrays, some: ShardedBatch) -> tuple[Array, Metrics]:
            def one(example: Any, number: Array) -> Metrics:
                return measure(trainable, frozen, example, jax.random.fold_in(key, number))

            metrics = map_rows(one, *some)
            shares = jax.tree.map(lambda x: x.sum(where=some.numbers >= 0) / count, metrics)
            return shares["loss"], shares

        def add(total: Arrays, some: ShardedBatch) -> tuple[Arrays, Metrics]:
            gradient, shares = jax.grad(share, has_aux=True)(trainable, some)
            return jax.tree.map(jnp.add, total, summed(gradient)), shares

        zeros = jax.tree.map(jnp.zeros_like, summed(trainable))
        gradient, shares = jax.lax.scan(add, zeros, in_batches(batch, micro_batch))
        metrics = jax.tree.map(jnp.sum, shares)
        return gradient, jax.lax.psum(metrics, DATA) if mesh else metrics

    shared = trainable, frozen, key, (batch.numbers >= 0).sum()
    if mesh is None:
        return on_a_device(shared, batch)
    # `grad` is inside, so nothing is summed over `data` that is not written here or in a gather.
    with in_lockstep(DATA) if fully_sharded else nullcontext():
        return jax.shard_map(
            on_a_device,
            mesh=mesh,
            in_specs=(specs(shared, mesh, master=fully_sharded), jax.P(DATA)),
            out_specs=(as_master, jax.P()),
            check_vma=False,
        )(shared, batch)
