"""Streams users' files as windows of tokens, in bounded memory."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jaxmem.data.files import text_chunks
from jaxmem.data.json_records import Record, read_records
from jaxmem.data.records import text_of
from jaxmem.data.user_files import is_plain_text, read_file
from jaxmem.errors import InputError, require
from jaxmem.models.tokenizer import Tokenizer

_CHARACTERS = 1 << 16
_LAST_WORD = re.compile(r"(?<=\S)\s++\S*+\s*+\Z")

Files = str | Path | Sequence[str | Path]


def as_paths(files: Files) -> list[Path]:
    """The files as paths, without duplicates, however they are spelled."""
    paths = map(Path, [files] if isinstance(files, str | Path) else files)
    return list(dict.fromkeys(path.expanduser().resolve() for path in paths))


def _is_corpus(path: Path) -> bool:
    with suppress(InputError, StopIteration):
        return "text" in next(read_records(path))[1]
    return False


def _chunks(path: Path) -> Iterator[str]:
    """A chat or a table is read whole."""
    if is_plain_text(path):
        yield from text_chunks(path, _CHARACTERS)
    elif _is_corpus(path):
        for place, fields in read_records(path):
            yield Record(fields, place, '{"text"}').optional("text") + "\n"
    else:
        yield from (text_of(record) + "\n" for record in read_file(path))


def _pieces(path: Path) -> Iterator[str]:
    """Cut between words, where that changes no token."""
    rest = ""
    for chunk in _chunks(path):
        text = rest + chunk if rest else chunk.lstrip()
        last = _LAST_WORD.search(text, max(len(text) - _CHARACTERS, 0))
        cut = last.start() if last else max(len(text) - _CHARACTERS, 0)
        yield text[:cut]
        rest = text[cut:]
    yield rest.rstrip()


def require_text(path: Path) -> None:
    require(any(_pieces(path)), f"{path} is empty.")


def windows(path: Path, tokenizer: Tokenizer, size: int) -> Iterator[list[int]]:
    """Consecutive windows of token ids. The last may be shorter."""
    ids: list[int] = []
    for piece in _pieces(path):
        ids += tokenizer.encode(piece)
        while len(ids) >= size:
            yield ids[:size]
            del ids[:size]
    if ids:
        yield ids
