"""The `recall` benchmark: a seeded stream of invented facts, each with its ready pair.

A write is a grid of four new people by four relations, so an answer needs both the person and the
relation. From the second write on, two cells give way to corrections of earlier facts, and those
cells become the questions that were never taught.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from jaxmem.data.bundled import general_knowledge, recall_material
from jaxmem.data.episodes import Episode, Question, Turn
from jaxmem.data.json_records import Record, read_records
from jaxmem.errors import require

AS_WRITTEN, REWORDED, CORRECTED, NEVER_TAUGHT, GENERAL = range(1, 6)
CATEGORIES = {
    AS_WRITTEN: "as written",
    REWORDED: "reworded",
    CORRECTED: "corrected",
    NEVER_TAUGHT: "never taught",
    GENERAL: "general knowledge",
}
_SIDE = 4
WRITE = _SIDE * _SIDE
_CORRECTIONS = 2
_TRAINING_WORDINGS = 3
_MOST_FACTS = 12_000  # the smallest split has names for this many


@dataclass(frozen=True)
class Recall:
    """The settings of the `recall` benchmark."""

    facts: int = 256
    """Statements in an episode, corrections included."""
    split: Literal["train", "tune", "report"] = "report"
    """Each has its own people and rewordings; the last two have relations of their own too.
    `report` also has its own general questions."""

    def __post_init__(self) -> None:
        require(
            0 < self.facts <= _MOST_FACTS and self.facts % WRITE == 0,
            f"facts must be a multiple of {WRITE} up to {_MOST_FACTS}, but is {self.facts}.",
        )


class Relation(NamedTuple):
    """A kind of fact about a `{person}`. Its last two questions are for `tune` and `report`."""

    statement: str
    questions: list[str]
    values: str
    held_out: str = ""


class _Fact(NamedTuple):
    person: str
    relation: Relation
    value: str
    question: str
    reworded: str
    write: int

    def turn(self, opening: str = "") -> Turn:
        text = opening + self.relation.statement.format(person=self.person, value=self.value)
        return Turn(text, pair=(self.question, self.value))


class _Story(NamedTuple):
    turns: list[Turn]
    standing: list[_Fact]
    corrected: list[_Fact]
    never_taught: list[_Fact]


def _bundled_relations(split: str) -> list[Relation]:
    relations = (Relation(**fields) for fields in recall_material()["relations"])
    return [relation for relation in relations if relation.held_out in ("", split)]


def read_relations(path: Path) -> list[Relation]:
    """For the `train` split, in place of the bundled ones."""

    def relation(record: Record) -> Relation:
        questions, values = record.texts("questions"), record.texts("values")
        require(
            len(questions) == _TRAINING_WORDINGS and all("{person}" in q for q in questions),
            f"{record.place}: give {_TRAINING_WORDINGS} questions, each with {{person}} in it.",
        )
        require(
            len(set(values)) >= _SIDE and all(len(value.split()) == 1 for value in values),
            f"{record.place}: give {_SIDE} different values or more, of one word each.",
        )
        return Relation("{value}", questions, " ".join(dict.fromkeys(values)))

    layout = '{"questions": [...], "values": [...]}'
    relations = [relation(Record(fields, place, layout)) for place, fields in read_records(path)]
    require(len(relations) >= _SIDE, f"{path} must hold {_SIDE} relations or more.")
    return relations


def recall_episode(
    settings: Recall, seed: int, number: int, relations: Sequence[Relation] = ()
) -> Episode:
    """Its `unrelated` turns are a story of the same kind about other people."""
    name = f"{settings.split}-{settings.facts}-{seed}-{number}"
    rng, count = random.Random(name), settings.facts // _SIDE
    material = recall_material()
    people = _people(material["people"][settings.split], count, rng)
    strangers = _people(
        material["people"]["tune" if settings.split == "train" else "train"], count, rng
    )
    relations = relations or _bundled_relations(settings.split)
    story, unrelated = (_story(settings, relations, some, rng) for some in (people, strangers))
    questions = (
        replace(question, id=f"{name}:{index}")
        for index, question in enumerate(_questions(story, settings))
    )
    return Episode(name, tuple(story.turns), tuple(questions), tuple(unrelated.turns))


def training_wordings() -> list[tuple[list[str], str]]:
    """A fact about each person of the `train` split: its wordings there, and its value."""
    material = recall_material()
    cycle = itertools.cycle(_bundled_relations("train"))
    rng = random.Random(0)
    return [
        (
            [question.format(person=person) for question in r.questions[:_TRAINING_WORDINGS]],
            rng.choice(r.values.split()),
        )
        for person, r in zip(material["people"]["train"].split(), cycle, strict=False)
    ]


def _people(first_names: str, count: int, rng: random.Random) -> list[str]:
    """With surnames, if there are too few first names."""
    names, surnames = first_names.split(), []
    for key in ("surnames", "more_surnames"):
        if len(names) < count:
            surnames += recall_material()[key].split()
            names = list(map(" ".join, itertools.product(first_names.split(), surnames)))
    return rng.sample(names, count)


def _story(
    settings: Recall, relations: Sequence[Relation], people: list[str], rng: random.Random
) -> _Story:
    def invent(person: str, relation: Relation, value: str, write: int) -> _Fact:
        wordings = [question.replace("{person}", person) for question in relation.questions]
        written, other = rng.sample(wordings[:_TRAINING_WORDINGS], 2)
        reworded = {"train": other, "tune": wordings[-2], "report": wordings[-1]}[settings.split]
        return _Fact(person, relation, value, written, reworded, write)

    story = _Story([], [], [], [])
    for write, first in enumerate(range(0, len(people), _SIDE), 1):
        grid = [
            invent(person, relation, value, write)
            for relation in rng.sample(relations, _SIDE)
            for person, value in zip(
                people[first : first + _SIDE],
                rng.sample(relation.values.split(), _SIDE),
                strict=True,
            )
        ]
        rng.shuffle(grid)
        turns = []
        for _ in range(_CORRECTIONS if story.standing else 0):
            old = story.standing.pop(rng.randrange(len(story.standing)))
            value = rng.choice([v for v in old.relation.values.split() if v != old.value])
            story.corrected.append(old._replace(value=value, write=write))
            story.never_taught.append(grid.pop())
            turns.append(story.corrected[-1].turn("Correction: "))
        story.standing.extend(grid)
        turns += [fact.turn() for fact in grid]
        story.turns.extend(rng.sample(turns, len(turns)))
    return story


def _questions(story: _Story, settings: Recall) -> Iterator[Question]:
    telling = {turn.pair: (turn,) for turn in story.turns}

    def about(fact: _Fact, text: str, category: int, *groups: str) -> Question:
        evidence = telling.get((fact.question, fact.value), ())
        return Question("", text, fact.value, category, groups=groups, evidence=evidence)

    for fact in story.standing:
        yield about(fact, fact.question, AS_WRITTEN, f"as written, write {fact.write}")
    for fact in story.standing:
        kind = "held-out" if fact.relation.held_out else "training"
        yield about(fact, fact.reworded, REWORDED, f"reworded, {kind} relations")
    for fact in story.corrected:
        yield about(fact, fact.question, CORRECTED)
    for fact in story.never_taught:  # the answer was drawn but never shown: this scores guessing
        yield about(fact, fact.question, NEVER_TAUGHT)
    for question, answers in general_knowledge(held_out=settings.split == "report"):
        yield Question("", question, answers[0], GENERAL, tuple(answers[1:]))
