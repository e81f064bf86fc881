"""Reads users' text in any encoding and jaxmem's own as UTF-8, and writes files atomically."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import chardet
from filelock import FileLock, Timeout

from jaxmem.errors import InputError, require

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = "{} is not a text file. If it should be, save it as UTF-8."
_SAMPLE = 10**6  # bytes that tell the encoding of a file that is streamed


def read_bytes(path: Path, megabytes: int | None = None) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(megabytes and megabytes * 10**6 + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    require(
        not megabytes or len(data) <= megabytes * 10**6,
        f"{path} is larger than the limit of {megabytes} MB. Split it.",
    )
    return data


def _encoding(path: Path, data: bytes) -> str:
    eras = chardet.EncodingEra.MODERN_WEB  # with DOS's code pages, a short text's £ turns Greek
    found = chardet.detect(data, encoding_era=eras, max_bytes=len(data) + 1)["encoding"]
    if found is None:
        raise InputError(_NOT_TEXT.format(path))
    return found


def decode(path: Path, data: bytes) -> str:
    """A user's text, with `\\n` line ends."""
    try:
        text = data.decode(_encoding(path, data))
    except UnicodeDecodeError:
        raise InputError(_NOT_TEXT.format(path)) from None
    require("\0" not in text, _NOT_TEXT.format(path))
    require(bool(text.strip()), f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, megabytes: int | None = None) -> str:
    return decode(path, read_bytes(path, megabytes))


def text_chunks(path: Path, characters: int) -> Iterator[str]:
    """`read_text` in pieces, for a file that is too large to hold."""
    try:
        with path.expanduser().open("rb") as file:
            encoding = _encoding(path, file.read(_SAMPLE))
        with path.expanduser().open(encoding=encoding.replace("ascii", "utf-8")) as text:
            yield from iter(lambda: text.read(characters), "")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise InputError(_NOT_TEXT.format(path)) from None


def read_utf8(path: Path) -> str:
    """A file of jaxmem's or of a model's, whose encoding is never guessed."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is damaged: byte {error.start} is not UTF-8.") from error


def read_json(path: Path) -> Any:
    text = read_utf8(path)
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


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"), private=private)


def make_private(folder: Path) -> None:
    """Makes a folder, and any that it is in, for its owner alone."""
    try:
        for path in (*reversed(folder.parents), folder):
            if not path.exists():
                path.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error


def write_bytes(path: Path, data: bytes, *, private: bool = False) -> None:
    """Replaces the file in one step, so that an interruption leaves the old one or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        if private:
            make_private(path.parent)
            partial.touch(0o600)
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
def exclusively(folder: Path, wait: float = 0, *, private: bool = False) -> Iterator[None]:
    """Keeps other writers out, and waits `wait` seconds for one to finish.

    The lock ends with the process, however that ends.
    """
    try:
        lock = FileLock(folder / ".lock", mode=0o600 if private else 0o644).acquire(wait)
    except Timeout:
        raise InputError(f"Another process is working in {folder}.") from None
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
    with lock:
        yield


def text_files(path: Path) -> list[Path]:
    """A file, or the .txt files of a folder."""
    return sorted(path.glob("*.txt")) if (path := path.expanduser()).is_dir() else [path]
