"""The two low-rank operations, at the sizes that the write rules give them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxmem.evaluation.settings import Settings
from jaxmem.hardware.timing import Case, multiplies_exactly, relative_error
from jaxmem.models.config import DecoderConfig
from jaxmem.models.parts import projection_shape
from jaxmem_kernels import low_rank_projection, low_rank_update
from jaxmem_kernels.choice import Problem
from jaxmem_kernels.tuning import EPISODES

_COPIES = 4  # of the operands, so that they are not all in a cache and a launch's cost is shared
_RATE = 0.1
Operands = dict[str, Any]


def kernel_cases(
    config: DecoderConfig, settings: Settings, dtype: DTypeLike, key: jax.Array
) -> Iterator[tuple[Problem, Case]]:
    """Each episode has a B, and except under `sgd` an A."""
    sites = [(name, settings.sgd.rank, False) for name in ("up", "down")]
    sites += [(name, settings.graft.rank(config.mlp_width), True) for name in ("up", "down")]
    sites += [("down", settings.ridge.slots, True)]
    for name, rank, own_a in dict.fromkeys(sites):
        for operation, tokens in (("projection", 1), ("projection", 128), ("update", 128)):
            i, o = projection_shape(config, name)
            shapes = {"x": (tokens, i), "a": (i, rank), "b": (rank, o)}
            shapes |= {"w": (i, o)} if operation == "projection" else {"g": (tokens, o)}
            shared = {"w"} if own_a else {"w", "a"}
            draw = partial(_operands, shapes, shared, dtype)
            copies = list(map(draw, jax.random.split(key, _COPIES)))
            first = copies[0]
            problem = Problem.of(
                operation, tokens, first["a"], first["b"], first.get("w", first["x"])
            )
            written = EPISODES * o * (tokens if "w" in shapes else rank) * 4
            yield (
                problem,
                Case(
                    f"{operation} {problem.phase} {i}x{o} rank {rank}",
                    partial(_each, low_rank_projection if "w" in shapes else _update, shared),
                    {"copies": copies},
                    partial(_error, first, shared),
                    tolerance=1e-4 if "g" in shapes or multiplies_exactly(dtype) else 1e-2,
                    flops=2 * EPISODES * tokens * (rank * (i + o) + i * o * ("w" in shapes)),
                    bytes=sum(x.nbytes for x in first.values()) + written,
                    calls=_COPIES,
                ),
            )


def _operands(
    shapes: dict[str, tuple[int, int]], shared: set[str], dtype: DTypeLike, key: jax.Array
) -> Operands:
    """As in the model, only W may be in bfloat16. Both terms of a result are of a like size."""
    operands = {}
    for (name, shape), own in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
        noise = jax.random.normal(own, (EPISODES,) * (name not in shared) + shape)
        scaled = noise if name in "xg" else noise * shape[0] ** -0.5
        operands[name] = scaled.astype(dtype) if name == "w" else scaled
    return operands


_update = partial(low_rank_update, rate=_RATE)


def _each(operation: Callable[..., jax.Array], shared: set[str], copies: list[Operands]) -> Any:
    axes = {name: None if name in shared else 0 for name in copies[0]}
    return [jax.vmap(lambda named: operation(**named), [axes])(operands) for operands in copies]


def _error(operands: Operands, shared: set[str], results: list[jax.Array]) -> float:
    """Of the last episode, against float64."""
    m = {k: np.asarray(x if k in shared else x[-1]).astype(np.float64) for k, x in operands.items()}
    xa = m["x"] @ m["a"]
    expected = m["x"] @ m["w"] + xa @ m["b"] if "w" in m else m["b"] - _RATE * xa.T @ m["g"]
    return relative_error(results[0][-1], expected)
