"""zsRE (Levy et al., 2017) as an episode of edits, laid out as in Mitchell et al. (2022)."""

from dataclasses import dataclass
from pathlib import Path

from jaxmem.data.episodes import Episode, Question, Turn
from jaxmem.data.json_records import Record, read_records
from jaxmem.errors import require

AS_WRITTEN, REPHRASED, UNRELATED = range(1, 4)
CATEGORIES = {AS_WRITTEN: "as written", REPHRASED: "rephrased", UNRELATED: "unrelated"}
_TUNING = 200  # the first edits of a file, on which settings may be chosen


@dataclass(frozen=True)
class Zsre:
    """The settings of the `zsre` benchmark."""

    edits: int = 500
    """The most that are written, from the start of the file."""

    def __post_init__(self) -> None:
        require(self.edits > 0, "edits must be 1 or more.")


def read_zsre(path: Path, settings: Zsre) -> list[Episode]:
    """Each record teaches `src` → `alt`, and asks `src`, `rephrase` and the unrelated `loc`."""
    turns, questions = [], []
    for number, (place, fields) in zip(range(settings.edits), read_records(path), strict=False):
        record = Record(fields, place, "zsRE")
        written, answer = record.text("src"), record.text("alt")
        turns.append(turn := Turn(f"{written} {answer}", pair=(written, answer)))
        unrelated = record.text("loc").removeprefix("nq question: ")
        for category, text, right, evidence in (
            (AS_WRITTEN, written, answer, (turn,)),
            (REPHRASED, record.text("rephrase"), answer, (turn,)),
            (UNRELATED, unrelated, record.text("loc_ans"), ()),
        ):
            group = f"{CATEGORIES[category]}, {'tuning' if number < _TUNING else 'later'} edits"
            name = f"zsre:{number}:{category}"
            questions.append(Question(name, text, right, category, (), (group,), "", evidence))
    require(bool(turns), f"{path} holds no edit.")
    return [Episode("zsre", tuple(turns), tuple(questions))]
