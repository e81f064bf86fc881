"""Resolves relative times such as "yesterday" to dates, which a small model cannot do."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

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
_WORDED = re.compile(r"\b(\d{1,2} [A-Za-z]+|[A-Za-z]+ \d{1,2}) \d{4}\b")
_UNIT = "day|week|month|year"
_RELATIVE = re.compile(
    rf"\b(?:(?P<day>{'|'.join(_DAYS)})"
    rf"|(?<!the )(?<!my )(?P<way>last|next) (?P<period>week|month|year|{'|'.join(_WEEKDAYS)})"
    r"|(?P<more>(?:half|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred(?: and)?) )?"
    rf"(?<![.,-])(?P<count>\d{{1,3}}|a|{'|'.join(_NUMBERS)}) (?P<unit>{_UNIT})s? ago)\b(?!['’])",
    re.IGNORECASE | re.ASCII,
)


@lru_cache(maxsize=4096)
def parse_day(time: str) -> date | None:
    """Parses ISO 8601, Unix seconds or milliseconds, or a date whose month is a word."""
    if re.fullmatch(r"(\d{9,10}|\d{12,13})(\.\d+)?", time):
        seconds = float(time)
        return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, UTC).date()
    with suppress(ValueError):
        return datetime.fromisoformat(time).date()
    if found := _WORDED.search(re.sub(r"(?<=\d)(st|nd|rd|th)\b|[,.]", "", time)):
        for layout in ("%d %B %Y", "%B %d %Y", "%d %b %Y", "%b %d %Y"):
            with suppress(ValueError):
                return datetime.strptime(found[0], layout).date()
    return None


def spell(day: date) -> str:
    return f"{day.day} {day:%B} {day.year}"


def _moved(day: date, count: int, unit: str) -> str:
    """The day `count` units later, spelled no more exactly than the unit."""
    if unit in _WEEKDAYS:
        days = (count * (_WEEKDAYS.index(unit) - day.weekday())) % 7 or 7
        return spell(day + timedelta(count * days))
    if unit == "year":
        return str(day.year + count)
    if unit == "month":
        year, month = divmod(day.year * 12 + day.month - 1 + count, 12)
        return f"{date(year, month + 1, 1):%B} {year}"
    if unit == "week":
        return f"the week of {spell(day + timedelta(7 * count - day.weekday()))}"
    return spell(day + timedelta(count))


def with_dates(text: str, said: date) -> str:
    """Puts the date after each relative time: "yesterday (13 June 2021)"."""

    def annotated(match: re.Match[str]) -> str:
        day, way, period, more, count, unit = (part and part.lower() for part in match.groups())
        if more:  # `count` is only the end of the number
            return match[0]
        if day:
            steps, unit = _DAYS[day], "day"
        elif way:
            steps, unit = -1 if way == "last" else 1, period
        else:
            steps = -int(count) if count.isdigit() else -max(("a", *_NUMBERS).index(count), 1)
        try:
            return f"{match[0]} ({_moved(said, steps, unit)})"
        except (OverflowError, ValueError):  # off the calendar
            return match[0]

    return _RELATIVE.sub(annotated, text)


def dated(turn: Turn) -> Turn:
    """A turn as the model reads it. One whose time is not a date stays as it is."""
    day = parse_day(turn.time)
    return replace(turn, text=with_dates(turn.text, day), time=spell(day)) if day else turn
