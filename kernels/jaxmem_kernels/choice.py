"""Which implementation runs: the one that is asked for, or the one that was measured fastest."""

import json
import os
import tempfile
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxmem_kernels.kernel import Kernels

Implementation = str | Kernels
"""`auto`, `xla`, or a platform and optionally its tile, as `tpu` or `gpu:64`. Or the kernels."""
_FORMAT = 1
_TILES = {"tpu": (512, 256, 1024), "gpu": (128, 64)}
_DECODE_TOKENS = 16
_context = jax.make_user_context("auto")


class Problem(NamedTuple):
    """Calls that are alike enough to share a measurement."""

    operation: str
    phase: str
    inputs: int
    outputs: int
    rank: int
    dtype: str

    @classmethod
    def of(cls, operation: str, tokens: int, a: Any, b: Any, largest: Any) -> "Problem":
        sizes = a.shape[-2], b.shape[-1], b.shape[-2]
        return cls(operation, _phase(tokens), *sizes, str(largest.dtype))

    @classmethod
    def of_delta_rule(cls, tokens: int, key_width: int, value_width: int) -> "Problem":
        return cls("delta", _phase(tokens), key_width, value_width, 1, "float32")


def _phase(tokens: int) -> str:
    return "decode" if tokens <= _DECODE_TOKENS else "prefill"


def using(implementation: Implementation) -> AbstractContextManager[Any]:
    """Sets what `auto` means for all that is traced inside, a whole model included.

    Args:
        implementation: `xla`, or a platform and optionally its tile, as `tpu` or `gpu:64`.
            `auto` is XLA, except where `jaxmem bench --tune` has measured a faster kernel.

    Returns:
        A context manager.
    """
    if implementation != "auto":
        kernels_for(implementation)
    return _context(implementation)


def candidates() -> list[str]:
    """All that can run on this device, with the reference first."""
    device = jax.local_devices()[0]
    hopper = getattr(device, "compute_capability", "") == "9.0" and _has_mosaic_gpu()
    tiles = _TILES[device.platform] if device.platform == "tpu" or hopper else ()
    return ["xla", *(f"{device.platform}:{tile}" for tile in tiles)]


def chosen(problem: Problem, implementation: Implementation = "auto") -> Implementation:
    if implementation == "auto":
        implementation = _context.value
    if implementation == "auto":
        return _measured(_table_path()).get(_key(problem), "xla")
    return implementation


def kernels_for(implementation: Implementation) -> Kernels | None:
    """None for XLA. Pallas takes a while to import, so that waits until here."""
    if not isinstance(implementation, str):
        return implementation
    if implementation == "xla":
        return None
    platform, _, tile = implementation.partition(":")
    if platform not in _TILES or tile not in ("", *map(str, _TILES[platform])):
        tiled = ", ".join(f"{name}:{tile}" for name, tiles in _TILES.items() for tile in tiles)
        raise ValueError(f"{implementation!r} is not one of auto, xla, tpu, gpu, {tiled}.")
    if platform == "tpu":
        from jaxmem_kernels.tpu import Tpu

        return Tpu(int(tile or Tpu.tile))
    if not _has_mosaic_gpu():
        raise ValueError(f"The GPU kernels need jax 0.11.2 or later, not {jax.__version__}.")
    from jaxmem_kernels.gpu import Gpu

    return Gpu(int(tile or Gpu.tile))


def remember(fastest: dict[Problem, str]) -> Path:
    """For this kind of device and this version of jax. What is already compiled does not change."""
    path = _table_path()
    table = _measured(path) | {_key(problem): name for problem, name in fastest.items()}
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
    """A table that is missing or damaged has measured nothing, so XLA runs."""
    try:
        stored = json.loads(path.read_bytes())
        table = stored["fastest"] if stored["format"] == _FORMAT else {}
        return {key: name for key, name in table.items() if isinstance(name, str)}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _has_mosaic_gpu() -> bool:
    return jax.__version_info__ >= (0, 11, 2)
