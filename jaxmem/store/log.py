"""The ordered log of all that a memory has read. The fast weights can be rebuilt from it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from jaxmem.data.files import digest
from jaxmem.data.json_records import Record
from jaxmem.errors import InputError, require

FORMAT = 1
CHAT = "chat"
"""The source of observed messages. Any other is a file's absolute path, or `text:` and a hash."""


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
    """The speaker, a passage's headings, or the other columns of a ready pair's row."""
    time: str = ""
    id: str = ""
    pairs: tuple[tuple[str, str], ...] = ()

    @property
    def fingerprint(self) -> str:
        """The same wherever it stands in its file, and before extraction as after."""
        return digest(self.text or self.pairs, self.role, self.name, self.time)


class Part(_Stored, frozen=True, omit_defaults=True):
    """A file, what an edit added to one, or the messages of one flush. No write spans two parts."""

    source: str
    digest: str
    """Of the records that the file held."""
    entries: tuple[Entry, ...]
    forgotten: tuple[str, ...] = ()
    """The fingerprints of messages that stay out when the file is read again."""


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


def text_source(records: Sequence[Any]) -> str:
    return f"text:{digest(records)[:8]}"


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
