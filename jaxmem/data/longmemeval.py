"""LongMemEval (Wu et al., 2025): each question has a long history of chats of its own."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Literal

from jaxmem.data.download import RemoteFile
from jaxmem.data.episodes import (
    Episode,
    Question,
    Turn,
    read_episodes,
    shares_evidence,
    with_controls,
)
from jaxmem.data.json_records import Record
from jaxmem.data.statements import statements
from jaxmem.errors import InputError, require

CATEGORIES = {
    1: "single-session-user",
    2: "single-session-assistant",
    3: "single-session-preference",
    4: "multi-session",
    5: "temporal-reasoning",
    6: "knowledge-update",
}
PREFERENCE, TEMPORAL, UPDATE = 3, 5, 6
ABSTENTION = "abstention"
_NUMBERS = {name: number for number, name in CATEGORIES.items()}
_FILES = {"s": "longmemeval_s_cleaned.json", "oracle": "longmemeval_oracle.json"}
_STAMP = re.compile(r"(\d{4})\D(\d+)\D(\d+)(?:\D+(\d+):(\d+))?")  # 2023/05/30 (Tue) 23:40
# Not `strftime`, whose names depend on the locale.
_MONTHS = "January February March April May June July August September October November December"


@dataclass(frozen=True)
class LongMemEval:
    """The settings of the `longmemeval` benchmark."""

    histories: Literal["s", "oracle"] = "s"
    """The file to download: whole histories, or only the sessions that hold the answer."""
    reads: Literal["all", "statements"] = "all"
    """As a stored memory does, read only what the user states. The rest can still be retrieved."""

    @property
    def source(self) -> RemoteFile:
        return RemoteFile.on_hub("xiaowu0162/longmemeval-cleaned", _FILES[self.histories])


def read_longmemeval(path: Path, settings: LongMemEval) -> list[Episode]:
    """Session ids and `has_answer` give the answer away: they only mark a question's evidence."""
    by_type = defaultdict(list)
    for episode in read_episodes(path, _FILES["s"], partial(_episode, settings)):
        by_type[tuple(question.category for question in episode.questions)].append(episode)
    # The file is sorted by type. With the types in turn, the first few episodes are a fair sample.
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_type.values())))
    return with_controls(list(in_turn), shares_evidence)


def _episode(settings: LongMemEval, _: int, record: Record) -> Episode:
    name, kind = record.text("question_id"), record.text("question_type")
    require(kind in _NUMBERS, f"{record.place}: the question_type must be one of {[*_NUMBERS]}.")
    moments = [_moment(stamp, record) for stamp in record.texts("haystack_dates")]
    sessions = record.get("haystack_sessions", list)
    require(len(moments) == len(sessions), f"{record.place}: each session needs one date.")

    turns, evidence = [], []
    for index in sorted(range(len(sessions)), key=moments.__getitem__):
        key, day = f"haystack_sessions[{index}]", _day(moments[index])
        for message in record._replace(fields={key: sessions[index]}).children(key):
            text, role = message.optional("content"), message.text("role").strip().title()
            stated = None if settings.reads == "all" else statements(text) * (role == "User")
            turns.append(Turn(text, role, day, stated=stated))
            if message.fields.get("has_answer"):
                evidence.append(turns[-1])
    question = Question(
        name,
        record.text("question"),
        record.text("answer"),
        _NUMBERS[kind],
        groups=(ABSTENTION,) * ("_abs" in name),
        preface=f"Today is {_day(_moment(record.text('question_date'), record))}.",
        evidence=tuple(evidence),
    )
    return Episode(name, tuple(turns), (question,))


def _moment(stamp: str, record: Record) -> datetime:
    if found := _STAMP.search(stamp):
        with suppress(ValueError):
            year, month, day, hour, minute = map(int, found.groups("0"))
            return datetime(year, month, day, hour, minute)
    raise InputError(f"{record.place}: {stamp!r} is not a date like 2023/05/30 (Tue) 23:40.")


def _day(moment: datetime) -> str:
    return f"{moment.day} {_MONTHS.split()[moment.month - 1]} {moment.year}"
