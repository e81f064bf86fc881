"""What the TMEM paper's rule stores at each learning rate. One `vmap` tries all the rates.

The pairs are from the extractor's corpus, so no benchmark is tuned on. Those that are not written
show how much of a gain is only the style of an answer.

python -m experiments.sgd_rates
"""

import random
from pathlib import Path

import jax
import jax.numpy as jnp
import tyro
from jaxtyping import Array

import jaxmem
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.data.passages import read_passages
from jaxmem.memory.rows import WriteBatch
from jaxmem.memory.sgd import Sgd
from jaxmem.models.checkpoint import DtypeName
from jaxmem.rollout.params import Params

CORPUS = Path(__file__).parent / "extractor" / "corpus"
RULE = Sgd()


@jax.jit
def scores(params: Params, rates: Array, lessons: list[WriteBatch]) -> Array:
    """[rates, lessons, 2]: the loss and the number right, after writing the first lesson.

    The layers below Δ do not depend on the rate, so `vmap` runs them once.
    """

    def at(rate: Array) -> Array:
        rule = params.rule._replace(learning_rate=rate)
        memory, _ = jaxmem.write_all(
            RULE, params.model, rule, lessons[0], len(lessons[0].rows.real)
        )
        quizzes = (jaxmem.quiz(params.model, memory.fast_weights, lesson) for lesson in lessons)
        return jnp.array([[quiz.loss, quiz.right.sum()] for quiz in quizzes])

    return jax.vmap(at)(rates)


def main(
    model: str = DEFAULT_MODEL,
    dtype: DtypeName = "auto",
    corpus: Path = CORPUS / "encyclopedia.txt",
    pairs: int = 32,
    rates: tuple[float, ...] = (0, 1e-4, 5e-4, 2e-3, 8e-3, 3e-2),
) -> None:
    passages = read_passages(corpus)
    random.Random(0).shuffle(passages)
    texts = [(pair.question, pair.answer) for passage in passages for pair in passage.facts]
    agent, key = jaxmem.make_agent("tmem"), jax.random.key(0)
    writer = jaxmem.TextAgent.create(
        agent, jaxmem.load_model(model, dtype), jaxmem.load_tokenizer(model), key
    )
    lessons = [writer.lesson(texts[:pairs]), writer.lesson(texts[-pairs:])]
    print(f"rate: loss and right of {pairs} written pairs, and of {pairs} others")
    for rate, both in zip(rates, scores(writer.params, jnp.array(rates), lessons), strict=True):
        print(f"{rate:g}:", *(f"{loss:.2f} {right:.0f}" for loss, right in both), sep="  ")


if __name__ == "__main__":
    tyro.cli(main)
