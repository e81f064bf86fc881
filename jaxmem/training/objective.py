"""What the trainer needs of an objective."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxmem.data.examples import Example

Trainable = dict[str, Any]
"""A pytree for each name under `learn`."""
Metrics = dict[str, Float[Array, ""]]
Measure = Callable[[Trainable, Any, Any, Array], Metrics]
"""From the trainable and frozen arrays, one example and a key, to `loss` and other metrics."""


class Objective(NamedTuple):
    trainable: Trainable
    frozen: Any
    """Arrays that the loss needs too. They are an argument, so `jit` does not bake them in."""
    encode: Callable[[Sequence[Example]], Any]
    """On the host: examples to arrays with a leading batch axis."""
    measure: Measure
    export: Callable[[Trainable], None] = lambda trainable: None
    """Writes what was learned, apart from the model."""
