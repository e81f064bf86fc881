"""Reads pairs from CSV and TSV files, whether saved by a spreadsheet or typed by hand.

The `csv` module cannot do both: it either drops the quotes of `"Salt Orchard" by Ines Varga`, or
keeps those that a spreadsheet puts around a cell.
"""

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from jaxmem.data.records import (
    ANSWER_NAMES,
    QUESTION_NAMES,
    Pair,
    listed,
    make_pair,
    names_a_pair,
    plain_name,
)
from jaxmem.errors import InputError, require

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 50  # rows
_MARKDOWN_RULE = re.compile(r"[-:]{4,}")
_log = logging.getLogger(__name__)


class _Row(NamedTuple):
    line: int
    cells: list[str]
    unclosed: bool
    """A cell opens a quote that nothing closes."""


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """The rows that are not blank. Quotes are a cell's wrapping only if they enclose all of it."""
    cell = re.compile(rf'(?: *+"((?:[^"]++|"")*+)" *+|([^{separator}\n]*+))([{separator}\n])')
    line, row = 1, _Row(1, [], False)
    for match in cell.finditer(text + "\n"):
        wrapped, bare, end = match.groups()
        row.cells.append((bare if wrapped is None else wrapped.replace('""', '"')).strip())
        if bare and bare.lstrip().startswith('"') and bare.count('"') == 1:
            row = row._replace(unclosed=True)
        line += match[0].count("\n")
        if end == "\n":
            if any(row.cells):
                yield row
            row = _Row(line, [], False)


def _as_names(cells: list[str]) -> list[str]:
    """Files that were joined keep their byte order marks."""
    return [plain_name(cell.lstrip("\ufeff")) for cell in cells]


def _find_header(path: Path, text: str) -> tuple[str, _Row]:
    tops = [(s, row) for s in _SEPARATORS for row in islice(_rows(text, s), _HEADER_WITHIN)]
    for separator, row in sorted(tops, key=lambda top: top[1].line):
        if names_a_pair(_as_names(row.cells)):
            return separator, row
    _, widest = max(tops, key=lambda top: (len(top[1].cells) > 1, -top[1].line, len(top[1].cells)))
    raise InputError(
        f"{path}, line {widest.line}: found the columns {listed(widest.cells)}, "
        "but needs a header with question and answer."
    )


def table_pairs(path: Path, text: str) -> Iterator[Pair]:
    """Each row is read under the last header above it."""
    separator, header = _find_header(path, text)
    for line, cells, unclosed in _rows(text, separator):
        place = f"{path}, line {line}"
        if line < header.line:
            if not cells[0].lower().startswith("sep="):
                _log.warning("%s is above the header, and is left out.", place)
        elif names_a_pair(titles := _as_names(cells)):
            names, width = titles, max(number for number, name in enumerate(titles, 1) if name)
            for name in (*QUESTION_NAMES, *ANSWER_NAMES):
                require(names.count(name) < 2, f"{place}: two columns are named {name}.")
        elif not (separator == "|" and _MARKDOWN_RULE.fullmatch("".join(cells))):
            require(not unclosed, f"{place}: a quote opens a cell and is never closed.")
            require(
                not any(cells[width:]),
                f"{place}: there are more cells than the header names. Name the column, or put "
                f"quotes around a cell that holds {separator!r}.",
            )
            if separator == "\t" and any("\t" in cell.partition("\n")[2] for cell in cells):
                _log.warning("%s: quotes make one cell of what look like several rows.", place)
            yield make_pair(dict(zip(names, cells, strict=False)), place)
