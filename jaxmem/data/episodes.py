"""A benchmark's data types: turns for the agent to read, and labelled questions."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxmem.data.json_records import Record, read_records
from jaxmem.errors import InputError, require


@dataclass(frozen=True)
class Turn:
    """One message of a chat or, with no speaker, a piece of a document."""

    text: str
    speaker: str = ""
    time: str = ""
    pair: tuple[str, str] | None = None
    """A ready question and answer, which is written in place of extracted ones."""
    stated: str | None = None
    """What is read of the text, if not all. With "", it can only be found, and gives no pair."""


@dataclass(frozen=True)
class Question:
    """A labelled question. An agent is shown `text` and `preface`; the rest are labels."""

    id: str
    text: str
    answer: str
    category: int = 0
    aliases: tuple[str, ...] = ()
    """Other right answers."""
    groups: tuple[str, ...] = ()
    """Finer parts of the benchmark that it is also reported in."""
    preface: str = ""
    """Goes before the question, such as today's date."""
    evidence: tuple[Turn, ...] = ()
    """The turns that hold the answer, which `oracle` is given."""
    rubrics: tuple[str, ...] = ()
    """What a judge should find in a right answer."""
    parts: tuple["Question", ...] = ()
    """Questions that are asked in its place. Their answers, joined by semicolons, are its own."""


Tool = Callable[[int, Sequence[str]], Sequence[Turn]]
"""An environment on text: from a task's number and its actions so far, what the last one shows."""


@dataclass(frozen=True)
class Task:
    """An episode in which the agent acts, and reads what a tool replies."""

    tool: Tool
    number: int
    cues: tuple[str, ...]
    """What the agent is told before each action. An empty action skips to the next that differs."""
    progress: Callable[[int, Sequence[str]], Sequence[float]] | None = None
    """From the task's number and its actions, how far each of them brought it."""


@dataclass(frozen=True)
class Episode:
    """One benchmark item: turns to read, or a task or scenario, and its questions."""

    id: str
    turns: tuple[Turn, ...]
    questions: tuple[Question, ...]
    unrelated: tuple[Turn, ...] = ()
    """What a control reads instead: text of the same kind that answers none of the questions."""
    unrelated_id: str = ""
    """If those are another episode's turns, its id: then they are read once for both."""
    task: Task | None = None
    """In place of `turns`."""
    error: str = ""
    """Why its record could not be read. A run reports it, and goes on."""
    scenario: Any = None
    """In place of `turns`: a dialogue with a simulated user. Its one question is only its title."""


def scenario_episode(name: str, title: str, scenario: Any, category: int = 0) -> Episode:
    return Episode(name, (), (Question(name, title, "", category),), scenario=scenario)


def read_episodes(
    path: Path, layout: str, build: Callable[[int, Record], Episode]
) -> list[Episode]:
    """An episode for each record. A broken one keeps its place, so that `--limit` is stable."""
    episodes = []
    for number, (place, fields) in enumerate(read_records(path)):
        try:
            episodes.append(build(number, Record(fields, place, layout)))
        except InputError as error:
            episodes.append(Episode(f"record {number + 1}", (), (), error=str(error)))
    require(bool(episodes), f"{path} holds no episode.")
    require(not all(episode.error for episode in episodes), episodes[0].error)
    require_unique(path, (episode.id for episode in episodes))
    require_unique(path, (q.id for episode in episodes for q in episode.questions))
    return episodes


def require_unique(place: Path | str, ids: Iterable[str]) -> None:
    for name, count in Counter(ids).most_common(1):
        require(count == 1, f"{place}: the id {name!r} is used {count} times.")


def with_controls(
    episodes: Sequence[Episode], related: Callable[[Episode, Episode], bool] = lambda *_: False
) -> list[Episode]:
    """Makes episodes each other's `unrelated` turns in twos, so that one reading serves both.

    An odd one out, or one whose partner is `related`, takes the next that will do.
    """

    def controlled(number: int, episode: Episode) -> Episode:
        for step in range(len(episodes)):
            other = episodes[((number ^ 1) + step) % len(episodes)]
            if other is not episode and other.turns and not related(episode, other):
                return replace(episode, unrelated=other.turns, unrelated_id=other.id)
        return episode

    return [controlled(*numbered) for numbered in enumerate(episodes)]


def shares_evidence(episode: Episode, other: Episode) -> bool:
    evidence = {turn.text for question in episode.questions for turn in question.evidence}
    return any(turn.text in evidence for turn in other.turns)
