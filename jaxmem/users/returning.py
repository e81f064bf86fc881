"""A user who returns for several meetings, and expects to be remembered."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from jaxmem.data.episodes import Episode, Turn, read_episodes, scenario_episode
from jaxmem.data.json_records import Record
from jaxmem.errors import InputError, require, unknown
from jaxmem.sampling.form import Lines
from jaxmem.users import roles
from jaxmem.users.meeting import one_line
from jaxmem.users.scene import AGENT, USER, Move, Result, Scene, Script
from jaxmem.users.settings import Dialogue

_LAYOUT = '{"role", "meetings": [{"date", "turns": [{"say", "expects", "outdated"}, ...]}, ...]}'
_KEYS = ("say", "expects", "outdated")
_LETTER = r"[^\W\u2e80-\u9fff]"  # Chinese and Japanese have no spaces between words


def _plain(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return " ".join(re.sub(r"(?<=\w)-(?=\w)", " ", folded).split())


def _whole_words(texts: Sequence[str]) -> re.Pattern[str]:
    """Matches any of them, but no part of a longer word or number. SQuAD's rule misses "£340"."""
    either = "|".join(re.escape(_plain(text)) for text in texts) or "(?!)"
    return re.compile(rf"(?<!{_LETTER})(?<!\d[.,])(?:{either})(?!{_LETTER}|[.,]\d)")


class UserLine(NamedTuple):
    """A scripted turn. If it `expects` anything, the reply must hold one of those texts."""

    date: str
    say: str
    expects: tuple[str, ...]
    outdated: tuple[str, ...]
    """Values that the user has since changed. The reply must hold none."""

    def is_met(self, reply: str) -> bool:
        rest, found = _whole_words(self.expects).subn("\n", _plain(reply))
        return bool(found) and not _whole_words(self.outdated).search(rest)


@dataclass(frozen=True)
class ReturningUser:
    """The user's turns of all meetings, in order."""

    brief: str
    lines: tuple[UserLine, ...]

    def form(self, settings: Dialogue) -> Lines:
        return one_line(settings)

    def script(self, scene: Scene) -> Script:
        heard, met = list[Turn](), list[float]()
        for line in self.lines:
            heard.append(replace(scene.say(USER, line.say, date=line.date), time=line.date))
            said = scene.say(AGENT, (yield Move(self.brief, heard)))
            met.append(float(line.is_met(said.text)))
            heard = [replace(said, time=line.date, stated="")]  # its own guesses are no facts
        return Result(
            fmean(x for x, line in zip(met, self.lines, strict=True) if line.expects), met
        )


def read_returning(path: Path) -> list[Episode]:
    return read_episodes(path, _LAYOUT, _episode)


def _line(date: str, turn: Record) -> UserLine:
    def texts(key: str) -> tuple[str, ...]:
        found = () if turn.fields.get(key) is None else tuple(map(str.strip, turn.texts(key)))
        require(all(found), f"{turn.place}: {key!r} holds an empty text.")
        return found

    for key in turn.fields.keys() - _KEYS:  # a misspelt one would leave the turn unscored
        raise InputError(f"{turn.place}: {unknown('key', key, _KEYS)}")
    line = UserLine(date, turn.text("say"), texts("expects"), texts("outdated"))
    require(bool(line.expects) or not line.outdated, f"{turn.place}: 'outdated' needs 'expects'.")
    return line


def _episode(number: int, record: Record) -> Episode:
    meetings = record.children("meetings")
    lines = tuple(_line(m.optional("date"), turn) for m in meetings for turn in m.children("turns"))
    require(any(line.expects for line in lines), f"{record.place}: no turn expects anything.")
    role = record.text("role")
    return scenario_episode(
        record.optional("id") or str(number), role, ReturningUser(roles.AS_AGENT + role, lines)
    )
