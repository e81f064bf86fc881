"""The tables of `memory.db`, and how values go into their rows.

`secure_delete` zeroes a deleted row, but not the copies that SQLite may have left when it moved the
row between pages. Only a row's start is ever moved. So every row with text or weights starts with
a page of zeros, and the indices hold nothing but numbers and short hashes.

A rollback does not restore the free pages that its transaction wrote to. `auto_vacuum` leaves none.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterable

from jaxmem.data.files import checksum

PAGE = 1024
PADDING = f"zeroblob({PAGE})"
AMONG = "IN (SELECT value FROM json_each(?))"
"""Takes the one parameter that `listed` makes, since SQLite limits their number."""

SCHEMA = f"""
PRAGMA page_size = {PAGE};
PRAGMA auto_vacuum = FULL;
CREATE TABLE header (name TEXT PRIMARY KEY, padding BLOB, body BLOB);
CREATE TABLE sources (number INTEGER PRIMARY KEY, hash INTEGER, padding BLOB, body BLOB);
CREATE TABLE entries (
    number INTEGER PRIMARY KEY, source INTEGER, part INTEGER, padding BLOB, body BLOB, terms TEXT
);
CREATE TABLE lookups (hash INTEGER, entry INTEGER, PRIMARY KEY (hash, entry)) WITHOUT ROWID;
CREATE TABLE slots (number INTEGER PRIMARY KEY AUTOINCREMENT, topic INTEGER, unfinished INTEGER);
CREATE TABLE tensors (number INTEGER PRIMARY KEY, padding BLOB, pair BLOB, key BLOB, tokens BLOB);
CREATE INDEX sources_by_hash ON sources (hash);
CREATE INDEX entries_by_source ON entries (source);
CREATE INDEX entries_by_part ON entries (part);
CREATE INDEX slots_by_topic ON slots (topic);
CREATE INDEX slots_by_unfinished ON slots (unfinished);
"""


class ChecksumError(sqlite3.DatabaseError):
    """SQLite itself notices damage only to its own structure."""


def listed(numbers: Iterable[int]) -> tuple[str]:
    return (json.dumps(list(numbers)),)


def short_hash(text: str) -> int:
    """24 bits: enough to find a row by, and too few to tell its text."""
    return checksum(text) >> 8


def with_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4) + data


def checked(stored: object) -> bytes:
    if not (isinstance(stored, bytes) and zlib.crc32(stored[4:]).to_bytes(4) == stored[:4]):
        raise ChecksumError("a row does not match its checksum")
    return stored[4:]
