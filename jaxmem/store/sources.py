"""What learning a source changes in the log: it is new, edited, moved or the same."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from jaxmem.data.dates import date_in
from jaxmem.data.files import digest
from jaxmem.data.records import UserRecord
from jaxmem.errors import require
from jaxmem.store.database import Database
from jaxmem.store.entries import entries_of, now, with_unique_ids
from jaxmem.store.log import CHAT, Entry, Log, LogRow, Source, pair_id
from jaxmem.store.marks import sentence_hashes, without_marked, without_marked_headings
from jaxmem.store.tables import short_hash


@dataclass(frozen=True)
class Edit:
    """One source's change. What stays keeps its place, and so is no newer than its corrections."""

    source: Source
    outcome: str
    was: str | None = None
    """Its name until now."""
    kept: Sequence[tuple[LogRow, Entry]] = ()
    """Each as it now is, since its id may be its place, and its title may be the file name."""
    removed: Log = ()
    new: Sequence[Entry] = ()

    @property
    def pairs(self) -> int:
        return sum(len(e.pairs) for e in (*(entry for _, entry in self.kept), *self.new))


def apply_edits(edits: Iterable[Edit], db: Database) -> None:
    for edit in edits:
        db.set_source(edit.source, edit.was)
        db.remove(edit.removed)
        for row, entry in edit.kept:
            if row.entry != entry:
                db.change(row, entry, row.part)
        db.add(edit.source.name, db.next_part(), edit.new)


def without_forgotten_pairs(entries: Iterable[Entry], source: Source) -> list[Entry]:
    gone = set(source.forgotten)
    return [
        replace(x, pairs=tuple(p for p in x.pairs if pair_id(p) not in gone)) if x.text else x
        for x in entries
    ]


def _matched(rows: Log, entries: Sequence[Entry]) -> tuple[dict[int, int], list[int]]:
    """Each row's place among the entries, by its number, and the places that no row has."""
    places = defaultdict(list)
    for place, entry in reversed(list(enumerate(entries))):
        places[entry.fingerprint].append(place)
    found = ((row.number, places[row.entry.fingerprint]) for row in rows)
    matched = {number: left.pop() for number, left in found if left}
    return matched, sorted(place for left in places.values() for place in left)


def _entries(records: Sequence[UserRecord], source: Source) -> list[Entry]:
    stem = Path(source.name).stem if Path(source.name).is_absolute() else ""
    entries = with_unique_ids(entries_of(records, date_in(stem) if stem else now(), stem))
    return without_marked_headings(entries, source)


def _edit(
    db: Database, old: Source, name: str, records: Sequence[UserRecord], outcome: str
) -> Edit:
    rows, source = db.rows_of(old.name), replace(old, name=name, digest=digest(records))
    entries = _entries(records, source)
    before = entries if old.name == name else _entries(records, old)
    places, others = _matched(rows, before)
    now_is = {number: entries[place] for number, place in places.items()}

    # What is left of a passage may be in the log already, from an earlier edit.
    unmatched = [row for row in rows if row.number not in places]
    rest = without_marked([entries[place] for place in others], source)
    places, new = _matched(unmatched, rest)
    now_is |= {number: rest[place] for number, place in places.items()}
    kept = [(x, replace(now_is[x.number], pairs=x.entry.pairs)) for x in rows if x.number in now_is]
    removed = [row for row in rows if row.number not in now_is]
    return Edit(source, outcome, old.name, kept, removed, [rest[place] for place in new])


def _predecessor(
    db: Database,
    files: Sequence[Source],
    gone: Collection[str],
    name: str,
    records: Sequence[UserRecord],
) -> Source:
    """The file that was moved here, or a new source with what was forgotten of any that it copies.

    Another name needs all that the old file held, so that a file from the same template is not
    taken for an edit, which would remove the rest.
    """
    new, held = Source(name), digest(records)
    if moved := next((x for x in files if x.digest == held and x.name in gone), None):
        return moved
    entries = _entries(records, new)
    own = {hashed for entry in entries for hashed in sentence_hashes(entry)}
    texts = (entry.text or pair_id(entry.pairs[0]) for entry in entries)
    sharing = {row.source for row in db.rows_by(map(short_hash, texts))}
    for old in (x for x in files if x.name in gone or x.name in sharing or x.digest == held):
        hits = (old.forgotten or old.marks) and without_marked(
            entries, replace(old, name=name)
        ) != entries
        if old.name in gone and (hits or old.name in sharing):
            has = [own.issuperset(sentence_hashes(row.entry)) for row in db.rows_of(old.name)]
            if all(has) or (Path(old.name).name == Path(name).name and 2 * sum(has) > len(has)):
                return old
        if hits:
            new = Source(name, "", new.forgotten + old.forgotten, new.marks + old.marks)
    return new


def plan_edits(db: Database, read: Mapping[str, Sequence[UserRecord]]) -> list[Edit]:
    @cache
    def files() -> tuple[list[Source], set[str]]:
        """Those that a new file may come from, and the names of those that are gone."""
        every = [source for source in db.sources() if Path(source.name).is_absolute()]
        gone = {x.name for x in every if x.name not in read and not Path(x.name).exists()}
        return [x for x in every if x.name in gone or x.forgotten or x.marks], gone

    def edit_of(name: str, records: Sequence[UserRecord]) -> Edit:
        require(name != CHAT, f"{CHAT!r} is the source of observed messages.")
        if (old := db.source(name)) is None and Path(name).is_absolute() and files()[0]:
            old = _predecessor(db, *files(), name, records)
            files()[1].discard(old.name)
        if old is None or not old.digest:
            return _edit(db, old or Source(name), name, records, "new")
        if old.digest != digest(records):
            return _edit(db, old, name, records, "changed")
        if old.name != name:
            return _edit(db, old, name, records, "moved")
        return Edit(old, "unchanged", name, [(row, row.entry) for row in db.rows_of(name)])

    edits = [edit_of(name, records) for name, records in read.items()]
    db.require_room(sum(len(edit.new) - len(edit.removed) for edit in edits))
    return edits
