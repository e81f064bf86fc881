"""JSON and JSON Lines as a stream of records that know their place, in bounded memory."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.errors import InputError, require
from jaxmem.host.files import text_chunks

DEEPEST_JSON = 100
CHUNK = 1 << 21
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


class _Reader:
    """A window on a text, which grows until it holds the next value."""

    def __init__(self, path: Path, chunks: Iterable[str], decoder: json.JSONDecoder) -> None:
        self._path, self._chunks, self._decoder = path, iter(chunks), decoder
        self._text, self._position, self.line = "", 0, 1

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _grow(self) -> bool:
        """Doubles the window, so that a long value is not parsed many times."""
        rest, added = self._text[self._position :], ""
        while len(added) <= len(rest) and (chunk := next(self._chunks, "")):
            added += chunk
        if added:
            self._text, self._position = rest + added, 0
        return bool(added)

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _CONTENT.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._grow():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, mark: str) -> bool:
        if there := self.peek() == mark:
            self._position += 1
        return there

    def value(self) -> Any:
        self.peek()
        place = f"{self._path}, line {self.line}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
                _require_shallow(value)
            except json.JSONDecodeError as error:
                # No JSON token spans a line, so an error before a line break is not from the cut.
                if self._text.find("\n", error.pos) < 0 and self._grow():
                    continue
                self._move_to(error.pos)
                raise self.invalid(error.msg) from error
            except RecursionError:
                raise InputError(
                    f"{place}: the JSON is nested more than {DEEPEST_JSON} levels deep."
                ) from None
            except ValueError as error:  # from the decoder's hooks, or an endless number
                raise InputError(f"{self._path}, from line {self.line}: {error}") from error
            self._move_to(end)
            return value

    def invalid(self, reason: str) -> InputError:
        return InputError(f"{self._path}, line {self.line}: invalid JSON ({reason}).")


def _require_shallow(value: Any, levels: int = DEEPEST_JSON) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _require_shallow(child, levels - 1)


def json_values(path: Path, text: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """The one value of a JSON text, or the many of JSON Lines, each with its first line."""
    reader = _Reader(path, [text], decoder)
    while reader.peek():
        yield reader.line, reader.value()


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file or of a JSON list, each with its place in the file."""
    reader = _Reader(path, text_chunks(path, CHUNK), json.JSONDecoder())

    def record(place: str) -> tuple[str, dict[str, Any]]:
        require(isinstance(value := reader.value(), dict), f"{place}: expected a JSON object.")
        return place, value

    require(bool(reader.peek()), f"{path} is empty.")
    while reader.peek():
        if not reader.skip("["):
            yield record(f"{path}, line {reader.line}")
            continue
        count = 0
        while not reader.skip("]"):
            if count and not reader.skip(","):
                raise reader.invalid("Expecting ',' delimiter")
            count += 1
            yield record(f"{path}, record {count}")


class Record(NamedTuple):
    """A JSON object that knows its place in its file, for errors about its fields."""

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
        require(
            type(value) in kinds,
            f"{self.place}: {key!r} is {_JSON_NAMES[type(value)]}, not {_JSON_NAMES[kinds[0]]}.",
        )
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
