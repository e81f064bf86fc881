"""Timing a function: compile it, check its result, and only then run it against the clock."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

import jaxmem_kernels
from jaxmem.errors import InputError

_QUEUED_SECONDS, _MOST_QUEUED = 0.02, 20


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


def multiplies_exactly(dtype: DTypeLike) -> bool:
    return np.dtype(dtype) == np.float32


def relative_error(got: jax.Array, expected: np.ndarray) -> float:
    return abs(np.asarray(got) - expected).max() / abs(expected).max()


def clocked(run: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    result = jax.block_until_ready(run())
    return result, time.perf_counter() - began


def timed(run: Callable[[], Any], repeats: int, calls: int = 1) -> Timing:
    """`run` has been run before. On an accelerator, short runs are queued several at a time, or
    the time would be mostly the host's wait for each."""
    queued = 1
    if jax.default_backend() != "cpu":
        queued = int(np.clip(_QUEUED_SECONDS / clocked(run)[1], 1, _MOST_QUEUED))

    def several() -> Any:
        return deque((run() for _ in range(queued)), maxlen=1)[0]

    seconds = np.array([clocked(several)[1] for _ in range(repeats)]) / (calls * queued)
    return Timing(*(float(pick(seconds)) for pick in (np.median, np.min, np.max)))


def compiled(case: Case, implementation: str = "auto") -> tuple[Callable[[], Any], float]:
    """The case as a function of nothing, and the seconds to trace, lower and compile it."""
    with jaxmem_kernels.using(implementation):
        program, seconds = clocked(lambda: jax.jit(case.function).lower(**case.arguments).compile())
    return lambda: program(**case.arguments), seconds


def measure(case: Case, implementation: str, repeats: int) -> dict[str, Any]:
    """What fails to run, or gives a wrong result, is not timed, and has a `failure`."""
    timing, compile_seconds, error = dict.fromkeys(Timing._fields), None, np.nan
    failure: str | None = "a wrong result"
    try:
        run, compile_seconds = compiled(case, implementation)
        result = jax.block_until_ready(run())
    except InputError:
        raise
    except Exception as cause:  # each compiler has errors of its own
        failure = f"{type(cause).__name__}: {str(cause).strip()[:300]}"
    else:
        if (error := float(case.error(result))) <= case.tolerance:
            timing, failure = timed(run, repeats, case.calls)._asdict(), None
    return {
        "case": case.name,
        "implementation": implementation,
        "device": jax.local_devices()[0].device_kind,
        **timing,
        "compile_seconds": compile_seconds,
        "error": error if np.isfinite(error) else None,
        "failure": failure,
        "flops": case.flops,
        "bytes": case.bytes,
    }
