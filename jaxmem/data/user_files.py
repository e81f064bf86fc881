"""Reading the files and folders that a memory learns."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jaxmem.data.conversion import from_docx, from_html, from_pdf
from jaxmem.data.files import decode, read_bytes, read_text
from jaxmem.data.json_records import json_values
from jaxmem.data.records import Document, UserRecord, find_records
from jaxmem.data.tables import table_records
from jaxmem.errors import InputError, require

LARGEST_MEGABYTES = 50
_NO_BREAK = "\N{NO-BREAK SPACE}"
_log = logging.getLogger(__name__)


def _document(
    path: Path, data: bytes, convert: Callable[[Path, bytes], str] = decode
) -> Iterator[UserRecord]:
    text = convert(path, data).replace(_NO_BREAK, " ").strip("\n").rstrip()
    require(bool(text), f"{path} is empty: it has no text.")
    yield Document(text)


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(items)) < len(items):
        [(key, _)] = Counter(key for key, _ in items).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice.")
    return fields


def _json(path: Path, data: bytes) -> Iterator[UserRecord]:
    # Numbers stay as they were typed, and NaN is how pandas writes a missing value.
    decoder = json.JSONDecoder(
        object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=lambda _: None
    )
    values = list(json_values(path, decode(path, data), decoder))
    for line, value in values:
        yield from find_records(value, f"{path}, line {line}" if len(values) > 1 else str(path))


def _table(path: Path, data: bytes) -> Iterator[UserRecord]:
    return table_records(path, decode(path, data).replace(_NO_BREAK, " "))


_READERS: dict[str, Callable[[Path, bytes], Iterator[UserRecord]]] = {
    **dict.fromkeys((".txt", ".md", ".markdown"), _document),
    **dict.fromkeys((".html", ".htm"), partial(_document, convert=from_html)),
    ".docx": partial(_document, convert=from_docx),
    ".pdf": partial(_document, convert=from_pdf),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".csv", ".tsv"), _table),
}


def is_plain_text(path: Path) -> bool:
    """By its name."""
    return _READERS.get(path.suffix.lower(), _document) is _document


def _some(path: Path, records: Iterable[UserRecord]) -> list[UserRecord]:
    found = list(records)
    require(bool(found), f"{path} is empty: it has no message and no pair.")
    return found


def read_file(path: str | Path) -> list[UserRecord]:
    """Parses a file as `Memory.learn` does.

    Args:
        path: a text, Markdown, HTML, DOCX, PDF, JSON, JSON Lines, CSV or TSV file of at most 50 MB.

    Returns:
        Its records, in order: each a `Document`, `Message`, `Attachment`, `TableRow`, `Pair` or
            `DetailedPair`.

    Raises:
        InputError: if the file is missing, malformed or of another type.
    """
    path = Path(path)
    reader = _READERS.get(path.suffix.lower())
    with suppress(OSError):  # reading names the cause
        there = path.expanduser()
        require(not there.is_dir(), f"{path} is a folder. Name one of its files.")
        require(
            reader is not None or not there.exists(),
            f"{path} is not of a type that jaxmem reads: {', '.join(_READERS)}.",
        )
    data = read_bytes(path, LARGEST_MEGABYTES)
    assert reader is not None
    return _some(path, reader(path, data))


def read_string(text: str, name: str = "the text") -> list[UserRecord]:
    """Text from no file: JSON if it opens as an object or a list of them, else Markdown."""
    data, path = text.encode(errors="replace"), Path(name)
    limit = f"{name} is larger than the limit of {LARGEST_MEGABYTES} MB. Split it."
    require(len(data) <= LARGEST_MEGABYTES * 10**6, limit)
    is_json = "".join(text[:1000].split()).lstrip("[").startswith('{"')
    return _some(path, (_json if is_json else _document)(path, data))


def _files_under(folder: Path) -> Iterator[Path]:
    """Hidden files are left out silently. Links to folders are not followed."""

    def unreadable(error: OSError) -> None:
        _log.warning("Skipped: cannot read %s: %s.", error.filename, error.strerror)

    for root, folders, names in os.walk(folder, onerror=unreadable):
        if {"memory.json", ".lock"} <= {*names}:
            _log.warning("Skipped: %s is a memory.", root)
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(root, name) for name in sorted([*folders, *names]) if name[0] != "."):
            if path.is_file():
                yield path
            elif path.is_symlink() or not path.is_dir():
                _log.warning("Skipped: %s is a link or a special file.", path)


def read_files(paths: Iterable[str | Path]) -> dict[Path, list[UserRecord]]:
    """A named file must be readable. In a folder, one that is not is skipped with a warning."""
    read = {}
    for path in map(Path, paths):
        if not os.path.isdir(folder := path.expanduser()):  # noqa: PTH112, as it never raises
            read[path] = read_file(path)
            continue
        found = {}
        for file in _files_under(folder):
            try:
                found[file] = read_file(file)
            except InputError as error:
                _log.warning("Skipped: %s", error)
        require(bool(found), f"{path} holds no file that jaxmem can read.")
        read |= found
    return read


def read_questions(path: Path) -> list[str]:
    lines = read_text(path, LARGEST_MEGABYTES).split("\n")
    return [line.strip() for line in lines if line.strip()]
