"""Model-written texts that ship in the wheel."""

from pathlib import Path

from jaxmem.data.episodes import Episode, Question, Turn
from jaxmem.host.files import read_json_object, read_records

_FOLDER = Path(__file__).parent


def calibration_pairs() -> list[tuple[str, str]]:
    """Generic questions and answers, from `scripts/make_calibration_pairs.py`."""
    records = read_records(_FOLDER / "calibration_pairs.jsonl")
    return [(record["question"], record["answer"]) for _, record in records]


def demo_episode() -> Episode:
    chat = read_json_object(_FOLDER / "demo.json")
    turns = [Turn(m["content"], m["name"], m["time"]) for m in chat["messages"]]
    questions = [
        Question(f"demo:{index}", q["question"], q["answer"])
        for index, q in enumerate(chat["questions"])
    ]
    return Episode("demo", tuple(turns), tuple(questions))
