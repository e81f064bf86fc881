"""GSM8K (Cobbe et al., 2021): school arithmetic problems. There is nothing to read first."""

import re
from decimal import Decimal
from pathlib import Path

from jaxmem.data.download import RemoteFile
from jaxmem.data.episodes import Episode, Question, read_episodes
from jaxmem.data.json_records import Record
from jaxmem.errors import require

SOURCE = RemoteFile(
    "https://raw.githubusercontent.com/openai/grade-school-math/master/"
    "grade_school_math/data/test.jsonl"
)
_LAYOUT = '{"question", "answer": "... #### 18"}'
# A minus behind a digit is a subtraction, and a comma is a separator only before three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])[-−]\$?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
_CONCLUSION = re.compile(r"####|answer is\b|\\boxed", re.IGNORECASE)


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(re.sub("[,$]", "", n).replace("−", "-")) for n in _NUMBER.findall(text)]


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####`, "answer is" or box, or else the last of all."""
    *before, conclusion = _CONCLUSION.split(text)
    found = (before and _numbers(conclusion)[:1]) or _numbers(text)[-1:]
    return found[0] if found else None


def solved(prediction: str, question: Question) -> float:
    return float(final_number(prediction) == Decimal(question.answer))


def read_gsm8k(path: Path) -> list[Episode]:
    return read_episodes(path, _LAYOUT, _episode)


def _episode(number: int, record: Record) -> Episode:
    answers = _numbers(record.text("answer").rpartition("####")[2])
    require(len(answers) == 1, f"{record.place}: the answer must end with #### and one number.")
    question = Question(str(number), record.text("question").strip(), str(answers[0]))
    return Episode(str(number), (), (question,))
