"""The read of a bank: find the nearest keys, gather their values, and mix them by their gates."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.hardware.timing import Case, relative_error
from jaxmem.memory.gate import NEAREST, gates
from jaxmem.models.slots import unit
from jaxmem_kernels import nearest_keys
from jaxmem_kernels.choice import Problem

SLOTS = (1_000, 10_000, 100_000, 1_000_000)
_EPISODES, _QUESTIONS = 2, 8
_WIDTH, _VALUE_WIDTH = 192, 16  # narrower than a model's, so that the largest banks fit in 2 GB
_THRESHOLD, _SHARPNESS = 0.1, 20.0


def _read(queries: jax.Array, keys: jax.Array, bias: jax.Array, values: jax.Array) -> jax.Array:
    top, places = nearest_keys(queries, keys, bias, NEAREST)
    shares = gates(top, jnp.float32(_THRESHOLD), jnp.float32(_SHARPNESS))
    return (shares[..., None] * values[places]).sum(1)


def bank_cases(sizes: tuple[int, ...], key: jax.Array) -> Iterator[tuple[Problem, Case]]:
    """Each episode has a bank of its own."""
    for slots in sizes:
        shapes = (_QUESTIONS, _WIDTH), (slots, _WIDTH), (_QUESTIONS, slots), (slots, _VALUE_WIDTH)
        each = zip(jax.random.split(key, 4), shapes, strict=True)
        operands = [unit(jax.random.normal(own, (_EPISODES, *shape))) for own, shape in each]
        arguments = dict(zip(("queries", "keys", "bias", "values"), operands, strict=True))
        case = Case(
            f"read of {slots:,} slots",
            jax.vmap(_read),
            arguments,
            partial(_error, operands),
            tolerance=1e-3,
            flops=2 * _QUESTIONS * arguments["keys"].size,
            bytes=arguments["keys"].nbytes + arguments["bias"].nbytes,
        )
        yield Problem.of_search(_QUESTIONS, arguments["keys"], NEAREST), case


def _error(operands: list[jax.Array], result: jax.Array) -> float:
    """Of the last episode, against float64."""
    queries, keys, bias, values = (np.asarray(x[-1], float) for x in operands)
    scores = queries @ keys.T + bias
    places = np.argpartition(-scores, NEAREST)[:, :NEAREST]
    weights = np.expm1(_SHARPNESS * (np.take_along_axis(scores, places, 1) - _THRESHOLD).clip(0))
    expected = np.einsum("rk,rkd->rd", weights, values[places]) / (1 + weights.sum(1)[:, None])
    return relative_error(result[-1], expected)
