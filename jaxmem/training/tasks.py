"""The `meta` objective's examples as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmem.data.examples import Example
from jaxmem.memory.rows import Pairs
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.tokens import Tokens


class MetaTask(NamedTuple):
    """One meta-learning example: rows to write, and rows to ask."""

    taught: Pairs
    asked: Pairs


class TaskEncoder:
    """Pads every task to the largest in the data, and no further: one shape, with little waste."""

    def __init__(self, tokenizer: Tokenizer, examples: Sequence[Example]) -> None:
        self._counts = {part: max(len(e[part]) for e in examples) for part in MetaTask._fields}
        pairs = [pair for example in examples for part in example.values() for pair in part]
        self._ids = {
            half: {text: tokenizer.encode(space + text) for text in {pair[half] for pair in pairs}}
            for half, space in (("question", ""), ("answer", " "))
        }
        self._widths = {half: max(map(len, ids.values())) for half, ids in self._ids.items()}

    def __call__(self, examples: Sequence[Example]) -> MetaTask:
        def pairs(example: Example, part: str) -> Pairs:
            padding: list[list[int]] = [[]] * (self._counts[part] - len(example[part]))
            questions, answers = (
                Tokens.batch([ids[p[half]] for p in example[part]] + padding, self._widths[half])
                for half, ids in self._ids.items()
            )
            return Pairs(questions, answers, jnp.arange(self._counts[part]))

        tasks = [
            MetaTask(*(pairs(example, part) for part in MetaTask._fields)) for example in examples
        ]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *tasks)
