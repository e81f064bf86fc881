"""SQuAD (Rajpurkar et al., 2016) as a memory test: read passages, then answer with them gone."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxmem.data.download import RemoteFile
from jaxmem.data.episodes import Episode, Question, Turn, require_unique
from jaxmem.data.files import checksum
from jaxmem.data.json_records import Record, read_records
from jaxmem.errors import require, require_positive

SOURCE = RemoteFile(
    "https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v1.1.json",
    "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9",
)
_SENTENCE_END = re.compile(r'(?<=[a-z\d)"])[.!?](?= [A-Z])')  # and not an initial's full stop


@dataclass(frozen=True)
class Squad:
    """The settings of the `squad` benchmark."""

    passages: int = 40
    """Passages in one memory."""
    split: Literal["all", "tune", "report"] = "all"
    """An article is in `tune` or `report` by a hash of its title, whatever file it is in."""
    max_words: int = 0
    """Keep the first sentences of a passage that fit, and the questions that they answer."""
    numbers_only: bool = False
    """Keep the questions with a digit in their answer, and the passages that have one."""

    def __post_init__(self) -> None:
        require_positive(self, "passages")
        require(self.max_words >= 0, "max_words must be 0 or more.")


class _Passage(NamedTuple):
    turn: Turn
    """The article's title is its speaker, so that every span of it says what it is about."""
    questions: list[Question]


def read_squad(path: Path, settings: Squad, seed: int) -> list[Episode]:
    """Splits shuffled passages into episodes. Each one's `unrelated` is from other articles."""
    passages = [_passage(number, *found) for number, found in enumerate(_paragraphs(path))]
    ids = [question.id for passage in passages for question in passage.questions]
    require(bool(ids), f"{path} holds no question with an answer.")
    require_unique(path, ids)

    if settings.max_words:
        passages = [p for p in (_opening(p, settings.max_words) for p in passages) if p.questions]
        require(bool(passages), f"squad.max_words leaves no question of {path}. Raise it.")
    if settings.numbers_only:
        passages = [p for p in map(_about_numbers, passages) if p.questions]
        require(bool(passages), f"squad.numbers_only leaves no question of {path}.")
    random.Random(seed).shuffle(passages)
    chosen = [p for p in passages if settings.split in ("all", _split_of(p.turn.speaker))]
    require(bool(chosen), f"{path} has no article in the split {settings.split!r}.")
    episodes = []
    for number, first in enumerate(range(0, len(chosen), settings.passages)):
        mine = chosen[first : first + settings.passages]
        titles = {passage.turn.speaker for passage in mine}
        unrelated = [p.turn for p in passages if p.turn.speaker not in titles][: len(mine)]
        questions = tuple(question for passage in mine for question in passage.questions)
        turns = tuple(passage.turn for passage in mine)
        episodes.append(Episode(f"squad-{number}", turns, questions, tuple(unrelated)))
    return episodes


def _opening(passage: _Passage, words: int) -> _Passage:
    """An answer that is also in the rest may have been meant there, so its question goes too."""
    text = passage.turn.text
    ends = [0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]
    cut = max(end for end in ends if len(text[:end].split()) <= words)
    turn = replace(passage.turn, text=text[:cut])
    kept = [q for q in passage.questions if q.answer in turn.text and q.answer not in text[cut:]]
    return _Passage(turn, [replace(question, evidence=(turn,)) for question in kept])


def _about_numbers(passage: _Passage) -> _Passage:
    return passage._replace(questions=[q for q in passage.questions if re.search(r"\d", q.answer)])


def _split_of(title: str) -> str:
    return ("tune", "report")[checksum(title) % 2]


def _paragraphs(path: Path) -> Iterator[tuple[Record, str, list[Record]]]:
    """Each paragraph with its title and questions, from the official layout or the flat one."""
    for place, fields in read_records(path):
        record = Record(fields, place, SOURCE.name)
        if "data" not in fields:
            yield record, record.get("title", str), record.children("questions")
            continue
        for article in record.children("data"):
            for paragraph in article.children("paragraphs"):
                yield paragraph, article.get("title", str), paragraph.children("qas")


def _passage(number: int, paragraph: Record, title: str, qas: list[Record]) -> _Passage:
    turn, questions = Turn(paragraph.text("context"), title.replace("_", " ").strip()), []
    for index, qa in enumerate(qas):
        if answers := list(dict.fromkeys(map(str, _answers(qa)))):  # SQuAD 2 has some with none
            name = str(qa.fields.get("id", f"{number}:{index}"))
            text, aliases = qa.text("question"), tuple(answers[1:])
            questions.append(Question(name, text, answers[0], aliases=aliases, evidence=(turn,)))
    return _Passage(turn, questions)


def _answers(qa: Record) -> list[Any]:
    if "answers" in qa.fields:
        return [answer.get("text", str, int, float) for answer in qa.children("answers")]
    return [qa.get("answer", str, int, float)]
