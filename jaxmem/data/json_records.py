"""Streams records from JSON, JSON Lines and Parquet, each with its position in the file."""

import json
import math
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from jaxmem.data.files import read_text, text_chunks
from jaxmem.errors import InputError, require

DEEPEST_JSON = 100
STREAMED_FROM = 50 * 10**6  # bytes
_CHUNK = 1 << 16
_CONTENT = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
_JSON_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def _require_shallow(value: Any, levels: int = DEEPEST_JSON) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _require_shallow(child, levels - 1)


def json_values(path: Path, text: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """The one value of a JSON text, or the many of JSON Lines, each with its first line."""
    line, start, end = 1, 0, 0
    while found := _CONTENT.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
            _require_shallow(value)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}).") from error
        except RecursionError:
            raise InputError(
                f"{path}, line {line}: the JSON is nested more than {DEEPEST_JSON} levels deep."
            ) from None
        except ValueError as error:  # from the decoder's hooks, or an endless number
            raise InputError(f"{path}, from line {line}: {error}") from error
        yield line, value


def _loaded(path: Path) -> Iterator[tuple[str, Any]]:
    for line, value in json_values(path, read_text(path), json.JSONDecoder()):
        if isinstance(value, list):
            yield from ((f"{path}, record {n}", record) for n, record in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _streamed(path: Path) -> Iterator[tuple[str, Any]]:
    chunks = (text.replace("\ufeff", "").encode() for text in text_chunks(path, _CHUNK))
    first, number = next(chunks), 0
    prefix, data = "item" * first.lstrip().startswith(b"["), ijson.from_iter(chain([first], chunks))
    try:
        for value in ijson.items(data, prefix, multiple_values=True, use_float=True):
            yield f"{path}, record {(number := number + 1)}", value
    except ijson.JSONError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path}, record {number + 1}: invalid JSON ({reason}).") from error


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        rows = parquet.ParquetFile(path.expanduser()).read().to_pylist()
    except (OSError, ValueError, ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file, a JSON list or a Parquet table, each with its place.

    A large file is streamed, and its errors name a record and not a line.
    """
    file = path.expanduser()
    large = file.is_file() and file.stat().st_size > STREAMED_FROM
    read = _parquet if path.suffix.lower() == ".parquet" else _streamed if large else _loaded
    for place, value in read(path):
        require(isinstance(value, dict), f"{place}: expected a JSON object.")
        yield place, value


class Record(NamedTuple):
    """A JSON object with its position in its file, for error messages about its fields."""

    fields: Any
    place: str
    layout: str
    """What the file should look like."""

    def get(self, key: str, *kinds: type) -> Any:
        require(
            isinstance(self.fields, dict) and key in self.fields,
            f"{self.place}: {key!r} is missing. Expected the layout of {self.layout}.",
        )
        value = self.fields[key]
        found, wanted = _JSON_NAMES.get(type(value), "another type"), _JSON_NAMES[kinds[0]]
        require(type(value) in kinds, f"{self.place}: {key!r} is {found}, not {wanted}.")
        return value

    def text(self, key: str) -> str:
        """A field that must not be blank. A number counts as text."""
        value = str(self.get(key, str, int, float))
        require(bool(value.strip()), f"{self.place}: the {key} is empty.")
        return value

    def number(self, key: str, least: float, most: float, *, whole: bool = False) -> float:
        """A number in quotes counts too."""
        written = self.get(key, float, int, str)
        try:
            value = float(written)
        except (ValueError, OverflowError):
            value = math.nan
        require(
            least <= value <= most and (value.is_integer() or not whole),
            f"{self.place}: {key!r} must be a {'whole ' * whole}number from {least:g} to {most:g}.",
        )
        return value

    def optional(self, key: str) -> str:
        """Text that may be missing or null."""
        return "" if self.fields.get(key) is None else str(self.get(key, str, int, float)).strip()

    def texts(self, key: str) -> list[str]:
        items = self.get(key, list)
        require(
            all(type(item) in (str, int, float) for item in items),
            f"{self.place}: {key!r} must be a list of texts.",
        )
        return list(map(str, items))

    def child(self, key: str) -> "Record":
        return Record(self.get(key, dict), f"{self.place}, {key}", self.layout)

    def children(self, key: str) -> list["Record"]:
        found = [
            Record(fields, f"{self.place}, {key}[{index}]", self.layout)
            for index, fields in enumerate(self.get(key, list))
        ]
        for child in found:
            require(isinstance(child.fields, dict), f"{child.place}: expected a JSON object.")
        return found
