"""LoCoMo (Maharana et al., 2024): long conversations between two people, with questions."""

import re
from pathlib import Path

from jaxmem.data.download import RemoteFile
from jaxmem.data.episodes import Episode, Question, Turn, read_episodes, with_controls
from jaxmem.data.json_records import Record
from jaxmem.errors import require

SOURCE = RemoteFile(
    "https://raw.githubusercontent.com/snap-research/locomo/main/data/locomo10.json",
    "79fa87e90f04081343b8c8debecb80a9a6842b76a7aa537dc9fdf651ea698ff4",
)
CATEGORIES = {1: "multi-hop", 2: "temporal", 3: "open-domain", 4: "single-hop", 5: "adversarial"}
ADVERSARIAL = 5


def read_locomo(path: Path) -> list[Episode]:
    """Reads turns and questions. The file's summaries and observations are labels: never read."""
    return with_controls(read_episodes(path, SOURCE.name, _episode))


def _episode(_: int, record: Record) -> Episode:
    name = record.text("sample_id")
    conversation = record.child("conversation")
    sessions = [key for key in conversation.fields if re.fullmatch(r"session_\d+", key)]
    turns: list[Turn] = []
    by_id: dict[tuple[int, int], Turn] = {}
    for session in sorted(sessions, key=lambda key: int(key.removeprefix("session_"))):
        # "1:56 pm on 8 May, 2023" becomes "8 May 2023".
        stamp = str(conversation.fields.get(f"{session}_date_time") or "")
        date = stamp.rpartition(" on ")[2].replace(",", "")
        for turn in conversation.children(session):
            turns.append(_turn(turn, date))
            by_id |= dict.fromkeys(_turn_ids(turn.fields.get("dia_id")), turns[-1])
    require(bool(turns), f"{record.place}: there are no turns under session_1, session_2, ...")
    questions = [_question(qa, f"{name}:{n}", by_id) for n, qa in enumerate(record.children("qa"))]
    return Episode(name, tuple(turns), tuple(questions))


def _turn(turn: Record, date: str) -> Turn:
    text = turn.get("text", str)
    if caption := turn.fields.get("blip_caption"):
        text += f" [shares {caption}]"
    return Turn(text, turn.get("speaker", str), date)


def _turn_ids(value: object) -> list[tuple[int, int]]:
    """Evidence may be joined, as in "D8:6; D9:17", or mistyped, as in "D:11:26" and "D30:05"."""
    return [(int(a), int(b)) for a, b in re.findall(r"D:?(\d+):(\d+)", str(value))]


def _question(qa: Record, name: str, turns: dict[tuple[int, int], Turn]) -> Question:
    category = str(qa.get("category", int, str))
    require(category in map(str, CATEGORIES), f"{qa.place}: the category must be from 1 to 5.")
    # An adversarial question has no right answer; its `adversarial_answer` is the trap.
    answer = "" if int(category) == ADVERSARIAL else qa.get("answer", str, int, float)
    evidence = tuple(turns[n] for n in _turn_ids(qa.fields.get("evidence")) if n in turns)
    return Question(name, qa.text("question"), str(answer), int(category), evidence=evidence)
