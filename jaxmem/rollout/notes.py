"""Notes: extracted pairs as text, and which of them hold after corrections."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmem.batching import take
from jaxmem.data.dates import is_before, possible_times
from jaxmem.data.episodes import Turn
from jaxmem.data.topics import topic
from jaxmem.envs.spans import Span
from jaxmem.memory.rows import Pairs
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.episode import Step
from jaxmem.rollout.managing import Notebook
from jaxmem.tokens import Tokens


class Note(NamedTuple):
    """An extracted pair, as text. A note of `managed` has no question."""

    question: str
    answer: str
    span: int
    """The number of the span that it came from."""
    time: str
    turn: int = 0
    """The number of the turn that it came from."""
    step: int = 0
    """The write that made it, counted from 0."""
    moment: str = ""
    """Its turn's time as it was given, where `time` is only the day."""
    details: str = ""
    """The other columns of its row."""

    @property
    def text(self) -> str:
        return f"{self.question} {self.answer}".strip() + f" ({self.details})" * bool(self.details)


def _timely(notes: Iterable[Note]) -> Iterator[Note]:
    """Drops each note whose question an earlier note answered at a later time."""
    latest: dict[str, str] = {}
    for note in notes:
        if note.question and possible_times(time := note.moment or note.time):
            if is_before(time, latest.get(topic(note.question), "")):
                continue
            latest[topic(note.question)] = time
        yield note


def current_notes(notes: Iterable[Note]) -> list[Note]:
    """Drops the notes whose question was answered again later. Answers given together all stand."""
    by_details: dict[str, list[Note]] = defaultdict(list)
    for note in notes:
        by_details[note.details].append(note)
    standing: dict[tuple[str, str | int], dict[str, Note]] = defaultdict(dict)
    for details, some in by_details.items():
        for number, note in enumerate(_timely(some)):
            answers = standing[details, topic(note.question) or number]
            if any(_occasion(old) != _occasion(note) for old in answers.values()):
                answers.clear()
            answers[note.answer] = note
    return sorted(
        (n for answers in standing.values() for n in answers.values()), key=lambda n: n.turn
    )


def _occasion(note: Note) -> str | int:
    return note.moment or note.time or note.step


def with_corrections(notes: Iterable[Note]) -> Iterator[Note]:
    """What to write: a new answer also goes under its question's earlier wordings."""
    wordings: dict[str, dict[str, str]] = defaultdict(dict)
    for note in _timely(notes):
        said = wordings[topic(note.question)]
        outdated = [question for question, old in said.items() if old != note.answer]
        said.update(corrected := dict.fromkeys([*outdated, note.question], note.answer))
        yield from (note._replace(question=question) for question in corrected)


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
    table: Pairs,
    chunks: Sequence[range],
    turns: Sequence[Turn],
    spans: Sequence[Span],
    tokenizer: Tokenizer,
) -> list[Note]:
    written_at = {number: step for step, chunk in enumerate(chunks) for number in chunk}

    def note(question: str, answer: str, number: int) -> Note:
        span = spans[number]
        turn = next((n for n in span.turns if answer in turns[n].text), span.turns[-1])
        return Note(question, answer, number, span.time, turn, written_at[number], turns[turn].time)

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
