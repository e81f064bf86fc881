"""Passages with their question-answer pairs: the text that an extractor is trained on.

    # 14 April 2015
    Ilse: I sold the houseboat yesterday!
    - What did Ilse sell? the houseboat
    - When did Ilse sell her houseboat? yesterday
      = On what day did Ilse part with her boat?
      ! When did Wouter sell his houseboat?

A `#` line dates the passages under it. An answer is copied from its passage. Under a pair, `=` is
its question in other words, and `!` a near miss: one like it that the text does not answer.
"""

import re
from pathlib import Path
from typing import NamedTuple

from jaxmem.data.dates import as_date, parse_day, with_dates
from jaxmem.data.files import read_text, text_files
from jaxmem.errors import InputError, require

_SPEAKER = re.compile(r"([^:\n]{1,60}): ")


class CorpusPair(NamedTuple):
    start: int
    """Where the answer is in its passage."""
    answer: str
    question: str
    rewordings: list[str]
    near_misses: list[str]


class CorpusPassage(NamedTuple):
    text: str
    """As a span holds it: with its speaker, and a date after each relative time."""
    facts: list[CorpusPair]
    """In the order of their answers."""


def read_passages(path: Path) -> list[CorpusPassage]:
    """Of one file, or of all the .txt files in a folder."""
    passages = [passage for file in text_files(path) for passage in _read(file)]
    require(bool(passages), f"{path} holds no passage.")
    return passages


def _read(path: Path) -> list[CorpusPassage]:
    passages: list[CorpusPassage] = []
    day, pair = None, None
    for number, line in enumerate(read_text(path).splitlines(), 1):
        place = f"{path}, line {number}"
        if line.startswith("# "):
            day = parse_day(line[2:].strip())
        elif line.startswith("- "):
            question, mark, answer = line[2:].strip().partition("? ")
            require(
                bool(passages and mark), f"{place}: expected `- question? answer` under a passage."
            )
            forms = [answer]
            if day and (annotated := with_dates(answer, day)) != answer:
                forms = [as_date(answer, day) if question.startswith("When") else annotated, answer]
            passages[-1].facts.append(pair := _located(passages[-1], forms, f"{question}?", place))
            passages[-1].facts.sort()
        elif pair and (variant := re.fullmatch(r"\s+([=!]) +(.*\S)\s*", line)):
            (pair.rewordings if variant[1] == "=" else pair.near_misses).append(variant[2])
        elif text := line.strip().replace("\\n", "\n"):
            spoken = _SPEAKER.match(text)
            text = " " * (not spoken) + (with_dates(text, day) if day else text)
            passages.append(CorpusPassage(f"{text}\n", []))
            pair = None
    return passages


def _located(passage: CorpusPassage, forms: list[str], question: str, place: str) -> CorpusPair:
    """At the first place that no other answer starts at."""
    taken = {fact.start for fact in passage.facts}
    for answer in forms:
        for found in re.finditer(rf"(?<!\w){re.escape(answer)}(?!\w)", passage.text):
            if found.start() not in taken:
                return CorpusPair(found.start(), answer, question, [], [])
    raise InputError(
        f"{place}: {forms[-1]!r} is not in its passage, or another answer starts there."
    )
