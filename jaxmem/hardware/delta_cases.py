"""The gated delta rule: in chunks, and a token at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmem.hardware.timing import Case
from jaxmem_kernels import gated_delta_rule
from jaxmem_kernels.choice import Problem
from jaxmem_kernels.delta.reference import Steps, recurrence

TOKENS = 2048


def delta_cases(heads: int, width: int, seed: int) -> tuple[Problem, Case, Case]:
    """The chunked rule, and the recurrence. The operations counted are the recurrence's."""
    rng = np.random.default_rng(seed)
    queries, keys, values = rng.normal(size=(3, TOKENS, heads, width))
    queries, keys = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (queries, keys))
    gates = -rng.exponential(0.05, (TOKENS, heads, 1)), rng.uniform(size=(TOKENS, heads, 1))
    steps = Steps(*(jax.numpy.asarray(x, "float32") for x in (queries, keys, values, *gates)))

    def case(name: str, function: Callable[[Steps], Any]) -> Case:
        return Case(
            f"delta rule {name} {heads}x{width}x{width}",
            function,
            {"steps": steps},
            partial(_error, steps),
            tolerance=1e-4,
            flops=6 * heads * TOKENS * width**2,
            bytes=4 * steps.values.nbytes,
        )

    def in_chunks(steps: Steps) -> Any:
        return gated_delta_rule(*steps[:3], steps.log_decays[..., 0], steps.strengths[..., 0])

    def by_token(steps: Steps) -> Any:
        return recurrence(steps, jax.numpy.zeros((heads, width, width)), erase=True)

    problem = Problem.of_delta_rule(TOKENS, width, width)
    return problem, case("chunked", in_chunks), case("recurrence", by_token)


def _error(steps: Steps, result: tuple[jax.Array, jax.Array]) -> float:
    """Of the last head's outputs and state, against float64."""
    state, outputs = np.zeros(result[1].shape[1:]), []
    for q, k, v, log_decay, strength in zip(
        *(np.asarray(x[:, -1], float) for x in steps), strict=True
    ):
        state *= np.exp(log_decay)
        state += strength * np.outer(k, v - k @ state)
        outputs.append(q @ state)
    pairs = zip((result[0][:, -1], result[1][-1]), (np.array(outputs), state), strict=True)
    return np.max([abs(np.asarray(got) - x).max() / abs(x).max() for got, x in pairs])
