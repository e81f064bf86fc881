"""Timing a function: compile it, check its result, and only then run it against the clock."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxmem_kernels


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    error: Callable[[Any], float]
    """How far a result is from an independent one."""
    tolerance: float
    flops: float
    bytes: float
    """The least that the work needs of each: padding and copies do not count."""
    calls: int = 1
    """Times that `function` does the work."""


class Timing(NamedTuple):
    seconds: float
    """The median."""
    fastest: float
    slowest: float


def clocked(run: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    result = jax.block_until_ready(run())
    return result, time.perf_counter() - began


def timed(run: Callable[[], Any], repeats: int, calls: int = 1) -> Timing:
    """`run` has been run before."""
    seconds = np.array([clocked(run)[1] for _ in range(repeats)]) / calls
    return Timing(*(float(pick(seconds)) for pick in (np.median, np.min, np.max)))


def compiled(case: Case, implementation: str = "auto") -> tuple[Callable[[], Any], float]:
    """The case as a function of nothing, and the seconds to trace, lower and compile it."""
    with jaxmem_kernels.using(implementation):
        program, seconds = clocked(lambda: jax.jit(case.function).lower(**case.arguments).compile())
    return lambda: program(**case.arguments), seconds


def measure(case: Case, implementation: str, repeats: int) -> dict[str, Any]:
    """A wrong result is not timed: its `seconds` is None."""
    run, compile_seconds = compiled(case, implementation)
    error = float(case.error(run()))
    right = error <= case.tolerance
    timing = timed(run, repeats, case.calls)._asdict() if right else dict.fromkeys(Timing._fields)
    return {
        "case": case.name,
        "implementation": implementation,
        "device": jax.local_devices()[0].device_kind,
        **timing,
        "compile_seconds": compile_seconds,
        "error": error if np.isfinite(error) else None,
        "flops": case.flops,
        "bytes": case.bytes,
    }
