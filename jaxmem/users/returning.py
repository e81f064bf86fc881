"""A user who returns for several meetings, and expects to be remembered."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from jaxmem.data.episodes import Episode, Question, Turn, read_episodes, scenario_episode
from jaxmem.data.json_records import Record
from jaxmem.errors import require
from jaxmem.evaluation.metrics import contains
from jaxmem.sampling.form import Lines
from jaxmem.users import roles
from jaxmem.users.meeting import one_line
from jaxmem.users.scene import AGENT, USER, Move, Result, Scene, Script
from jaxmem.users.settings import Dialogue

_LAYOUT = '{"role", "meetings": [{"date", "turns": [{"say", "expects", "outdated"}, ...]}, ...]}'


class UserLine(NamedTuple):
    """A scripted turn. If it `expects` anything, the reply must hold one of those texts."""

    date: str
    say: str
    expects: tuple[str, ...]
    outdated: tuple[str, ...]
    """Values that the user has since changed. The reply must hold none."""

    def is_met(self, reply: str) -> bool:
        def holds(texts: tuple[str, ...]) -> bool:
            return any(contains(reply, Question("", "", text)) for text in texts)

        return holds(self.expects) and not holds(self.outdated)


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


def _episode(number: int, record: Record) -> Episode:
    def texts(turn: Record, key: str) -> tuple[str, ...]:
        found = () if turn.fields.get(key) is None else tuple(map(str.strip, turn.texts(key)))
        require(all(found), f"{turn.place}: {key!r} holds an empty text.")
        return found

    lines = tuple(
        UserLine(
            meeting.optional("date"),
            turn.text("say"),
            texts(turn, "expects"),
            texts(turn, "outdated"),
        )
        for meeting in record.children("meetings")
        for turn in meeting.children("turns")
    )
    require(any(line.expects for line in lines), f"{record.place}: no turn expects anything.")
    role = record.text("role")
    return scenario_episode(
        record.optional("id") or str(number), role, ReturningUser(roles.AS_AGENT + role, lines)
    )
