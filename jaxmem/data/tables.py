"""Reads pairs or ordinary rows from CSV and TSV files, saved by a spreadsheet or typed by hand.

The `csv` module cannot do both: it either drops the quotes of `"Salt Orchard" by Ines Varga`, or
keeps those that a spreadsheet puts around a cell.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile, zip_longest
from operator import itemgetter
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from jaxmem.data.dates import column_dates, parse_time
from jaxmem.data.records import (
    ANSWER_NAMES,
    QUESTION_NAMES,
    TIME_NAMES,
    DetailedPair,
    TableRow,
    UserRecord,
    make_pair,
    names_a_pair,
    plain_name,
)
from jaxmem.errors import require

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 50  # rows
_MARKDOWN_RULE = re.compile(r"[-:]{4,}")
_NO_ROW = re.compile(r"sep=.?|```\w*", re.IGNORECASE)  # Excel's hint, and a fence of code
_DATE_CELL = re.compile(rf"(?:^|; )(?:{'|'.join(TIME_NAMES)}): ([^;]+)", re.IGNORECASE)
_NUMBER = re.compile(r"(?!(?:19|20)\d\d$)\W*\d[\W\d]*")  # a year may name a column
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


def row_text(header: Sequence[str], cells: Sequence[str]) -> str:
    named = zip_longest((name.strip().removesuffix(":") for name in header), cells, fillvalue="")
    return "; ".join(f"{name}: {cell}" if name else cell for name, cell in named if cell)


def _checked(path: Path, text: str, separator: str) -> Iterator[tuple[str, _Row]]:
    for row in _rows(text, separator):
        is_rule = separator == "|" and _MARKDOWN_RULE.fullmatch("".join(row.cells))
        if not (is_rule or _NO_ROW.fullmatch("".join(row.cells))):
            yield f"{path}, line {row.line}", row


def _require_within(place: str, row: _Row, header: Sequence[str], separator: str) -> None:
    width = max(number for number, name in enumerate(header, 1) if name)
    require(not row.unclosed, f"{place}: a quote opens a cell and is never closed.")
    require(
        not any(row.cells[width:]),
        f"{place}: there are more cells than the header names. Name the column, or put "
        f"quotes around a cell that holds {separator!r}.",
    )
    if separator == "\t" and any("\t" in cell.partition("\n")[2] for cell in row.cells):
        _log.warning("%s: quotes make one cell of what look like several rows.", place)


def _pairs(path: Path, text: str, separator: str, first: int) -> Iterator[UserRecord]:
    """Each row is read under the last header above it."""
    for place, row in _checked(path, text, separator):
        if row.line < first:
            _log.warning("%s is above the header, and is left out.", place)
        elif names_a_pair(titles := _as_names(row.cells)):
            names, header = titles, row.cells
            for name in (*QUESTION_NAMES, *ANSWER_NAMES):
                require(names.count(name) < 2, f"{place}: two columns are named {name}.")
        else:
            _require_within(place, row, names, separator)
            choices = {"a"} if "b" in names else set()
            own = {"", *QUESTION_NAMES, *ANSWER_NAMES, *TIME_NAMES} - choices
            others = [c * (name not in own) for name, c in zip(names, row.cells, strict=False)]
            fields = dict(zip(names, row.cells, strict=False))
            yield make_pair(fields, place, row_text(header, others))


def _with_iso_dates(pairs: Sequence[UserRecord]) -> Iterator[UserRecord]:
    iso = column_dates(pair.time for pair in pairs if isinstance(pair, DetailedPair))
    for pair in pairs:
        if isinstance(pair, DetailedPair):
            pair = pair._replace(time=iso.get(pair.time, pair.time))
        yield pair


def _can_be_header(cells: Sequence[str]) -> bool:
    """Not with a number, nor as a name and its value are written: `Wifi password,heron-blue`."""
    is_setting = len(cells) == 2 and cells[0][:1].isupper() and cells[1][:1].islower()
    return not (is_setting or any(map(_NUMBER.fullmatch, cells)))


def _oldest_first(rows: list[TableRow]) -> list[TableRow]:
    """If each row has a date. It does not date the row, since it may be that of a plan."""
    cells = [found[1] if (found := _DATE_CELL.search(row.text)) else "" for row in rows]
    iso = column_dates(cells)
    times = list(takewhile(bool, (parse_time(iso.get(cell, cell)) for cell in cells)))
    if len(times) < len(rows):
        return rows
    return [row for _, row in sorted(zip(times, rows, strict=True), key=itemgetter(0))]


def _ordinary(path: Path, text: str, separator: str, top: Sequence[_Row]) -> Iterator[TableRow]:
    """The header is the first row that is about as full as most, if it can be one."""
    usual = mode(sum(map(bool, row.cells)) for row in top)
    first = next(row for row in top if sum(map(bool, row.cells)) >= min(usual, max(usual - 1, 2)))
    header = first.cells if usual > 1 and _can_be_header(first.cells) else []
    for place, row in _checked(path, text, separator):
        if not header or row.line < first.line or row.line == first.line == top[-1].line:
            yield TableRow(row_text([], row.cells))
        elif _as_names(row.cells) != _as_names(header):
            _require_within(place, row, header, separator)
            is_index = not header[0] and row.cells[0].isdecimal()  # as pandas writes
            yield TableRow(row_text(header[is_index:], row.cells[is_index:]))


def table_records(path: Path, text: str) -> Iterator[UserRecord]:
    """Pairs, if a header names a question and an answer. Otherwise rows."""
    tops = {s: [r for _, r in islice(_checked(path, text, s), _HEADER_WITHIN)] for s in _SEPARATORS}
    headers = [(r.line, s) for s in tops for r in tops[s] if names_a_pair(_as_names(r.cells))]
    if headers:
        line, separator = min(headers, key=lambda header: header[0])
        return _with_iso_dates(list(_pairs(path, text, separator, line)))

    def evenness(separator: str) -> tuple[int, int]:
        widths = [len(row.cells) for row in tops[separator] if len(row.cells) > 1]
        return len(widths), widths.count(mode(widths)) if widths else 0

    separator = max(_SEPARATORS, key=evenness)
    rows = _ordinary(path, text, separator, tops[separator]) if tops[separator] else ()
    return iter(_oldest_first(list(rows)))
