"""The interface between the trainer and an objective."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxmem.models.mesh import rows_of
from jaxmem.models.processes import my_share
from jaxmem.models.sharding import over_mesh

Arrays = dict[str, Any]
"""Pytrees by name: one for each rate under `learn`, and those that are kept beside them."""
Metrics = dict[str, Float[Array, ""]]
Measure = Callable[[Arrays, Any, Any, Array], Metrics]
"""From the arrays, `frozen`, one row of a batch and a key, to `loss` and other metrics."""


class StepBatch(NamedTuple):
    """What one step learns from."""

    batch: Any
    """Arrays with a leading axis of rows: `my_share` of the step's."""
    metrics: dict[str, float | None]
    sample: dict[str, Any]
    """Text for a person to read."""


class Objective(NamedTuple):
    """An objective's functions and arrays."""

    frozen: Any
    """Arrays that the loss needs too. They are an argument, so `jit` does not bake them in."""
    draw: Callable[[Arrays, Sequence[Any], Array], StepBatch]
    """On the host: from examples to a batch."""
    measure: Measure
    assess: Callable[[Arrays, Sequence[Any], Array], Iterator[Mapping[str, Any]]]
    """The metrics of each held-out example that is in `my_share`."""
    headline: str
    """The metric that matters most."""
    trainable: Arrays
    """Apart from θ₀ and its adapter, which are the trainer's."""
    kept: Arrays
    """Not trained, but saved in each checkpoint."""
    refresh: Callable[[Arrays, int], Arrays] = lambda arrays, steps_done: {}
    """New values for any of `kept`."""
    export: Callable[[Arrays], None] = lambda arrays: None
    """Writes what was learned, apart from the model."""


def supervised(
    frozen: Any, encode: Callable[[Sequence[Any]], Any], measure: Measure, mesh: Mesh | None
) -> Objective:
    """An objective whose batches do not depend on the model."""

    def one(shared: tuple[Arrays, Any, Array], row: Any) -> Metrics:
        arrays, frozen, key = shared
        return measure(arrays, frozen, row, key)

    @jax.jit
    def measured(arrays: Arrays, frozen: Any, rows: Any, key: Array) -> Metrics:
        return over_mesh(one, mesh, (arrays, frozen, key), rows)

    def draw(arrays: Arrays, examples: Sequence[Any], key: Array) -> StepBatch:
        return StepBatch(encode([examples[n] for n in my_share(len(examples))]), {}, {})

    def assess(arrays: Arrays, examples: Sequence[Any], key: Array) -> Iterator[Metrics]:
        mine, size = [examples[n] for n in my_share(len(examples))], rows_of(mesh)
        for first in range(0, len(mine), size):
            some = mine[first : first + size]
            metrics = jax.device_get(measured(arrays, frozen, encode((some * size)[:size]), key))
            yield from (
                {name: x[n].item() for name, x in metrics.items()} for n in range(len(some))
            )

    return Objective(frozen, draw, measure, assess, "loss", {}, {})
