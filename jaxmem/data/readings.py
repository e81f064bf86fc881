"""Evidence with questions about it: the text that a reader is trained on.

    [3 May 2024] User: gym locker is 4417, got it yesterday
      > What is my locker code? 4417
    Family > Dad: can't have shellfish
    ? When did I get my locker? = yesterday
    ? What is Mum allergic to? = - (shellfish)

An empty line ends a block. A `>` line is a pair from the line above. `-` is no answer, and any
words in brackets after it are the wrong answer that the lines invite.
"""

import re
from datetime import date
from pathlib import Path
from typing import NamedTuple

from jaxmem.data.dates import as_date, parse_day, with_dates
from jaxmem.data.files import read_text, text_files
from jaxmem.errors import require

_STAMP = re.compile(r"\[(.*?)\] ")
_NO_ANSWER = re.compile(r"-(?: \((.+)\))?")


class Asked(NamedTuple):
    question: str
    answer: str
    """Empty if the lines offer none."""
    right: bool
    """False where the lines do not tell."""


class Reading(NamedTuple):
    lines: list[str]
    """As evidence is shown: with a date after each relative time."""
    questions: list[Asked]


def read_readings(path: Path) -> list[Reading]:
    """Of one file, or of all the .txt files in a folder."""
    readings = [
        _reading(block.splitlines(), f"{file}, block {number}")
        for file in text_files(path)
        for number, block in enumerate(re.split(r"\n\s*\n", read_text(file).strip()), 1)
    ]
    require(bool(readings), f"{path} holds no block.")
    return readings


def _reading(block: list[str], place: str) -> Reading:
    lines, questions = list[str](), list[Asked]()
    days: dict[str, date | None] = {}
    stamp, day = "", None
    for line in map(str.strip, block):
        if line.startswith("? "):
            question, mark, answer = line[2:].rpartition(" = ")
            require(
                bool(mark and lines), f"{place}: expected `? question = answer` under evidence."
            )
            if wrong := _NO_ANSWER.fullmatch(answer):
                answer = wrong[1] or ""
            said = next((day for text, day in days.items() if answer.lower() in text), None)
            questions.append(Asked(question, as_date(answer, said), not wrong))
        elif line.startswith("> "):
            question, mark, answer = line[2:].partition("? ")
            lines.append(f"{stamp}{question}{mark}{as_date(answer, day)}\n")
        else:
            stamp = found[0] if (found := _STAMP.match(line)) else ""
            days[line.lower()] = day = parse_day(found[1]) if found else None
            lines.append(f"{with_dates(line, day) if day else line}\n")
    require(bool(questions), f"{place} has no question.")
    return Reading(lines, questions)
