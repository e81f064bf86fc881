"""The device mesh: episodes are sharded over `data`, and θ₀ over `model`.

A row of the mesh, one copy of θ₀, never spans two processes. So each process plays its episodes
on its own rows, `mesh.local_mesh`, at its own pace and with its own shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxmem.errors import require, require_positive

DATA, MODEL = "data", "model"
Tree = TypeVar("Tree")


@dataclass(frozen=True)
class MeshSettings:
    """The mesh's shape, and how its processes connect."""

    data: int = 1
    """Copies of θ₀, each with its own episodes. 0 takes all the devices."""
    model: int = 1
    """Devices that hold one copy."""
    coordinator: str = ""
    """For several processes: the first one's `host:port`, or `auto` on Cloud TPU or under Slurm."""
    processes: int = 1
    process: int = 0
    """This one's number. `auto` finds both."""
    timeout: int = 100
    """Seconds after which a silent process counts as lost."""

    def __post_init__(self) -> None:
        require_positive(self, "model", "processes", "timeout")
        require(self.data >= 0, "data must be 0 or more.")
        last = self.processes - 1
        require(0 <= self.process <= last, f"process must be from 0 to {last}: see mesh.processes.")
        require(bool(self.coordinator) or not last, "processes needs a mesh.coordinator.")
        host, _, port = self.coordinator.rpartition(":")
        require(
            self.coordinator in ("", "auto") or bool(host and port.isdigit()),
            "coordinator must be auto, or host:port.",
        )


MESH_KEYS = tuple(f"mesh.{field.name}" for field in fields(MeshSettings))
"""No result depends on these."""


def make_mesh(settings: MeshSettings, devices: Sequence[Any] | None = None) -> Mesh | None:
    """Builds the mesh. None stands for one device, where nothing needs to be sharded."""
    found = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    processes, model = len({device.process_index for device in found}), settings.model
    data = settings.data or max(len(found) // model, 1)
    size = f"mesh.data × mesh.model is {data} × {model}"
    require(data * model <= len(found), f"{size}, but the devices here number {len(found)}.")
    if processes > 1:
        each = len(found) // processes
        require(each % model == 0, f"mesh.model must divide the {each} devices of one process.")
        require(
            data * model == len(found),
            f"{size}, but {processes} processes have {len(found)} devices. Set mesh.data = 0.",
        )
    if data * model == 1:
        return None
    return Mesh(np.array(found[: data * model]).reshape(data, model), (DATA, MODEL))


def local(mesh: Mesh | None) -> Mesh | None:
    return mesh and mesh.local_mesh


def compiler_options(mesh: Mesh | None) -> dict[str, str]:
    """XLA options for a program with a backward pass.

    XLA's CPU runtime may start a collective before an earlier loop has reached its own, so that two
    devices wait in different ones. This schedule reuses buffers, which keeps such loops apart.
    """
    if mesh is None or mesh.devices.flat[0].platform != "cpu":
        return {}
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def rows_of(mesh: Mesh | None) -> int:
    return mesh.shape[DATA] if mesh else 1


def filling(mesh: Mesh | None, count: int, each: int = 1) -> int:
    """`count`, rounded up so that every row of the mesh gets the same multiple of `each`."""
    return count + -count % (rows_of(mesh) * each)


def moved(x: Any, to: NamedSharding) -> jax.Array:
    """`jax.device_put`, also between a mesh and this process's rows of it.

    Every process has the same `x`, or a part of the same one. Between the two, nothing travels
    from one process to another unless `x` or `to` is split over `data`.
    """

    def relabelled(y: jax.Array, sharding: NamedSharding) -> jax.Array:
        shards = [shard.data for shard in y.addressable_shards]
        return jax.make_array_from_single_device_arrays(y.shape, sharding, shards)

    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        assert isinstance(x.sharding, NamedSharding)
        everywhere = jax.device_put(x, NamedSharding(x.sharding.mesh, to.spec))
        return relabelled(everywhere, to) if to.is_fully_addressable else everywhere
    if to.is_fully_addressable:
        return jax.device_put(x, to)
    copied = jax.P(*(None if axis == DATA else axis for axis in to.spec))
    here = jax.device_put(x, NamedSharding(to.mesh.local_mesh, copied))
    return jax.device_put(relabelled(here, NamedSharding(to.mesh, copied)), to)


def off_the_mesh(tree: Tree) -> Tree:
    """Unshards a pytree, so that host code can slice and stack its arrays."""

    def fetched(x: Any) -> Any:
        if not isinstance(getattr(x, "sharding", None), NamedSharding):
            return x
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(fetched(jax.random.key_data(x)))
        if not x.is_fully_addressable:
            x = moved(x, NamedSharding(x.sharding.mesh, jax.P()))
        return jax.numpy.asarray(np.asarray(x))

    return jax.tree.map(fetched, tree)
