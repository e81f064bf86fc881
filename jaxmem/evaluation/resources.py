"""How much memory the device has, and how much of it has been used."""

import sys
from contextlib import suppress
from pathlib import Path

import jax
import psutil


def _device_stats() -> dict[str, int]:
    return jax.local_devices()[0].memory_stats() or {}


def memory_limit() -> int:
    """Bytes of the accelerator or, on a CPU, of the machine or its container."""
    limit = _device_stats().get("bytes_limit") or psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        if jax.default_backend() == "cpu":
            return min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def restart_peak() -> None:
    """Resets the peak of RAM, on Linux. Elsewhere the peak is the whole process's."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """The most bytes that the accelerator has held or, on a CPU, this process."""
    if peak := _device_stats().get("peak_bytes_in_use"):
        return peak
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
