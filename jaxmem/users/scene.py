"""Runs one dialogue. A scenario is a generator that yields moves and is sent the replies."""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from jaxmem.data.episodes import Turn
from jaxmem.data.files import checksum
from jaxmem.models.template import filled
from jaxmem.rollout.prompts import CONVERSE
from jaxmem.sampling.form import Lines
from jaxmem.users import roles
from jaxmem.users.settings import Dialogue, User
from jaxmem.users.simulator import Reaction, UserState, parse_reaction, reaction_form, user_brief
from jaxmem.users.speakers import Speaker

AGENT, USER, MONITOR = "Agent", "User", "Monitor"


class SimulatorError(Exception):
    """The simulator gave no usable turn. It does not count against the agent."""


class Move(NamedTuple):
    """The input to one reply: the role's instructions and the new turns, without earlier ones."""

    brief: str
    heard: Sequence[Turn]
    """Since its last move, starting with what it said then."""


class Result(NamedTuple):
    """A dialogue's score, with the progress of each reply."""

    score: float | None
    """None if the simulator or the judge failed."""
    progress: Sequence[float] = ()
    """What each reply achieved."""
    details: Mapping[str, Any] = {}


Script = Generator[Move, str, Result]


@dataclass(frozen=True)
class Cast:
    """The simulator and the judge of a dialogue, with their settings."""

    speaker: Speaker
    judge: Callable[[str], float | None] = lambda question: None
    """1 for yes, 0 for no, and None if it failed."""
    settings: Dialogue = field(default_factory=Dialogue)
    retries: int = User.retries
    profile: str = ""
    """Added to each user's."""

    def share_of_yes(self, prompt: str, transcript: str, checks: Iterable[str]) -> float | None:
        """None if the judge failed on any, in whatever way: that is not the agent's fault."""
        try:
            verdicts = [self.judge(prompt.format(transcript=transcript, check=c)) for c in checks]
        except Exception as error:
            logging.getLogger(__name__).warning("The judge failed. %s", error)
            return None
        known = [verdict for verdict in verdicts if verdict is not None]
        return fmean(known) if len(known) == len(verdicts) else None


def as_lines(turns: Iterable[Turn]) -> str:
    return "".join(f"{turn.speaker}: {turn.text}\n" for turn in turns if turn.text)


def prompt_for(brief: str, turns: Iterable[Turn], layout: str = CONVERSE) -> str:
    return filled(layout, brief=brief, notes=as_lines(turns), newest="")


@dataclass
class Scene:
    """A dialogue's turns so far, and the calls that a scenario makes to the simulator."""

    cast: Cast
    seed: int
    turns: list[Turn] = field(default_factory=list)
    transcript: list[dict[str, Any]] = field(default_factory=list)
    """The turns again, with what is hidden from the agent."""
    wanted: str = ""
    """A right reply to the last move, if the scenario knows one."""

    def say(self, speaker: str, text: str, **hidden: Any) -> Turn:
        """On one line, so that no text can pass for another speaker's turn."""
        words = text.strip().removeprefix(f"{speaker}:").split()
        self.turns.append(turn := Turn(" ".join(words), speaker))
        self.transcript.append({"speaker": speaker, "text": turn.text, **hidden})
        return turn

    def profile(self, own: str) -> str:
        return f"{own}\n{self.cast.profile}".strip()

    def speak(self, brief: str, form: Lines, after: str = "") -> str:
        """The other side's next turn."""
        text = prompt_for(brief, self.turns) + after
        try:
            return self.cast.speaker(text, form, checksum(f"{self.seed}:{text}"))
        except Exception as error:  # whatever it was, it must not count against the agent
            raise SimulatorError(str(error) or type(error).__name__) from error

    def react(self, profile: str, state: UserState) -> Reaction:
        brief, complaint = user_brief(self.profile(profile), state), ""
        form = reaction_form(self.cast.settings, any(t.speaker == AGENT for t in self.turns[-1:]))
        for _ in range(self.cast.retries + 1):
            reply = self.speak(brief, form, complaint)
            try:
                return parse_reaction(reply)
            except ValueError as error:
                complaint, reason = complaint + roles.MALFORMED.format(reason=error), error
        raise SimulatorError(f"Its reply stayed malformed: {reason} It was {reply[:120]!r}.")

    def show(self, reaction: Reaction, state: UserState, more: str = "") -> Turn:
        """The user's turn, and the `state` after it."""
        said = f"{reaction.say} {more}"
        return self.say(USER, said, thought=reaction.thought, state=state._asdict())


class Scenario(Protocol):
    def form(self, settings: Dialogue) -> Lines:
        """Of the replies. It is the same for all scenarios of a kind."""

    def script(self, scene: Scene) -> Script: ...


class DialogueRun:
    """A script that is advanced a reply at a time, so that several can share a batch."""

    def __init__(self, scenario: Scenario, cast: Cast, seed: int) -> None:
        self.scene = Scene(cast, seed)
        self.move: Move | None = None
        """None once it has its `result`."""
        self.result = Result(None)
        self._script = scenario.script(self.scene)
        self._advance(lambda: next(self._script))

    def reply(self, text: str) -> None:
        self._advance(lambda: self._script.send(text))

    def _advance(self, step: Callable[[], Move]) -> None:
        try:
            self.move = step()
        except StopIteration as end:
            self.move, self.result = None, end.value
        except SimulatorError as error:
            self.move, self.result = None, Result(None, details={"simulator_failure": str(error)})


def perform(
    scenario: Scenario, agent: Callable[[Move], str], cast: Cast, seed: int = 0
) -> DialogueRun:
    """Plays a scenario to its end, with any function as the agent.

    Args:
        scenario: an episode's `scenario`.
        agent: gives the reply to each `Move`.
        cast: the simulator and the judge.
        seed: seeds the simulator.

    Returns:
        The finished dialogue, with its `result` and `scene.transcript`. `result.score` is None if
            the simulator or the judge failed.
    """
    performance = DialogueRun(scenario, cast, seed)
    while performance.move:
        performance.reply(agent(performance.move))
    return performance
