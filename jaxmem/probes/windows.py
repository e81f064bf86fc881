"""Users' files as windows of tokens, in memory that does not grow with a text."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxmem.data.records import Message, Pair
from jaxmem.data.user_files import DOCUMENT_SUFFIXES, read_file
from jaxmem.errors import require
from jaxmem.host.files import text_chunks
from jaxmem.text.tokenizer import Tokenizer

_CHARACTERS = 1 << 16
_LAST_WORD = re.compile(r"(?<=\S)\s++\S*+\s*+\Z")

Files = str | Path | Sequence[str | Path]


def as_paths(files: Files) -> list[Path]:
    """Each once, however it is spelled."""
    paths = map(Path, [files] if isinstance(files, str | Path) else files)
    return list(dict.fromkeys(path.expanduser().resolve() for path in paths))


def _pieces(path: Path) -> Iterator[str]:
    """Cut between words, where that changes no token. A chat or a table is read whole."""
    if path.suffix.lower() not in DOCUMENT_SUFFIXES:
        texts = (
            " ".join(x) if isinstance(x, Pair) else x.content
            for x in read_file(path)
            if isinstance(x, Pair | Message)
        )
        yield "\n".join(texts).strip()
        return
    rest = ""
    for chunk in text_chunks(path, _CHARACTERS):
        text = rest + chunk if rest else chunk.lstrip()
        last = _LAST_WORD.search(text, max(len(text) - _CHARACTERS, 0))
        cut = last.start() if last else max(len(text) - _CHARACTERS, 0)
        yield text[:cut]
        rest = text[cut:]
    yield rest.rstrip()


def require_text(path: Path) -> None:
    require(any(_pieces(path)), f"{path} is empty.")


def windows(path: Path, tokenizer: Tokenizer, size: int) -> Iterator[list[int]]:
    """End to end. The last may be shorter."""
    ids: list[int] = []
    for piece in _pieces(path):
        ids += tokenizer.encode(piece)
        while len(ids) >= size:
            yield ids[:size]
            del ids[:size]
    if ids:
        yield ids
