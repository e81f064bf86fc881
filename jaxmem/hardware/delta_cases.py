"""The gated delta rule: in chunks, a token at a time, and under the state-rank probe."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmem.hardware.timing import Case, relative_error
from jaxmem.memory.factorisations import singular_values
from jaxmem_kernels import delta_states, gated_delta_rule
from jaxmem_kernels.choice import Problem
from jaxmem_kernels.delta.reference import Steps, recurrence

TOKENS = 2048
_PROBED = (512, 1024, 1536, 2048)


def delta_cases(heads: int, width: int, seed: int) -> tuple[Problem, Case, Case, Case]:
    """The chunked rule, the recurrence and the probe. Each counts the recurrence's operations."""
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

    def spectra(steps: Steps) -> jax.Array:
        gates = steps.log_decays[..., 0], steps.strengths[..., 0]
        return singular_values(delta_states(steps.keys, steps.values, *gates, times=_PROBED))

    chunked, problem = case("chunked", in_chunks), Problem.of_delta_rule(TOKENS, width, width)
    probe = chunked._replace(
        name=f"state rank {heads}x{width}x{width}",
        function=spectra,
        error=partial(_spectra_error, steps),
    )
    return problem, chunked, case("recurrence", by_token), probe


def _by_token(steps: Steps) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The last head's output and state after each token, in float64."""
    state = np.zeros((steps.keys.shape[-1], steps.values.shape[-1]))
    for q, k, v, log_decay, strength in zip(
        *(np.asarray(x[:, -1], float) for x in steps), strict=True
    ):
        state = state * np.exp(log_decay)
        state += strength * np.outer(k, v - k @ state)
        yield q @ state, state


def _error(steps: Steps, result: tuple[jax.Array, jax.Array]) -> float:
    outputs, states = zip(*_by_token(steps), strict=True)
    errors = (
        relative_error(result[0][:, -1], np.array(outputs)),
        relative_error(result[1][-1], states[-1]),
    )
    return np.max(errors)


def _spectra_error(steps: Steps, spectra: jax.Array) -> float:
    states = [state for done, (_, state) in enumerate(_by_token(steps), 1) if done in _PROBED]
    return relative_error(spectra[:, -1], np.linalg.svd(states, compute_uv=False))
