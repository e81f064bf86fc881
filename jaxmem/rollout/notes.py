"""What a reading wrote down, from the arrays of its trajectory to text."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxmem.batching import take
from jaxmem.data.episodes import Turn
from jaxmem.envs.spans import Span
from jaxmem.memory.rows import Pairs
from jaxmem.rollout.episode import Step
from jaxmem.rollout.evidence import Note
from jaxmem.rollout.managing import Notebook
from jaxmem.text.tokenizer import Tokenizer
from jaxmem.tokens import Tokens


def chunks_of(steps: Step) -> list[range]:
    """The numbers of the spans that each write read."""
    ends = [] if steps.last_span is None else (steps.last_span[steps.triggered] + 1).tolist()
    return list(map(range, [0, *ends], ends))


def pairs_by_span(pairs: Pairs, spans: int) -> Pairs:
    """From [steps, context spans, pairs] to [episode spans, pairs], in numpy."""
    found = take(pairs, pairs.real.any(-1))

    def scatter(x: np.ndarray) -> np.ndarray:
        table = np.zeros((spans, *x.shape[1:]), x.dtype)
        table[found.sources.max(-1)] = x
        return table

    return jax.tree.map(scatter, found)


def _texts(tokens: Tokens, tokenizer: Tokenizer) -> list[str]:
    return [tokenizer.decode(ids).strip() for ids in tokens.to_lists()]


def pair_notes(
    table: Pairs, steps: Step, turns: Sequence[Turn], spans: Sequence[Span], tokenizer: Tokenizer
) -> list[Note]:
    written_at = {number: step for step, chunk in enumerate(chunks_of(steps)) for number in chunk}

    def note(question: str, answer: str, number: int) -> Note:
        span = spans[number]
        turn = next((n for n in span.turns if answer in turns[n].text), span.turns[-1])
        return Note(question, answer, number, span.time, turn, written_at[number])

    numbers = np.indices(table.sources.shape)[0].reshape(-1).tolist()
    questions, answers = _texts(table.questions, tokenizer), _texts(table.answers, tokenizer)
    return [note(*row) for row in zip(questions, answers, numbers, strict=True) if all(row[:2])]


def managed_notes(
    book: Notebook, steps: Step, turns: Sequence[Turn], spans: Sequence[Span], tokenizer: Tokenizer
) -> list[Note]:
    """Oldest first. Each is put down to the turn of its step that has most of its words."""
    chunks = chunks_of(steps)

    def note(step: int, text: str) -> Note:
        words = set(text.lower().split())
        read = [(number, turn) for number in chunks[step] for turn in spans[number].turns]
        number, turn = max(read, key=lambda at: len(words & set(turns[at[1]].text.lower().split())))
        return Note("", text, number, turns[turn].time, turn, step)

    rows = zip(book.written_at.tolist(), _texts(book.texts, tokenizer), strict=True)
    return [note(*row) for row in sorted(rows, key=lambda row: row[0]) if row[1]]
