"""A user's own benchmark: JSON Lines of episodes, each with turns and questions."""

from collections.abc import Sequence
from pathlib import Path

from jaxmem.data.episodes import (
    Episode,
    Question,
    Turn,
    read_episodes,
    shares_evidence,
    with_controls,
)
from jaxmem.data.json_records import Record
from jaxmem.errors import require

LAYOUT = '{"turns": [{"text"}, ...], "questions": [{"question", "answer"}, ...]}'


def read_own_episodes(path: Path) -> list[Episode]:
    return with_controls(read_episodes(path, LAYOUT, _episode), shares_evidence)


def _episode(number: int, record: Record) -> Episode:
    name = record.optional("id") or str(number)
    written = [{"text": t} if isinstance(t, str) else t for t in record.get("turns", list)]
    turns = [_turn(turn) for turn in record._replace(fields={"turns": written}).children("turns")]
    asked = record.children("questions")
    require(bool(asked), f"{record.place}: there is no question.")
    questions = [_question(question, f"{name}:{n}", turns) for n, question in enumerate(asked)]
    return Episode(name, tuple(turns), tuple(questions))


def _turn(record: Record) -> Turn:
    text = record.get("content" if "content" in record.fields else "text", str, int, float)
    speaker = record.optional("speaker") or record.optional("name") or record.optional("role")
    return Turn(str(text), speaker, record.optional("time"))


def _question(record: Record, name: str, turns: Sequence[Turn]) -> Question:
    several = isinstance(record.fields.get("answer"), list)
    answers = record.texts("answer") if several else [record.text("answer")]
    require(bool(answers), f"{record.place}: the answer is empty.")
    written = [] if record.fields.get("evidence") is None else record.texts("evidence")
    places = [place.strip().removesuffix(".0") for place in written]
    require(
        all(place.isdecimal() and int(place) < len(turns) for place in places),
        f"{record.place}: 'evidence' must be a list of turn numbers, from 0 to {len(turns) - 1}.",
    )
    return Question(
        record.optional("id") or name,
        record.text("question"),
        answers[0],
        aliases=tuple(answers[1:]),
        groups=tuple(filter(None, [record.optional("category")])),
        preface=record.optional("preface"),
        evidence=tuple(turns[int(place)] for place in places),
    )
