"""Checking and timing an operation's implementations, on random operands."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

EPISODES = 8
_MARGIN = 0.97  # a kernel has to beat XLA by more than a timing's noise
_REPEATS, _QUEUED = 3, 10
_log = logging.getLogger(__name__)


class Trial(NamedTuple):
    """A typical call of an operation, with `auto` as its implementation."""

    function: Callable[..., Any]
    operands: Sequence[jax.ShapeDtypeStruct]
    """They are drawn from a standard normal."""
    differentiated: int = 0
    """A backward pass gives the gradients of so many of the first operands."""


def fastest(seconds: Mapping[str, float]) -> str:
    """One that failed takes forever, and nothing wins if there was no result to check against."""
    times = {**seconds, "xla": seconds["xla"] * _MARGIN}
    return min(times, key=times.__getitem__) if times["xla"] < math.inf else "xla"


def measure(
    trial: Trial, names: Sequence[str], using: Callable[[str], AbstractContextManager[Any]]
) -> dict[str, float]:
    """The seconds of each. The first is the reference, and one that differs from it is not timed.

    An operation asks for this while it is traced. JAX traces by thread, so a new one can compute.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_measure, trial, names, using).result()


def _measure(
    trial: Trial, names: Sequence[str], using: Callable[[str], AbstractContextManager[Any]]
) -> dict[str, float]:
    def call(*operands: jax.Array) -> Any:
        if not (count := trial.differentiated):
            return trial.function(*operands)
        varied, fixed = operands[:count], operands[count:]
        result, backward = jax.vjp(lambda *xs: trial.function(*xs, *fixed), *varied)
        return result, backward(result)

    rounds = any(x.dtype == jnp.bfloat16 for x in trial.operands)
    seconds, expected = dict.fromkeys(names, math.inf), None
    for name in names:
        try:
            each = zip(jax.random.split(jax.random.key(0), 8), trial.operands, strict=False)
            operands = [jax.random.normal(key, x.shape, x.dtype) for key, x in each]
            with using(name):
                program = jax.jit(call).lower(*operands).compile()
            result = jax.tree.leaves(jax.block_until_ready(program(*operands)))
            expected = result if name == names[0] else expected
            if expected and all(map(_is_near, result, expected, [rounds] * len(result))):
                seconds[name] = min(_timed(program, operands) for _ in range(_REPEATS))
            else:
                _log.warning("The kernel %s does not give XLA's result, and is not used.", name)
        except Exception as error:  # each compiler has errors of its own
            _log.warning("%s failed, and is not chosen: %s", name, str(error).strip()[:300])
    return seconds


def _is_near(got: jax.Array, expected: jax.Array, in_bfloat16: bool) -> bool:
    return bool(abs(got - expected).max() <= (3e-2 if in_bfloat16 else 2e-4) * abs(expected).max())


def _timed(program: Callable[..., Any], operands: Sequence[jax.Array]) -> float:
    """Several calls are queued, or the time would be mostly the host's wait for each."""
    began = time.perf_counter()
    for _ in range(_QUEUED):
        result = program(*operands)
    jax.block_until_ready(result)
    return (time.perf_counter() - began) / _QUEUED
