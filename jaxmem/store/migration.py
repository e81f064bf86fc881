"""Reads format 1, which was one JSON file, into a database."""

from pathlib import Path
from typing import Any

import msgspec

from jaxmem.errors import InputError
from jaxmem.store.database import Database
from jaxmem.store.log import CHAT, Entry, Header, Origin, Source, Stored, Usage


class _Part(Stored, frozen=True):
    source: str
    digest: str
    entries: tuple[Entry, ...]
    forgotten: tuple[str, ...] = ()


class _Format1(Stored, frozen=True):
    format: int
    model: Origin
    seed: int
    settings: dict[str, Any]
    prefix: str
    parts: tuple[_Part, ...]
    pending: tuple[Entry, ...]
    usage: Usage


def from_format_1(fields: dict[str, Any], path: Path, db: Database) -> None:
    """Any file of weights stays, and is found again by its name."""
    try:
        old = msgspec.convert(fields, _Format1)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    db.set_header(Header(old.model, old.seed, old.settings, old.prefix, old.usage, None))
    parts = [*enumerate(old.parts, 1), *[(None, _Part(CHAT, "", old.pending))] * bool(old.pending)]
    for number, (name, held, entries, forgotten) in (
        (n, msgspec.structs.astuple(x)) for n, x in parts
    ):
        before = db.source(name) or Source(name)
        db.set_source(Source(name, held, before.forgotten + forgotten))
        db.add(name, number, entries)
