"""Reading users' text and JSON files however they were saved, and writing ours atomically."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from jaxmem.errors import InputError, require

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_JSON_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def read_text(path: Path) -> str:
    """The file's text with `\\n` line ends: Unicode with a byte order mark, UTF-8, or ANSI."""
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    marked = [name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "windows-1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            require(bool(text.strip()), f"{path} is empty.")
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path} is not a text file. If it should be, save it as UTF-8.")


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _invalid_json(path, error) from error


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    require(isinstance(value, dict), f"{path} should hold a JSON object.")
    return value


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file or of a JSON list, each with its place in the file."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    position, line = 0, 1
    while position < len(text):
        start = position
        if text[start].isspace():
            position += 1
        else:
            try:
                value, position = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise _invalid_json(path, error) from error
            is_list = isinstance(value, list)
            for number, record in enumerate(value if is_list else [value], 1):
                place = f"{path}, record {number}" if is_list else f"{path}, line {line}"
                require(isinstance(record, dict), f"{place}: expected a JSON object.")
                yield place, record
        line += text.count("\n", start, position)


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

    def children(self, key: str) -> list["Record"]:
        found = [
            Record(fields, f"{self.place}, {key}[{index}]", self.layout)
            for index, fields in enumerate(self.get(key, list))
        ]
        for child in found:
            require(isinstance(child.fields, dict), f"{child.place}: expected a JSON object.")
        return found


def _invalid_json(path: Path, error: json.JSONDecodeError) -> InputError:
    return InputError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}).")


def sha256(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    """Replaces the file in one step, so that an interruption leaves the old one or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Keeps other jaxmem processes out. The lock ends with the process, however that ends."""
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is working in {folder}.") from None
    with lock:
        yield
