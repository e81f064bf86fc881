"""Converts users' records to log entries, and entries to the turns that a model reads."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime

from msgspec.structs import replace

from jaxmem.data.dates import dated
from jaxmem.data.documents import passages, row_passage
from jaxmem.data.episodes import Turn
from jaxmem.data.records import Attachment, DetailedPair, Document, Message, TableRow, UserRecord
from jaxmem.data.statements import statements
from jaxmem.rollout.notes import Note
from jaxmem.store.log import Entry, Log, LogRow


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def entries_of(records: Iterable[UserRecord], time: str = "", stem: str = "") -> Iterator[Entry]:
    """A message without an id gets its number, from 1. `time` and `stem` are the file's own."""
    for number, record in enumerate(records, 1):
        match record:
            case Message(role, content, name, said, id_):
                yield Entry(content, role, name, said or time, id_ or str(number))
            case Document(text):
                yield from (Entry(p.text, "", *p[1:]) for p in passages(text, time, stem))
            case Attachment(text, name, sent):
                for text_, heading, day in passages(text, sent or time):
                    yield Entry(text_, "", " > ".join(filter(None, [name, heading])), day)
            case TableRow(text):
                yield Entry(text, "", *row_passage(text, "", time)[1:])
            case DetailedPair(question, answer, day, details):
                yield Entry(name=details, time=day or time, pairs=((question, answer),))
            case _:
                yield Entry(time=time, pairs=((record.question, record.answer),))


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


def as_turn(entry: Entry, roles: Collection[str]) -> Turn:
    """Only the `roles` state anything. The assistant and tools are marked, whatever their names."""
    role, name = entry.role.capitalize(), entry.name
    speaker = f"{role} ({name})" if name and entry.role in ("assistant", "tool") else name or role
    if not entry.role:
        return Turn(entry.text, speaker, entry.time)
    stated = statements(entry.text) if entry.role in roles else ""
    return Turn(entry.text, speaker, entry.time, stated=stated)


def notes_of(log: Log) -> list[Note]:
    """All pairs, the oldest first. A note's `turn` is its row's place, and its `step` the part."""

    def notes(place: int, row: LogRow) -> Iterator[Note]:
        entry = row.entry
        day, details = dated(Turn("", time=entry.time)).time, "" if entry.text else entry.name
        return (
            Note(*x, place, day, place, row.part or 0, entry.time, details) for x in entry.pairs
        )

    return [note for place, row in enumerate(log) if row.entry.pairs for note in notes(place, row)]
