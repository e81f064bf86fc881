"""The ordered log of all that a memory has read. The fast weights can be rebuilt from it."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from jaxmem.data.json_records import Record
from jaxmem.errors import InputError, require, unknown

FORMAT = 1
CHAT = "chat"
"""The source of observed messages. Every other source is a file's absolute path."""


class _Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part of `memory.json`."""


class Origin(_Stored, frozen=True):
    """The model that a memory belongs to."""

    name: str
    """A Hugging Face id, or a folder's absolute path."""
    revision: str
    """The commit on Hugging Face. Empty for a folder."""
    sha256: str


class Entry(_Stored, frozen=True, omit_defaults=True):
    """A message, a paragraph of a document, or a ready pair, which has no text."""

    text: str = ""
    role: str = ""
    name: str = ""
    """Of the speaker or, for a paragraph, its heading."""
    time: str = ""
    id: str = ""
    pairs: tuple[tuple[str, str], ...] = ()


class Part(_Stored, frozen=True):
    """A file, or the messages of one flush. A write never spans two parts."""

    source: str
    digest: str
    """Of the records that the file held."""
    entries: tuple[Entry, ...]


class Usage(_Stored, frozen=True):
    """Slots of the fast weights. A rule of fixed rank has none."""

    used: int = 0
    capacity: int = 0
    evicted: int = 0


class Log(_Stored, frozen=True):
    """The contents of `memory.json`."""

    model: Origin
    seed: int
    settings: dict[str, Any]
    """Those that shape the pairs and the weights, by their dotted keys."""
    prefix: str
    """What comes before a question when it is written."""
    parts: tuple[Part, ...]
    pending: tuple[Entry, ...]
    """Messages that are observed, and not yet in the weights."""
    usage: Usage

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """Each with its source, the oldest first."""
        for part in (*self.parts, Part(CHAT, "", self.pending)):
            yield from ((part.source, entry) for entry in part.entries)


def source_of(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())


def without(log: Log, source: str, message: str | None = None) -> Log:
    """The log with a source removed or, given an id, one message of it."""

    def kept(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
        return tuple(entry for entry in entries if message not in (None, entry.id))

    parts = [replace(p, entries=kept(p.entries)) if p.source == source else p for p in log.parts]
    pending = kept(log.pending) if source == CHAT else log.pending
    return replace(log, parts=tuple(part for part in parts if part.entries), pending=pending)


def find(log: Log, name: str) -> tuple[str, str | None]:
    """What `name` means: a source, by its path or its last parts; `SOURCE#ID`; or an id alone."""
    sources = list(dict.fromkeys(source for source, _ in log.entries()))
    require(bool(sources), "The memory is empty, so there is nothing to forget.")
    require(bool(name.strip()), "Name a source or a message to forget.")
    messages = dict.fromkeys((source, entry.id) for source, entry in log.entries() if entry.id)

    def meant(text: str) -> list[str]:
        tail = PurePath(text).parts
        exact = [source for source in sources if source in (text, source_of(text))]
        return exact or [s for s in sources if tail and PurePath(s).parts[-len(tail) :] == tail]

    found: list[tuple[str, str | None]] = [(source, None) for source in meant(name)]
    for cut in (place for place, letter in enumerate(name) if letter == "#" and not found):
        found += [m for source in meant(name[:cut]) if (m := (source, name[cut + 1 :])) in messages]
    found = found or [message for message in messages if message[1] == name]
    if not found:
        raise unknown("source or message", name, (PurePath(source).name for source in sources))
    choices = " or ".join(label(*choice) for choice in found[:3])
    require(len(found) == 1, f"{name!r} could be {choices}. Give it in full.")
    return found[0]


def label(source: str, message: str | None) -> str:
    return f"{source}#{message}" if message else source


def summarise(log: Log) -> dict[str, Any]:
    sources: dict[str, dict[str, Any]] = {}
    pairs, messages = [], []
    for source, entry in log.entries():
        counts = sources.setdefault(source, {"source": source, "messages": 0, "pairs": 0})
        counts["messages"] += bool(entry.role)
        counts["pairs"] += len(entry.pairs)
        where = {"source": source, "id": entry.id}
        pairs += [{"question": q, "answer": a} | where for q, a in entry.pairs]
        if entry.role:
            messages.append({"role": entry.role, "content": entry.text} | where)
    return {
        "format": FORMAT,
        "model": log.model.name,
        "revision": log.model.revision,
        "rule": log.settings["rule"],
        "sources": list(sources.values()),
        "pairs": pairs,
        "messages": messages,
        "pending": len(log.pending),
        "slots": asdict(log.usage),
    }


def to_json(log: Log) -> str:
    fields = {"format": FORMAT} | msgspec.to_builtins(log)
    return json.dumps(fields, ensure_ascii=False, indent=1) + "\n"


def from_json(fields: dict[str, Any], path: Path) -> Log:
    version = Record(fields, str(path), "a jaxmem memory").get("format", int)
    require(
        version <= FORMAT,
        f"{path} has the format {version}, and this jaxmem reads up to {FORMAT}. "
        "Upgrade jaxmem to open it.",
    )
    try:
        return msgspec.convert({k: v for k, v in fields.items() if k != "format"}, Log)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
