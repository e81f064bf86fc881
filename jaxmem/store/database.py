"""A memory's header, sources and log, within one transaction."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict

from jaxmem.data.topics import topic
from jaxmem.errors import require
from jaxmem.store.log import FORMAT, Entry, Header, LogRow, Source, pair_id
from jaxmem.store.tables import (
    AMONG,
    PADDING,
    ChecksumError,
    checked,
    listed,
    short_hash,
    with_checksum,
)

MOST_ENTRIES = 1_000_000
T = TypeVar("T")


def encoded(value: Any) -> bytes:
    """By `json`, since a file's name may hold bytes that are not UTF-8, which msgspec refuses."""
    return with_checksum(json.dumps(msgspec.to_builtins(value)).encode())


def decoded(stored: object, kind: type[T]) -> T:
    return msgspec.convert(json.loads(checked(stored)), kind)


def topic_hash(question: str) -> int:
    return short_hash(topic(question))


def topics_of(entries: Iterable[Entry]) -> set[int]:
    return {topic_hash(question) for entry in entries for question, _ in entry.pairs}


def _lookups(number: int, entry: Entry) -> list[tuple[int, int]]:
    """An entry is found by its id, its text, and the ids and topics of its pairs."""
    texts = filter(None, [entry.own_id, entry.text, *map(pair_id, entry.pairs)])
    return [(found, number) for found in {*map(short_hash, texts), *topics_of([entry])}]


class Database:
    """It notes what its changes outdate, so that the index and the weights can follow."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection, self.execute = connection, connection.execute
        self.topics: set[int] = set()
        """Whose pairs have changed."""
        self.unindexed: dict[int, Entry] = {}
        self.outdated: set[int] = set()
        """The numbers of the entries that were changed or removed."""

    def value(self, query: str, *parameters: object) -> Any:
        return next(self.execute(query, parameters), [None])[0]

    def header(self) -> Header:
        return decoded(self.value("SELECT body FROM header WHERE name = 'memory'"), Header)

    def set_header(self, header: Header) -> None:
        self.execute(f"REPLACE INTO header VALUES ('memory', {PADDING}, ?)", [encoded(header)])

    def _sources(self, where: str = "1", parameters: Sequence[object] = ()) -> dict[int, Source]:
        rows = self.execute(f"SELECT number, body FROM sources WHERE {where}", parameters)
        return {number: decoded(body, Source) for number, body in rows}

    def _ending_like(self, name: str) -> dict[int, Source]:
        return self._sources("hash = ?", [short_hash(PurePath(name).name)])

    def _number_of(self, source: str) -> int | None:
        return next((n for n, x in self._ending_like(source).items() if x.name == source), None)

    def sources(self, like: str | None = None) -> list[Source]:
        """All, or at least those whose last part is that of `like`."""
        return list((self._sources() if like is None else self._ending_like(like)).values())

    def source(self, name: str) -> Source | None:
        return next((source for source in self.sources(name) if source.name == name), None)

    def set_source(self, source: Source, was: str | None = None) -> None:
        row = self._number_of(was or source.name), short_hash(PurePath(source.name).name)
        self.execute(f"REPLACE INTO sources VALUES (?, ?, {PADDING}, ?)", [*row, encoded(source)])

    def remove_source(self, name: str) -> None:
        self.remove(self.rows_of(name))
        self.execute("DELETE FROM sources WHERE number = ?", [self._number_of(name)])

    def rows(self, where: str = "1", parameters: Sequence[object] = ()) -> list[LogRow]:
        query = f"SELECT number, source, part, body FROM entries WHERE {where}"
        found = self.execute(query, parameters).fetchall()
        found.sort(key=lambda row: (row[2] is None, row[2], row[0]))
        sources = self._sources(f"number {AMONG}", listed(wanted := {row[1] for row in found}))
        if len(sources) < len(wanted):
            raise ChecksumError("an entry has no source")
        return [
            LogRow(n, sources[x].name, part, decoded(body, Entry)) for n, x, part, body in found
        ]

    def rows_of(self, source: str) -> list[LogRow]:
        return self.rows("source = ?", [self._number_of(source)])

    def rows_at(self, numbers: Iterable[int]) -> list[LogRow]:
        return self.rows(f"number {AMONG}", listed(numbers))

    def rows_by(self, hashes: Iterable[int]) -> list[LogRow]:
        """Those with any of these lookups, and by chance a few more."""
        numbers = f"SELECT entry FROM lookups WHERE hash {AMONG}"
        return self.rows(f"number IN ({numbers})", listed(hashes))

    def pending(self, most: int = -1) -> list[LogRow]:
        numbers = "SELECT number FROM entries WHERE part IS NULL ORDER BY number LIMIT ?"
        return self.rows(f"number IN ({numbers})", [most])

    def holds_more_than(self, count: int) -> bool:
        largest = self.value("SELECT max(number) FROM entries") or 0
        beyond = "SELECT 1 FROM entries INDEXED BY entries_by_part LIMIT 1 OFFSET ?"
        return count < 0 or (largest > count and bool(self.value(beyond, count)))

    def last_of(self, source: str) -> int | None:
        return self.value(
            "SELECT max(number) FROM entries WHERE source = ?", self._number_of(source)
        )

    def require_room(self, entries: int) -> None:
        require(
            entries <= 0 or not self.holds_more_than(MOST_ENTRIES - entries),
            f"A memory holds up to {MOST_ENTRIES:,} messages, passages and ready pairs, and "
            f"{entries:,} more would pass that. Forget some, or start another memory.",
        )

    def next_part(self) -> int:
        return (self.value("SELECT max(part) FROM entries") or 0) + 1

    def add(self, source: str, part: int | None, entries: Iterable[Entry]) -> None:
        insert, owner = (
            f"INSERT INTO entries VALUES (NULL, ?, ?, {PADDING}, ?, '')",
            self._number_of(source),
        )
        for entry in entries:
            number = self.execute(insert, [owner, part, encoded(entry)]).lastrowid
            self._added(number or 0, entry)

    def change(self, row: LogRow, entry: Entry, part: int | None) -> None:
        self._removed(row)
        update = "UPDATE entries SET part = ?, body = ? WHERE number = ?"
        self.execute(update, [part, encoded(entry), row.number])
        self._added(row.number, entry)

    def remove(self, rows: Iterable[LogRow]) -> None:
        for row in rows:
            self._removed(row)
            self.execute("DELETE FROM entries WHERE number = ?", [row.number])

    def _added(self, number: int, entry: Entry) -> None:
        self.connection.executemany("INSERT INTO lookups VALUES (?, ?)", _lookups(number, entry))
        self.topics |= topics_of([entry])
        self.unindexed[number] = entry

    def _removed(self, row: LogRow) -> None:
        delete = "DELETE FROM lookups WHERE hash = ? AND entry = ?"
        self.connection.executemany(delete, _lookups(row.number, row.entry))
        self.topics |= topics_of([row.entry])
        self.unindexed.pop(row.number, None)
        self.outdated.add(row.number)

    def check(self) -> None:
        """Reads all of the log, so that damage is noticed before anything is saved beside it."""
        tables = "SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage AND name != ?"
        for [table] in self.execute(tables, ["tensors"]).fetchall():
            if (problem := self.value(f"PRAGMA quick_check({table!r})")) != "ok":
                raise ChecksumError(problem.splitlines()[-1])
        for [body] in self.execute("SELECT body FROM sources UNION ALL SELECT body FROM entries"):
            checked(body)


def _listed_pairs(row: LogRow) -> Iterator[dict[str, str]]:
    for pair in row.entry.pairs:
        place = {"source": row.source, "id": row.entry.own_id, "pair_id": pair_id(pair)}
        yield {"question": pair[0], "answer": pair[1]} | place


def fullness(db: Database) -> dict[str, Any]:
    """The part of `summarise` that needs no reading of the log."""
    header, pending = db.header(), db.value("SELECT count(*) FROM entries WHERE part IS NULL")
    return {"rule": header.settings["rule"], "pending": pending, "slots": asdict(header.usage)}


def summarise(db: Database) -> dict[str, Any]:
    sources: dict[str, dict[str, Any]] = {}
    model, pairs, messages, passages = db.header().model, list[Any](), [], []
    for row in db.rows():
        _, source, _, entry = row
        counts = sources.setdefault(source, {"source": source, "messages": 0, "pairs": 0})
        counts["messages"] += bool(entry.role)
        counts["pairs"] += len(entry.pairs)
        pairs += _listed_pairs(row)
        said = {"content": entry.text, "source": source, "id": entry.own_id}
        if entry.role:
            messages.append({"role": entry.role} | said)
        elif entry.text:
            passages.append(said)
    return fullness(db) | {
        "format": FORMAT,
        "model": model.name,
        "revision": model.revision,
        "sources": list(sources.values()),
        "pairs": pairs,
        "messages": messages,
        "passages": passages,
    }
