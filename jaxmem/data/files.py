"""Reads users' text and JSON files in any common encoding, and writes files atomically."""

import codecs
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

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
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = "{} is not a text file. If it should be, save it as UTF-8."


def read_text(path: Path, megabytes: int | None = None) -> str:
    """The file's text with `\\n` line ends: Unicode with a byte order mark, UTF-8, or ANSI."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(megabytes and megabytes * 10**6 + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    require(
        not megabytes or len(data) <= megabytes * 10**6,
        f"{path} is larger than the limit of {megabytes} MB. Split it.",
    )
    for encoding in _encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            require(bool(text.strip()), f"{path} is empty.")
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(_NOT_TEXT.format(path))


def text_chunks(path: Path, characters: int) -> Iterator[str]:
    """`read_text` in pieces, for a file that is too large to hold."""
    try:
        with path.expanduser().open("rb") as file:
            encodings = _encodings(file.read(4))
        encoding = next((name for name in encodings if _decodes(path, name)), None)
        require(encoding is not None, _NOT_TEXT.format(path))
        with path.expanduser().open(encoding=encoding) as text:
            yield from iter(lambda: text.read(characters), "")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _encodings(start: bytes) -> list[str]:
    marked = [name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)]
    return marked[:1] or ["utf-8", "windows-1252"]


def _decodes(path: Path, encoding: str) -> bool:
    try:
        with path.expanduser().open(encoding=encoding) as text:
            return not any("\0" in chunk for chunk in iter(lambda: text.read(1 << 20), ""))
    except UnicodeDecodeError:
        return False


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}).") from error


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    require(isinstance(value, dict), f"{path} should hold a JSON object.")
    return value


def whole_characters(text: str) -> str:
    """Replaces lone surrogates, as from truncated JSON, which UTF-8 cannot encode."""
    return _LONE_SURROGATE.sub("\ufffd", text)


def sha256(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def digest(*values: Any) -> str:
    """A hash of some JSON values that is the same in every process."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def checksum(text: str) -> int:
    """A 32-bit number for a text that is the same in every process."""
    return zlib.crc32(text.encode(errors="replace"))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    """Replaces the file in one step, so that an interruption leaves the old one or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose its data
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def require_free(folder: Path, marker: str, what: str) -> None:
    """Requires that the folder is empty, or holds an earlier `what` with the file `marker`."""
    require(
        (folder / marker).exists() or not any(p.name[0] != "." for p in folder.glob("*")),
        f"{folder} is not empty, and is not an earlier {what}. Choose another folder.",
    )


@contextmanager
def exclusively(folder: Path, wait: float = 0) -> Iterator[None]:
    """Keeps other writers out, and waits `wait` seconds for one to finish.

    The lock ends with the process, however that ends.
    """
    try:
        lock = FileLock(folder / ".lock").acquire(wait)
    except Timeout:
        raise InputError(f"Another process is working in {folder}.") from None
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
    with lock:
        yield
