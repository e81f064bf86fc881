"""Converts users' records to log entries, and entries to the turns that a model reads."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from jaxmem.data.dates import dated
from jaxmem.data.episodes import Turn
from jaxmem.data.records import Document, Message, UserRecord
from jaxmem.rollout.notes import Note
from jaxmem.store.log import Entry, Log

_HEADING = re.compile(r"#{1,6} +(\S.*)\n?")
_FENCE = re.compile(r"^ *(?:```|~~~)", re.MULTILINE)
_LONGEST_NAME = 60
_TOLD_THEN_ASKED = re.compile(
    r"((?:I|My|We|Our)\b.*?)[,;:] (?:so |and |but )?"
    r"(?:what|where|when|who|which|why|how|can|could|would|will|should|do|does|did|is|are|any)\b"
)


def entries_of(records: Iterable[UserRecord]) -> Iterator[Entry]:
    """A message without an id gets its number in the file, from 1."""
    for number, record in enumerate(records, 1):
        if isinstance(record, Document):
            yield from _paragraphs(record.text)
        elif isinstance(record, Message):
            role, content, name, time, id_ = record
            yield Entry(content, role, name, time, id_ or str(number))
        else:
            yield Entry(pairs=((record.question, record.answer),))


def with_unique_ids(entries: Iterable[Entry]) -> list[Entry]:
    """Conversations in one file may each count from 1. A second id `1` becomes `1~2`."""
    seen: Counter[str] = Counter()
    unique = []
    for entry in entries:
        while entry.id and seen[entry.id]:
            seen[entry.id] += 1
            entry = replace(entry, id=f"{entry.id}~{seen[entry.id]}")
        seen[entry.id] += 1
        unique.append(entry)
    return unique


def _paragraphs(text: str) -> Iterator[Entry]:
    """Each is named by the Markdown heading above it, which often says whom it is about."""
    heading, bare, in_code = "", False, False
    for block in re.split(r"\n[ \t]*\n|\n(?=#{1,6} )", text):
        block = block.strip()
        if not in_code and (found := _HEADING.match(block)):
            if bare:
                yield Entry(heading)
            heading, bare, block = found[1].strip(), True, block[found.end() :]
            if len(heading) > _LONGEST_NAME:
                yield Entry(heading)
                heading, bare = heading[:_LONGEST_NAME].rsplit(" ", 1)[0], False
        if block:
            bare = False
            yield Entry(block, name=heading)
        in_code ^= len(_FENCE.findall(block)) % 2 == 1
    if bare:
        yield Entry(heading)


def as_turn(entry: Entry) -> Turn:
    return Turn(entry.text, entry.name or entry.role.capitalize(), entry.time)


def notes_of(log: Log) -> list[Note]:
    """All pairs, the oldest first. A note's `turn` counts entries, and its `step` counts parts."""
    entries = [(step, entry) for step, part in enumerate(log.parts) for entry in part.entries]
    return [
        Note(question, answer, place, dated(Turn("", time=entry.time)).time, place, step)
        for place, (step, entry) in enumerate(entries)
        for question, answer in entry.pairs
    ]


def statements(text: str) -> str:
    """Without its questions: from "Where do I live?" a model would extract a wrong answer."""

    def told(sentence: str) -> str:
        if not sentence.endswith("?"):
            return sentence
        return f"{found[1]}." if (found := _TOLD_THEN_ASKED.match(sentence)) else ""

    return " ".join(filter(None, map(told, re.split(r"(?<=[.!?])\s+|\n", text))))
