"""What a memory holds: a header, its sources, and an ordered log of all that it has read.

The log is the truth. The fast weights and the search index can be made again from it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jaxmem.data.files import digest

FORMAT = 2
CHAT = "chat"
"""The source of observed messages. Any other is a file's absolute path, or `text:` and a hash."""


class Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A value that is stored as JSON."""


class Origin(Stored, frozen=True):
    """The model that a memory belongs to."""

    name: str
    """A Hugging Face id, or a folder's absolute path."""
    revision: str
    """The commit on Hugging Face. Empty for a folder."""
    sha256: str


class Usage(Stored, frozen=True):
    """Slots of the fast weights. A rule of fixed rank has none."""

    used: int = 0
    capacity: int = 0
    evicted: int = 0


class Header(Stored, frozen=True):
    """What all of a memory's pairs and weights depend on."""

    model: Origin
    seed: int
    settings: dict[str, Any]
    """By their dotted keys."""
    prefix: str
    """What comes before a question when it is written."""
    usage: Usage = Usage()
    weights: str | None = ""
    """The name of their file, if they have one. None if they are yet to be made from the log."""


class Mark(Stored, frozen=True):
    """What is kept of a forgotten passage."""

    heading: str
    """A hash."""
    sentences: tuple[tuple[int, str], ...]
    """The number of each one's words, and their hash."""


class Source(Stored, frozen=True, omit_defaults=True):
    """A file, a text, or the chat."""

    name: str
    digest: str = ""
    """Of the records that it held."""
    forgotten: tuple[str, ...] = ()
    """Hashes of the messages and pairs that stay out when it is read again."""
    marks: tuple[Mark, ...] = ()


class Entry(Stored, frozen=True, omit_defaults=True):
    """A message, a paragraph of a document, or a ready pair, which has no text."""

    text: str = ""
    role: str = ""
    name: str = ""
    """The speaker, a passage's headings, or the other columns of a ready pair's row."""
    time: str = ""
    id: str = ""
    """Of a message."""
    pairs: tuple[tuple[str, str], ...] = ()

    @property
    def fingerprint(self) -> str:
        """The same wherever it stands in its file, and before extraction as after."""
        return digest(self.text or self.pairs, self.role, self.name, self.time)

    @property
    def own_id(self) -> str:
        """What `forget` takes."""
        return self.id or self.fingerprint[:8]


class LogRow(NamedTuple):
    """An entry in its place."""

    number: int
    source: str
    part: int | None
    """A file, what an edit added to one, or one flush. None for a message that awaits one."""
    entry: Entry


Log = Sequence[LogRow]
"""All of a memory's rows or some, the oldest part first."""


def pair_id(pair: tuple[str, str]) -> str:
    return digest(*pair)[:8]


def source_of(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())


def text_source(records: Sequence[Any]) -> str:
    return f"text:{digest(records)[:8]}"


def label(source: str, id_: str | None) -> str:
    return f"{source}#{id_}" if id_ else source
