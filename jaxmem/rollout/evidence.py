"""Retrieves the evidence for a question, on the host, between reading and answering."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import TypeVar

from jaxmem.data.dates import dated, parse_day
from jaxmem.data.episodes import Turn
from jaxmem.data.retrieval import Index, Linked, Ranker
from jaxmem.envs.spans import split_tokens
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent, DecodeConfig
from jaxmem.rollout.notes import Note, current_notes
from jaxmem.sampling.sampler import GREEDY

_LONGEST_LINE = 160  # tokens
_RECALL_TOKENS = 16  # a little more than the longest extracted answer
Config = TypeVar("Config", bound=DecodeConfig)


def evidence_lines(turn: Turn, tokenizer: Tokenizer, answering: DecodeConfig) -> list[str]:
    """A turn as one line, or as several if it is long or would take over half of the budget."""
    heading = [f"[{turn.time}]" * bool(turn.time), f"{turn.speaker}:" * bool(turn.speaker)]
    longest = min(answering.evidence_tokens // 2, _LONGEST_LINE)
    pieces = split_tokens(tokenizer.encode(turn.text), tokenizer, longest)
    return [
        " ".join(filter(None, [*heading, *tokenizer.decode(piece).split()])) + "\n"
        for piece in pieces
        if piece
    ]


def recalling(config: Config) -> Config:
    """The decoding settings for querying Δ with a bare question, for `EvidenceIndex.find`."""
    return replace(config, max_tokens=_RECALL_TOKENS, sampler=GREEDY, flow=0.0)


class EvidenceIndex:
    """A search index over an agent's turns and notes, which maps each line to its turn."""

    def __init__(
        self, agent: Agent, tokenizer: Tokenizer, turns: Sequence[Turn], notes: Sequence[Note]
    ) -> None:
        self._agent, self._tokenizer, self._turns, kinds = agent, tokenizer, turns, agent.evidence
        self._lines = partial(evidence_lines, tokenizer=tokenizer, answering=agent.answering)
        looked_at = turns if "turns" in kinds or "linked" in kinds else ()
        said = [(line, n) for n, turn in enumerate(looked_at) for line in self._lines(dated(turn))]
        self._notes = {
            line: note
            for note in (current_notes(notes) if "pairs" in kinds else ())
            for line in self._lines(Turn(note.text, time=note.time))
        }
        self.turn_numbers = {line: note.turn for line, note in self._notes.items()} | dict(said)
        self._gold: dict[str, Turn] = {}
        rankers: dict[str, Callable[[], Ranker]] = {
            "turns": lambda: agent.index([line for line, _ in said]),
            "pairs": lambda: agent.index(list(self._notes)),
            "linked": lambda: Linked(_keywords(said, notes), agent.index),
        }
        self._rankers = [rankers[kind]() for kind in kinds if kind != "gold"]

    def find(self, question: str, recalled: str = "", gold: Sequence[Turn] = ()) -> list[str]:
        """The best lines that fit, the oldest first, so that a correction comes last.

        Args:
            recalled: Δ's answer. It adds a pair that has that answer, and is never shown itself:
                a small model would copy it, right or wrong.
            gold: the turns that `oracle` chooses from.
        """
        if "gold" in self._agent.evidence:
            self._gold |= (own := {line: t for t in gold for line in self._lines(dated(t))})
            chosen = self._within_budget([*Index(own).search(question, len(own)), *own])
            return [line for line in own if line in chosen]
        rankings = [ranker.search(question, self._agent.answering.hits) for ranker in self._rankers]
        if lines := [line for line, note in self._notes.items() if note.answer == recalled]:
            rankings.append(Index(lines).search(question, 1) or lines[-1:])
        found = self._within_budget(filter(None, chain.from_iterable(zip_longest(*rankings))))
        found.sort(key=lambda line: (self.turn_numbers[line], line))
        days = {line: day for line in found if (day := parse_day(self._source(line).time))}
        return sorted(found, key=days.__getitem__) if len(days) == len(found) else found

    def _within_budget(self, lines: Iterable[str]) -> list[str]:
        chosen, room = [], self._agent.answering.evidence_tokens
        for line in dict.fromkeys(lines):
            if (length := len(self._tokenizer.encode(line))) <= room:
                chosen.append(line)
                room -= length
        return chosen

    def _source(self, line: str) -> Turn:
        return self._gold.get(line) or self._turns[self.turn_numbers[line]]

    def sources(self, lines: Iterable[str]) -> list[Turn]:
        return list(dict.fromkeys(map(self._source, lines)))

    def notes(self, lines: Iterable[str]) -> list[Note]:
        return list(dict.fromkeys(self._notes[line] for line in lines if line in self._notes))


def _keywords(said: Sequence[tuple[str, int]], notes: Sequence[Note]) -> dict[str, str]:
    """For each line, the words of the pairs that the model drew from it."""
    by_turn = defaultdict(list)
    for note in notes:
        by_turn[note.turn].append(note)
    return {
        line: " ".join(n.text for n in by_turn[turn] if n.answer in line) for line, turn in said
    }
