"""What a name to forget means, and its removal from the log."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from msgspec.structs import replace

from jaxmem.data.statements import sentences
from jaxmem.data.terms import terms
from jaxmem.errors import InputError, require, unknown
from jaxmem.store.database import Database
from jaxmem.store.log import LogRow, Source, label, pair_id, source_of
from jaxmem.store.marks import marked, without_marked_headings
from jaxmem.store.search import with_all_words
from jaxmem.store.tables import short_hash


class Target(NamedTuple):
    """A source or a folder or, with an id, a message, passage or pair of a source."""

    source: str
    id: str = ""


def _rows_with(db: Database, id_: str) -> list[LogRow]:
    rows = db.rows_by([short_hash(id_)])
    return [row for row in rows if id_ in (row.entry.own_id, *map(pair_id, row.entry.pairs))]


def _under(db: Database, folder: str) -> list[str]:
    return [x.name for x in db.sources() if PurePath(x.name).is_relative_to(folder)]


def find(db: Database, name: str) -> Target:
    """What `name` means: a source, by the end of its path; `SOURCE#ID`; an id; or a folder."""
    require(bool(name.strip()) and "\0" not in name, "Name a source or an id to forget.")

    def meant(text: str) -> list[str]:
        tail, whole = PurePath(text).parts, source_of(text)
        sources = list(dict.fromkeys(x.name for x in db.sources(text) + db.sources(whole)))
        exact = [source for source in sources if source in (text, whole)]
        return exact or [x for x in sources if tail and PurePath(x).parts[-len(tail) :] == tail]

    def holding(id_: str) -> list[Target]:
        return list(dict.fromkeys(Target(row.source, id_) for row in _rows_with(db, id_)))

    found = list(map(Target, meant(name)))
    for cut in (place for place, letter in enumerate(name) if letter == "#" and not found):
        found += [x for x in holding(name[cut + 1 :]) if x.source in meant(name[:cut])]
    if found := found or holding(name):
        choices = " or ".join(label(*choice) for choice in found[:3])
        require(len(found) == 1, f"{name!r} could be {choices}. Give it in full.")
        return found[0]
    if _under(db, source_of(name)):
        return Target(source_of(name))
    if not (sources := db.sources()):
        raise InputError("The memory is empty, so there is nothing to forget.")
    raise unknown("source or id", name, (PurePath(source.name).name for source in sources))


def sources_in(db: Database, target: Target) -> list[str]:
    return [target.source] if db.source(target.source) else _under(db, target.source)


def remove(targets: Iterable[Target], db: Database) -> None:
    removed: list[LogRow] = []
    for target in targets:
        if target.id:
            removed += _remove_item(db, target)
        else:
            for name in sources_in(db, target):
                db.remove_source(name)
    for row in removed:  # last, since a passage's id changes with its heading
        _remove_from_headings(db, row)


def _remove_item(db: Database, target: Target) -> list[LogRow]:
    """Gives the rows that went whole."""
    source, removed = db.source(target.source), []
    if source is None:  # it went with an earlier target
        return []
    for row in (row for row in _rows_with(db, target.id) if row.source == target.source):
        if row.entry.own_id == target.id or not row.entry.text:
            removed.append(row)
            source = marked(source, row.entry)
        else:
            pairs = tuple(pair for pair in row.entry.pairs if pair_id(pair) != target.id)
            db.change(row, replace(row.entry, pairs=pairs), row.part)
            source = replace(source, forgotten=(*source.forgotten, target.id))
    db.remove(removed)
    if PurePath(source.name).is_absolute():  # nothing else is read again
        db.set_source(source)
    elif db.last_of(source.name) is None:
        db.remove_source(source.name)
    return removed


def _remove_from_headings(db: Database, gone: LogRow) -> None:
    """Front matter is a passage, and heads all others too. Their pairs may have its words."""
    own = marked(Source(gone.source), gone.entry)
    for sentence in sentences(gone.entry.text) if own.marks else ():
        for row in (x for x in with_all_words(db, sentence) if x.source == gone.source):
            [entry] = without_marked_headings([row.entry], own)
            if entry != row.entry:
                words = set(terms(row.entry.name)) - set(terms(f"{entry.name} {entry.text}"))
                pairs = tuple(x for x in entry.pairs if words.isdisjoint(terms(" ".join(x))))
                db.change(row, replace(entry, pairs=pairs), row.part)
