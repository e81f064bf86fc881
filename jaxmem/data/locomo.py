"""LoCoMo (Maharana et al., 2024): long conversations between two people, with questions."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from jaxmem.data.episodes import Episode, Question, Turn
from jaxmem.errors import InputError, require
from jaxmem.host.files import read_records

SOURCE = "data/locomo10.json from github.com/snap-research/locomo"
CATEGORIES = {1: "multi-hop", 2: "temporal", 3: "open-domain", 4: "single-hop", 5: "adversarial"}
ADVERSARIAL = 5


def read_locomo(path: Path) -> list[Episode]:
    """Reads turns and questions. The file's summaries and observations are labels: never read."""
    episodes = [_episode(record, place) for place, record in read_records(path)]
    require(bool(episodes), f"{path} holds no conversation.")
    [(name, count)] = Counter(episode.id for episode in episodes).most_common(1)
    require(count == 1, f"{path}: the sample_id {name!r} is used {count} times.")
    return episodes


def _episode(record: dict[str, Any], place: str) -> Episode:
    name = str(_field(record, "sample_id", (str, int), place))
    conversation = _field(record, "conversation", (dict,), place)
    sessions = [key for key in conversation if re.fullmatch(r"session_\d+", key)]
    turns = []
    for session in sorted(sessions, key=lambda key: int(key.removeprefix("session_"))):
        # "1:56 pm on 8 May, 2023" becomes "8 May 2023".
        stamp = str(conversation.get(f"{session}_date_time") or "")
        date = stamp.rpartition(" on ")[2].replace(",", "")
        for index, turn in enumerate(_field(conversation, session, (list,), place)):
            turns.append(_turn(turn, date, f"{place}, {session}[{index}]"))
    require(bool(turns), f"{place}: the conversation has no turns under session_1, session_2, ...")
    questions = [
        _question(qa, f"{name}:{index}", f"{place}, qa[{index}]")
        for index, qa in enumerate(_field(record, "qa", (list,), place))
    ]
    return Episode(name, tuple(turns), tuple(questions))


def _turn(turn: Any, date: str, place: str) -> Turn:
    text = _field(turn, "text", (str,), place)
    if caption := turn.get("blip_caption"):
        text += f" [shares {caption}]"
    return Turn(text, _field(turn, "speaker", (str,), place), date)


def _question(qa: Any, name: str, place: str) -> Question:
    category = str(_field(qa, "category", (int, str), place))
    require(category in map(str, CATEGORIES), f"{place}: the category must be from 1 to 5.")
    # An adversarial question has no right answer; its `adversarial_answer` is the trap.
    answer = "" if int(category) == ADVERSARIAL else _field(qa, "answer", (str, int, float), place)
    text = _field(qa, "question", (str,), place)
    require(bool(text.strip()), f"{place}: the question is empty.")
    return Question(name, text, str(answer), int(category))


def _field(record: Any, key: str, kinds: tuple[type, ...], place: str) -> Any:
    if not isinstance(record, dict) or key not in record:
        raise InputError(f"{place}: {key!r} is missing. Expected the layout of {SOURCE}.")
    found = type(record[key]).__name__
    require(
        isinstance(record[key], kinds), f"{place}: {key!r} is {found}, not {kinds[0].__name__}."
    )
    return record[key]
