"""Reading the files that a memory learns."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxmem.data.files import read_text
from jaxmem.data.json_records import json_values
from jaxmem.data.records import Document, UserRecord, find_records
from jaxmem.data.tables import table_pairs
from jaxmem.errors import require

LARGEST_MEGABYTES = 50


def _document(path: Path, text: str) -> Iterator[UserRecord]:
    yield Document(text.strip("\n").rstrip())


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(items)) < len(items):
        [(key, _)] = Counter(key for key, _ in items).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice.")
    return fields


def _json(path: Path, text: str) -> Iterator[UserRecord]:
    # Numbers stay as they were typed, and NaN is how pandas writes a missing value.
    decoder = json.JSONDecoder(
        object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=lambda _: None
    )
    values = list(json_values(path, text, decoder))
    for line, value in values:
        yield from find_records(value, f"{path}, line {line}" if len(values) > 1 else str(path))


_READERS = {
    **dict.fromkeys((".txt", ".md", ".markdown"), _document),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".csv", ".tsv"), table_pairs),
}


def holds_records(path: Path) -> bool:
    """By its name: JSON or a table, as opposed to plain text."""
    return _READERS.get(path.suffix.lower(), _document) is not _document


def read_file(path: str | Path) -> list[UserRecord]:
    """Parses a file as `Memory.learn` does.

    Args:
        path: a text, Markdown, JSON, JSON Lines, CSV or TSV file of at most 50 MB.

    Returns:
        Its `Document`, `Message` and `Pair` records, in order.

    Raises:
        InputError: if the file is missing, malformed or of another type.
    """
    path = Path(path)
    reader = _READERS.get(path.suffix.lower())
    with suppress(OSError):  # reading names the cause
        there = path.expanduser()
        require(not there.is_dir(), f"{path} is a folder. Name its files, as in {path}/*.md.")
        require(
            reader is not None or not there.exists(),
            f"{path} is not of a type that jaxmem reads: {', '.join(_READERS)}.",
        )
    text = read_text(path, LARGEST_MEGABYTES)
    assert reader is not None
    records = list(reader(path, text))
    require(bool(records), f"{path} is empty: it has no message and no pair.")
    return records


def read_questions(path: Path) -> list[str]:
    lines = read_text(path, LARGEST_MEGABYTES).split("\n")
    return [line.strip() for line in lines if line.strip()]
