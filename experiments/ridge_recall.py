"""How many of 64 invented facts a model recalls from its weights, after four writes of 16.

    python -m experiments.ridge_recall [--rule ridge|sgd] [--seeds N...] [--set KEY=VALUE]

The defaults were chosen on seed 100. A reply counts if it contains the fact's value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import numpy as np
import tyro

import jaxmem
from experiments.invented_facts import invented_facts
from jaxmem.batching import take
from jaxmem.memory.rows import encode_pairs, make_lesson
from jaxmem.memory.rule import MemoryState, write

KEY = jax.random.key(0)


class Recall(NamedTuple):
    seed: int
    answers: str
    before: float
    as_written: float
    first_write: float
    reworded: float


def measure(
    model: str, rule: Literal["ridge", "sgd"], seeds: Sequence[int], changes: Sequence[str] = ()
) -> Iterator[Recall]:
    settings = jaxmem.override(jaxmem.Settings(), ["answering.batch=64", *changes])
    agent = jaxmem.make_agent("weights", settings)
    agent = replace(
        agent, reading=replace(agent.reading, rule=getattr(settings, rule), extraction=None)
    )
    tokenizer = jaxmem.load_tokenizer(model)
    reader = jaxmem.TextAgent.create(agent, jaxmem.load_model(model), tokenizer, KEY)
    params, blank = reader.params, reader.read([], KEY)

    def right(memory: MemoryState, questions: list[str], values: list[str]) -> np.ndarray:
        replies = reader.ask(replace(blank, state=blank.state._replace(memory=memory)), questions)
        return np.array([v.lower() in r.text.lower() for v, r in zip(values, replies, strict=True)])

    for seed in seeds:
        asked, reworded, sentences, values = map(list, zip(*invented_facts(seed), strict=True))
        before = right(blank.state.memory, asked, values).mean()
        for style, answers in (("sentence", sentences), ("bare", values)):
            pairs = encode_pairs(tokenizer, list(zip(asked, answers, strict=True)))
            memory = blank.state.memory
            for first in range(0, 64, 16):
                lesson = make_lesson(
                    params.template, params.end, take(pairs, slice(first, first + 16))
                )
                memory, _ = write(agent.reading.rule, params.model, params.rule, memory, lesson)
            same, other = right(memory, asked, values), right(memory, reworded, values)
            yield Recall(seed, style, before, same.mean(), same[:16].mean(), other.mean())


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rule: Literal["ridge", "sgd"] = "ridge",
    seeds: tuple[int, ...] = (0,),
    set: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
) -> None:
    print(*Recall._fields, sep="\t")
    for seed, style, *shares in measure(model, rule, seeds, set):
        print(seed, style, *(f"{share:.1%}" for share in shares), sep="\t", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
