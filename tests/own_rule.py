"""The manual's rule, and faulty ones."""

import re
from dataclasses import dataclass
from pathlib import Path

import jax

import jaxmem

PAGE = Path(__file__).parents[1] / "docs/own-rule.md"
SOURCE = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
names = {"__name__": __name__}
exec(SOURCE, names)
Momentum = names["Momentum"]


def changed(old, new):
    assert old in SOURCE
    exec(SOURCE.replace(old, new), made := {"__name__": __name__})
    return made["Momentum"]()


@dataclass(frozen=True)
class Twice(Momentum):
    """Its first gradients go through `inner`, and one more does not."""

    def write(self, model, params, state, lesson, unrolling):
        state, stats = super().write(model, params, state, lesson, unrolling)
        delta = state.fast_weights
        gradient = jax.grad(lambda x: jaxmem.quiz(model, x, lesson).loss)(delta)
        return state._replace(fast_weights=jax.tree.map(lambda x, g: x - g, delta, gradient)), stats
