"""The questions of the `personal` benchmark, and what counts as a right reply."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxmem.data.bundled import PERSONAL
from jaxmem.data.episodes import Question
from jaxmem.data.json_records import read_records

CATEGORIES = dict(enumerate(("fact", "list", "two-hop", "corrected", "unanswerable"), 1))
UNANSWERABLE = 5
_SAYS, _OMITS, _OR = "It says: ", "It does not say: ", " | "
_DECLINES = re.compile(r"don['’]t know|do not know|not mentioned|no information", re.IGNORECASE)


@dataclass(frozen=True)
class Personal:
    """The settings of the `personal` benchmark."""

    split: Literal["tune", "report"] = "report"
    """Two people to choose settings on, or five others."""


def people(settings: Personal) -> list[Path]:
    """Each is a folder of one person's files."""
    return sorted(path for path in (PERSONAL / settings.split).iterdir() if path.is_dir())


def questions_about(person: Path) -> tuple[Question, ...]:
    """A rubric lists the spellings of one thing that a reply must say, or must not."""
    numbers = {name: number for number, name in CATEGORIES.items()}
    return tuple(
        Question(
            f"{person.name}:{index}",
            record["question"],
            ", ".join(spellings[0] for spellings in record["answer"]),
            numbers[record["kind"]],
            rubrics=(
                *(_SAYS + _OR.join(spellings) for spellings in record["answer"]),
                *(_OMITS + old for old in record["outdated"]),
            ),
        )
        for index, (_, record) in enumerate(read_records(person.with_suffix(".jsonl")))
    )


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"\w+", text.casefold())) + " "


def is_right(prediction: str, question: Question) -> float:
    """It has every item and no outdated value, or it declines a question that has no answer."""
    if question.category == UNANSWERABLE:
        return float(bool(_DECLINES.search(prediction)))

    def holds(rubric: str) -> bool:
        spellings = rubric.partition(": ")[2].split(_OR)
        return any(_words(x) in _words(prediction) for x in spellings) == rubric.startswith(_SAYS)

    return float(all(map(holds, question.rubrics)))
