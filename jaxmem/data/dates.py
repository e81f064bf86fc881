"""Resolves relative times such as "yesterday" to dates, which a small model cannot do."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from itertools import product, starmap
from typing import Any

from jaxmem.data.episodes import Turn

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DAYS = {
    **dict.fromkeys(("today", "tonight", "this morning", "this afternoon", "this evening"), 0),
    "the day before yesterday": -2,
    "yesterday": -1,
    "last night": -1,
    "tomorrow": 1,
    "the day after tomorrow": 2,
}
_WORDED = re.compile(r"\b(\d{1,2}\w{0,2} [A-Za-z]+\.?|[A-Za-z]+\.? \d{1,2}\w{0,2}),? \d{4}\b")
_YEAR_FIRST = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_. ]?(\d\d)[-_. ]?(\d\d)(?!\d)")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})((?: .+)?)")
_DAY_ZERO = date(1899, 12, 30)  # of spreadsheets
_UNIT = "day|week|month|year"
_WAYS = {"last": -1, "this past": -1, "this": 0, "next": 1}
_SHORT_DAYS = "mon|tues?|wed|thur?s?|fri"  # "sat" and "sun" are words too
_RELATIVE = re.compile(
    rf"\b(?:(?P<day>{'|'.join(_DAYS)})"
    rf"|(?<!the )(?<!my )(?P<way>{'|'.join(_WAYS)}) "
    rf"(?P<period>weekend|week|month|year|{'|'.join(_WEEKDAYS)}|{_SHORT_DAYS})"
    r"|(?P<more>(?:half|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred(?: and)?) )?"
    rf"(?<![.,-])(?P<count>\d{{1,3}}|a few|a couple(?: of)?|a|{'|'.join(_NUMBERS)}) "
    rf"(?P<unit>{_UNIT})s? ago)\b(?!['’])",
    re.IGNORECASE | re.ASCII,
)


@lru_cache(maxsize=4096)
def _readings(time: str) -> frozenset[datetime]:
    """What a whole date may mean, in any language. 01/02/2024 has two readings."""
    with suppress(ValueError):
        return frozenset([datetime.fromisoformat(time)])
    if len(time) > 60 or not re.search(r"(?<!\d)(19|20)\d\d(?!\d)", time):
        return frozenset()
    import dateparser  # it is slow to import

    strict: Any = {"STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
    orders = ["YMD"] if re.match(r"\d{4}", time) else ["DMY", "MDY"]
    found = (dateparser.parse(time, settings=strict | {"DATE_ORDER": x}) for x in orders)
    return frozenset(filter(None, found))


def _written(time: str) -> datetime | None:
    return min(found) if len(found := _readings(time)) == 1 else None


def is_date(text: str) -> bool:
    return not text.isdecimal() and _written(text) is not None


def parse_time(time: str) -> datetime | None:
    """Parses Unix seconds or milliseconds, or a written date. One with no zone counts as UTC."""
    if re.fullmatch(r"(\d{9,10}|\d{12,13})(\.\d+)?", time):
        seconds = float(time)
        return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, UTC)
    found = _written(time) or (_written(part[0]) if (part := _WORDED.search(time)) else None)
    return found and found.replace(tzinfo=found.tzinfo or UTC)


def parse_day(time: str) -> date | None:
    return found.date() if (found := parse_time(time)) else None


def possible_times(time: str) -> list[datetime]:
    """One, or two for a date such as 01/02/2024, or none."""
    if known := parse_time(time):
        return [known]
    return [x.replace(tzinfo=x.tzinfo or UTC) for x in _readings(time)]


def is_before(time: str, other: str) -> bool:
    """Whether that is so however they are read. A date with no hour is before none of its day."""

    def before(first: datetime, second: datetime) -> bool:
        has_hours = first.time() != first.min.time() != second.time()
        return first < second if has_hours else first.date() < second.date()

    both = list(product(possible_times(time), possible_times(other)))
    return bool(both) and all(starmap(before, both))


def column_dates(cells: Iterable[str]) -> dict[str, str]:
    """ISO dates for a spreadsheet's day numbers, and for 01/02/2024 where 13/02/2024 is near."""
    found, numeric = dict[str, str](), list[re.Match[str]]()
    for cell in cells:
        if re.fullmatch(r"[2-6]\d{4}", cell):
            found[cell] = str(_DAY_ZERO + timedelta(int(cell)))
        numeric += filter(None, [_YEAR_LAST.fullmatch(cell)])
    days = [place for place in (1, 2) if any(int(x[place]) > 12 for x in numeric)]
    for x in numeric if len(days) == 1 else ():
        found[x[0]] = f"{x[3]}-{x[3 - days[0]]:0>2}-{x[days[0]]:0>2}{x[4]}"
    return found


def date_in(name: str) -> str:
    """The date in a file's name, such as `2025-03-14 vet` or `vet_14_March_2025`, if it has one."""
    numbers, words = _YEAR_FIRST.search(name), _WORDED.search(re.sub("[-_]", " ", name))
    day = parse_day("-".join(numbers.groups()) if numbers else words[0] if words else name)
    return day.isoformat() if day and (numbers or not name.isdecimal()) else ""


def spell(day: date) -> str:
    return f"{day.day} {day:%B} {day.year}"


def _moved(day: date, count: int, unit: str) -> str:
    """The day `count` units later, spelled no more exactly than the unit."""
    if unit == "year":
        return str(day.year + count)
    if unit == "month":
        year, month = divmod(day.year * 12 + day.month - 1 + count, 12)
        return f"{date(year, month + 1, 1):%B} {year}"
    if unit == "day":
        return spell(day + timedelta(count))
    if unit == "weekend" and not count:
        return f"the weekend of {spell(day + timedelta(5 - day.weekday()))}"
    if unit in ("week", "weekend"):  # people differ on the day that a week starts with
        span = f"the {unit}" if abs(count) < 2 else f"{abs(count)} weeks"
        return f"{span} {'before' if count < 0 else 'after' if count else 'of'} {spell(day)}"
    ahead = [name[:3] for name in _WEEKDAYS].index(unit[:3]) - day.weekday()
    then = day + timedelta(count * (count * ahead % 7 or 7))
    return f"{then:%A} {spell(then)}"


def with_dates(text: str, said: date) -> str:
    """Puts the date after each relative time: "yesterday (13 June 2021)"."""

    def annotated(match: re.Match[str]) -> str:
        day, way, period, more, count, unit = (part and part.lower() for part in match.groups())
        if more:  # `count` is only the end of the number
            return match[0]
        if way == "this" and period not in ("weekend", *_UNIT.split("|")):
            return match[0]  # "this Friday" may be past or to come
        if day:
            steps, unit = _DAYS[day], "day"
        elif way:
            steps, unit = _WAYS[way], period
        elif count.startswith("a "):
            return f"{match[0]} ({count} {unit}s before {spell(said)})"
        else:
            steps = -int(count) if count.isdigit() else -max(("a", *_NUMBERS).index(count), 1)
        try:
            return f"{match[0]} ({_moved(said, steps, unit)})"
        except (OverflowError, ValueError):  # off the calendar
            return match[0]

    return _RELATIVE.sub(annotated, text)


def as_date(answer: str, said: date | None) -> str:
    """An answer that ends in its one relative time becomes the date. Any other is `with_dates`."""
    annotated = with_dates(answer, said) if said else answer
    alone = re.fullmatch(r"[^()]* \(([^()]*)\)", annotated)
    return alone[1] if alone and annotated != answer else annotated


def dated(turn: Turn) -> Turn:
    """A turn as the model reads it. One whose time is not a date stays as it is."""
    day = parse_day(turn.time)
    return replace(turn, text=with_dates(turn.text, day), time=spell(day)) if day else turn
