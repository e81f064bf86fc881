"""Several processes that run the same command. The first one, the leader, writes the results."""

import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxmem.batching import bucket
from jaxmem.errors import InputError, require
from jaxmem.models.mesh import MeshSettings

T = TypeVar("T")
_TOLD = "Every process of the run stops with this."


def connect(settings: MeshSettings) -> None:
    """Initialises multi-process JAX. It must come before any other use of JAX."""
    if not settings.coordinator or jax.distributed.is_initialized():
        return
    options: dict[str, Any] = {}
    if (address := settings.coordinator) != "auto":
        options = {
            "coordinator_address": address,
            "num_processes": settings.processes,
            "process_id": settings.process,
            "coordinator_bind_address": address,  # the default is every interface
            "cluster_detection_method": "deactivate",  # which would ask a cloud's metadata server
        }
    seconds = settings.timeout
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(
            heartbeat_timeout_seconds=seconds, shutdown_timeout_seconds=seconds, **options
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Cannot start mesh.coordinator = {address}: {error}") from error
    _exchange("met")  # the first has a short time-out, so it comes while all are in step


def leads() -> bool:
    return jax.process_index() == 0


def my_share(count: int) -> list[int]:
    """The numbers below `count` that this process takes. The last ones fill up with repeats."""
    size = -(-count // jax.process_count())
    return [(jax.process_index() * size + n) % count for n in range(size)]


def from_all(work: Callable[[], Iterable[T]]) -> list[T]:
    """Each process does `work`, and gets what all of them found, in order. It must fit JSON.

    If it raises in one, it raises in all, so none is left waiting.
    """
    if jax.process_count() == 1:
        return list(work())
    try:
        mine = json.dumps({"found": list(work())})
    except Exception as error:
        cause = str(error) if isinstance(error, InputError) else repr(error)
        _exchange(json.dumps({"error": cause}))
        error.add_note(_TOLD)
        raise
    replies = list(map(json.loads, _exchange(mine)))
    for number, reply in enumerate(replies):
        if "error" in reply:
            told = InputError(f"Process {number} stopped: {reply['error']}")
            told.add_note(_TOLD)
            raise told
    return [value for reply in replies for value in reply["found"]]


def largest(sizes: Iterable[int]) -> int:
    """Of all processes' sizes, or 0."""
    return max(from_all(lambda: [max(sizes, default=0)]))


def arrays_from_all(trees: Sequence[T]) -> list[T]:
    """Every process's pytrees of numpy arrays, in order. They may differ in their shapes alone."""
    structure, rows = jax.tree.structure(trees[0]), list(map(jax.tree.leaves, trees))
    shapes = from_all(lambda: [[x.shape for x in row] for row in rows])

    def exchanged(arrays: Sequence[np.ndarray], sizes: Sequence[list[int]]) -> list[np.ndarray]:
        counts = list(map(math.prod, sizes))
        mine = np.stack([np.pad(x.ravel(), (0, max(counts) - x.size)) for x in arrays])
        every = process_allgather(mine, tiled=True)
        return [x[:n].reshape(size) for x, n, size in zip(every, counts, sizes, strict=True)]

    columns = map(exchanged, zip(*rows, strict=True), zip(*shapes, strict=True))
    return [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)]


def reached_all(error: Exception) -> bool:
    """Whether every process is handling it, so that they can still act together."""
    return jax.process_count() == 1 or _TOLD in getattr(error, "__notes__", ())


def in_all(work: Callable[[], object]) -> None:
    """`from_all`, for work that gives nothing."""
    from_all(lambda: [work()])


def from_leader(work: Callable[[], T]) -> T:
    return from_all(lambda: [work()] if leads() else [])[0]


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        # JAX has no type for this, so it goes by the name of the part that failed.
        if isinstance(error, InputError) or not re.search(
            "Gloo|NCCL|CoordinationService", str(error)
        ):
            raise
        raise InputError(
            "Another process was lost, or cannot be reached. Run the same command again to resume. "
            f"JAX said: {str(error).splitlines()[0]}"
        ) from error


@_noticing_loss()
def _exchange(text: str) -> list[str]:
    width = bucket(int(process_allgather(np.int32(len(text))).max()), 1024)
    rows = process_allgather(np.frombuffer(text.ljust(width).encode(), np.uint8))
    return [row.tobytes().decode() for row in rows]


@contextmanager
def as_one_run(out: Path) -> Iterator[Path]:
    """`out` for the leader, and a scratch folder for each other process."""
    require(not re.match(r"\w\w+:/", str(out)), f"--out must be a local folder, not {out}.")
    if jax.process_count() == 1:
        yield out
        return
    with tempfile.TemporaryDirectory() as scratch, _noticing_loss():
        yield out if leads() else Path(scratch)
