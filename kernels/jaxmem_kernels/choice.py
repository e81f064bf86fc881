"""Which implementation runs: the one that is asked for, or the one that was measured fastest."""

import json
import logging
import math
import os
import tempfile
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxmem_kernels.kernel import Kernels
from jaxmem_kernels.tuning import Trial, fastest, measure

Implementation = str | Kernels
"""`auto`, `xla`, or a platform and optionally its tile, as `tpu` or `gpu:64`. Or the kernels."""
CUDNN = "cudnn"
"""XLA, with cuDNN's attention. It runs on GPUs that the other kernels do not."""
_FORMAT = 1
_TILES = {"tpu": (512, 256, 1024), "gpu": (128, 64)}
DECODE_TOKENS = 16
_context = jax.make_user_context("auto")
_log = logging.getLogger(__name__)
_tuned: dict[tuple[Path, str], str] = {}  # by this process, which may be unable to write the table


class Problem(NamedTuple):
    """Calls that are alike enough to share a measurement."""

    operation: str
    phase: str
    inputs: int
    outputs: int
    rank: int
    """Or a bank's slots, or attention's tokens."""
    dtype: str

    @classmethod
    def of(cls, operation: str, tokens: int, a: Any, b: Any, largest: Any) -> "Problem":
        sizes = a.shape[-2], b.shape[-1], b.shape[-2]
        return cls(operation, _phase(tokens), *sizes, str(largest.dtype))

    @classmethod
    def of_delta_rule(cls, tokens: int, key_width: int, value_width: int) -> "Problem":
        return cls("delta", _phase(tokens), key_width, value_width, 1, "float32")

    @classmethod
    def of_search(cls, rows: int, keys: Any, k: int) -> "Problem":
        return cls("nearest", _phase(rows), keys.shape[-1], k, keys.shape[-2], str(keys.dtype))


def _phase(tokens: int) -> str:
    return "decode" if tokens <= DECODE_TOKENS else "prefill"


def using(implementation: Implementation) -> AbstractContextManager[Any]:
    """Sets what `auto` means for all that is traced inside, a whole model included.

    Args:
        implementation: `xla`, or a platform and optionally its tile, as `tpu` or `gpu:64`.
            `auto` checks and times each at an operation's first use, and keeps the fastest.

    Returns:
        A context manager.
    """
    if implementation != "auto":
        kernels_for(implementation)
    return _context(implementation)


def candidates(operation: str = "projection") -> list[str]:
    """All that can run on this device, with the reference first."""
    device = jax.local_devices()[0]
    if operation == "attention":
        return ["xla", *{"tpu": ["tpu"], "gpu": [CUDNN]}.get(device.platform, [])]
    hopper = getattr(device, "compute_capability", "") == "9.0" and _has_mosaic_gpu()
    tiles = _TILES[device.platform] if device.platform == "tpu" or hopper else ()
    if device.platform == "gpu" and not hopper:
        _say_that_xla_runs(device.device_kind)
    has_tiles = operation in ("projection", "update")
    return ["xla", *(f"{device.platform}:{tile}" for tile in tiles[: None if has_tiles else 1])]


@cache
def _say_that_xla_runs(card: str) -> None:
    _log.warning(
        "On this %s, XLA runs the low-rank operations, the search of a bank and the delta rule. "
        "Their kernels need a Hopper GPU and jax 0.11.2 or later.",
        card,
    )


def chosen(
    problem: Problem,
    implementation: Implementation = "auto",
    trial: Trial | None = None,
    operand: jax.Array | None = None,
) -> Implementation:
    """What is asked for, or else what was fastest. A `trial` finds that out if nothing has yet.

    Args:
        operand: if XLA is to partition it over a mesh, it stays with XLA: a kernel cannot be split.
    """
    if implementation == "auto":
        implementation = _context.value
    if implementation != "auto":
        return implementation
    mesh = None if operand is None else jax.typeof(operand).sharding.mesh
    if mesh is not None and mesh.size > 1 and not mesh.are_all_axes_manual:
        return "xla"
    # Several processes must compile the same program, so no timing of their own may decide.
    alone, path, key = jax.process_count() == 1, _table_path(), _key(problem)
    if known := (alone and _measured(path).get(key)) or _tuned.get((path, key)):
        return known
    names = candidates(problem.operation)
    if trial is None or len(names) == 1 or not (alone or problem.operation == "attention"):
        return "xla"
    seconds = measure(trial, names, using)
    right = [name for name in names if seconds[name] < math.inf]
    _tuned[path, key] = fastest(seconds) if alone or not right else right[-1]
    if alone and "xla" in right:  # if even XLA failed, as for want of memory, nothing was learned
        with suppress(OSError):
            remember({problem: _tuned[path, key]})
    return _tuned[path, key]


def kernels_for(implementation: Implementation) -> Kernels | None:
    """None for XLA. Pallas takes a while to import, so that waits until here."""
    if not isinstance(implementation, str):
        return implementation
    if implementation in ("xla", CUDNN):
        return None
    platform, _, tile = implementation.partition(":")
    if platform not in _TILES or tile not in ("", *map(str, _TILES[platform])):
        tiled = ", ".join(f"{name}:{tile}" for name, tiles in _TILES.items() for tile in tiles)
        raise ValueError(f"{implementation!r} is not one of auto, xla, tpu, gpu, cudnn, {tiled}.")
    if platform == "tpu":
        from jaxmem_kernels.tpu import Tpu

        return Tpu(int(tile or Tpu.tile))
    if not _has_mosaic_gpu():
        raise ValueError(f"The GPU kernels need jax 0.11.2 or later, not {jax.__version__}.")
    from jaxmem_kernels.gpu import Gpu

    return Gpu(int(tile or Gpu.tile))


def remember(winners: dict[Problem, str]) -> Path:
    """For this kind of device and this version of jax. What is already compiled does not change."""
    path = _table_path()
    table = _measured(path) | {_key(problem): name for problem, name in winners.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump({"format": _FORMAT, "fastest": table}, file, indent=1)
    Path(file.name).replace(path)
    _measured.cache_clear()
    return path


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("JAXMEM_CACHE") or shared / "jaxmem").expanduser()


def _table_path() -> Path:
    return cache_folder() / "kernels.json"


def _key(problem: Problem) -> str:
    """Ranks go by the next power of two: while it fits, `ridge` has a few more than its slots."""
    problem = problem._replace(rank=1 << (problem.rank - 1).bit_length())
    return " ".join(map(str, (jax.local_devices()[0].device_kind, jax.__version__, *problem)))


@cache
def _measured(path: Path) -> dict[str, str]:
    """A table that is missing or damaged has measured nothing."""
    try:
        stored = json.loads(path.read_bytes())
        table = stored["fastest"] if stored["format"] == _FORMAT else {}
        return {key: name for key, name in table.items() if isinstance(name, str)}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _has_mosaic_gpu() -> bool:
    return jax.__version_info__ >= (0, 11, 2)
