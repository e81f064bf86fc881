"""Retrieves the evidence for a question, on the host, between reading and answering."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from jaxmem.data.dates import dated, parse_day, parse_time
from jaxmem.data.episodes import Turn
from jaxmem.data.retrieval import Index, Linked
from jaxmem.data.terms import terms
from jaxmem.envs.spans import split_tokens
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent, DecodeConfig
from jaxmem.rollout.notes import Note, current_notes
from jaxmem.rollout.ranking import Candidate, Ranking
from jaxmem.sampling.sampler import GREEDY

_LONGEST_LINE = 160  # tokens
_RECALL_TOKENS = 16  # a little more than the longest extracted answer
_ASIDES = 2  # lines for one question
_PAIRS_BESIDE = 2  # shown with their sources
_INDENT = "\n  "  # so that a text's second line cannot pass for a line of the prompt
_STAMP = re.compile(r"^\[.*?\] ")
_DATE = re.compile(r" \([^()]*\d{4}\)|\b\d{4}-\d\d-\d\d\b|\b\d\d?[./]\d\d?[./]\d{4}\b")
_AMENDS = re.compile(
    r"^\W*(?:(?:sorry|no|wait|update|edit|correction)[,:]|oops|whoops|no wait|actually)"
    r"|\b(?:i meant|typo|scratch that|make that|my (?:bad|mistake))\b",
    re.IGNORECASE,
)
Config = TypeVar("Config", bound=DecodeConfig)
Search = Callable[[str, np.ndarray | None], Iterator[str]]


def evidence_lines(turn: Turn, tokenizer: Tokenizer, answering: DecodeConfig) -> list[str]:
    """A turn as one item, or as several if it is long or would take over half of the budget."""
    heading = f"[{turn.time}] " * bool(turn.time) + f"{turn.speaker}: " * bool(turn.speaker)
    longest = min(answering.evidence_tokens // 2, _LONGEST_LINE)

    def item(piece: list[int]) -> str:
        lines = [line.rstrip() for line in tokenizer.decode(piece).splitlines() if line.strip()]
        return " ".join([*heading.split(), _INDENT.join(lines).strip()]) + "\n" if lines else ""

    return list(
        filter(None, map(item, split_tokens(tokenizer.encode(turn.text), tokenizer, longest)))
    )


def as_written(line: str) -> str:
    """An item of evidence, with its lines as they were."""
    return line.strip().replace(_INDENT, "\n")


def recalling(config: Config) -> Config:
    """The decoding settings for querying Δ with a bare question, for `recall_scores`."""
    return replace(config, max_tokens=_RECALL_TOKENS, sampler=GREEDY, flow=0.0)


class EvidenceIndex:
    """A search index over an agent's turns and notes, which maps each line to its turn."""

    def __init__(
        self,
        agent: Agent,
        tokenizer: Tokenizer,
        turns: Sequence[Turn],
        notes: Sequence[Note],
    ) -> None:
        self._agent, self._tokenizer, self._turns, kinds = agent, tokenizer, turns, agent.evidence
        self._lines = partial(evidence_lines, tokenizer=tokenizer, answering=agent.answering)
        self._gold: dict[str, Turn] = {}
        self.all_notes = notes = notes if {"pairs", "linked"} & {*kinds} else ()
        looked_at = turns if "turns" in kinds or "linked" in kinds else ()
        self._of_turn = [self._lines(dated(turn)) for turn in looked_at]
        self._said = {line: number for number, lines in enumerate(self._of_turn) for line in lines}
        self._notes = {
            line: note
            for note in (current_notes(notes) if "pairs" in kinds else ())
            for line in self._lines(Turn(note.text, time=note.time))
        }
        self.turn_numbers = {line: note.turn for line, note in self._notes.items()} | self._said
        self._origins = {line: self._origin(note) for line, note in self._notes.items()}
        self._numbers = {note: number for number, note in enumerate(notes)}
        self._drawn: dict[str, list[Note]] = defaultdict(list)
        for note in self._numbers:
            self._drawn[self._origin(note)].append(note)

    def _origin(self, note: Note) -> str:
        """The line that a note is from, if turns are shown and its own has text."""
        lines = self._of_turn[note.turn] if self._of_turn else []
        holding = (line for line in lines if note.answer.casefold() in line.casefold())
        return next(holding, "".join(lines[:1]))

    def _keywords(self, line: str) -> str:
        return " ".join(note.text for note in self._drawn[line])

    def _candidate(self, line: str, follows: int | None) -> Candidate:
        if line not in self._said:
            return Candidate(line, notes=[self._numbers[self._notes[line]]])
        speaker, numbers = self._source(line).speaker, [self._numbers[x] for x in self._drawn[line]]
        return Candidate(line + self._keywords(line), self._body(line), numbers, speaker, follows)

    def _body(self, line: str) -> str:
        return _STAMP.sub("", line).removeprefix(f"{self._source(line).speaker}: ")

    def _ranked(self, lines: Iterable[str]) -> Search:
        lines = self._in_order(lines)
        follows = (
            next((m for m in (n - 1, n - 2) if m >= 0 and self._follows(lines[m], line)), None)
            for n, line in enumerate(lines)
        )
        rank = Ranking([*map(self._candidate, lines, follows)], self._agent.index)
        return lambda question, of_notes: (lines[n] for n in rank(question, of_notes))

    @cached_property
    def _search_lines(self) -> Search:
        """Turns, and the pairs that have none."""
        return self._ranked([*self._said, *(x for x in self._notes if not self._origins[x])])

    @cached_property
    def _search_pairs(self) -> Search:
        return self._ranked(line for line in self._notes if self._origins[line])

    @cached_property
    def _linked(self) -> Linked:
        return Linked({line: self._keywords(line) for line in self._said}, self._agent.index)

    def _follows(self, line: str, later: str) -> bool:
        """Whether, on the same day, another speaker replies to a line, or its own amends it."""
        first, second = map(self._source, (line, later))
        apart = self.turn_numbers[later] - self.turn_numbers[line]
        if first.speaker == second.speaker:
            follows = apart in (1, 2) and bool(_AMENDS.search(self._body(later)))
        else:
            follows = apart == 1 and ("?" in line or (second.stated == "" and bool(first.stated)))
        return follows and parse_day(first.time) == parse_day(second.time)

    def _distinct(self, ranked: Iterable[str], question: str) -> list[str]:
        """The best lines, but one of each wording. Those that differ in a date alone come last."""
        asked, hits = set(terms(question)), self._agent.answering.hits
        seen: set[str] = set()
        best, others, asides = list[str](), list[str](), 0
        for line in ranked:
            said = _STAMP.sub("", line)
            words, undated = (_wording(x) for x in (said, _DATE.sub("", said)))
            is_aside = self._source(line).stated == ""
            echoes = is_aside and asked.issuperset(terms(said.partition(": ")[2]))
            if words in seen or echoes or (is_aside and asides == _ASIDES):
                continue
            (others if undated in seen else best).append(line)
            asides += is_aside and undated not in seen
            seen |= {words, undated}
            if len(best) - asides == hits:
                break
        return (best + others)[: hits + asides]

    def _in_order(self, lines: Iterable[str]) -> list[str]:
        """As they were read, and then those that have a time by it, among their own places."""
        read = sorted(dict.fromkeys(lines), key=self.turn_numbers.__getitem__)
        times = {line: time for line in read if (time := parse_time(self._source(line).time))}
        by_time = iter(sorted(times, key=times.__getitem__))
        return [next(by_time) if line in times else line for line in read]

    def find(
        self, question: str, of_notes: np.ndarray | None = None, gold: Sequence[Turn] = ()
    ) -> list[str]:
        """The best lines that fit, the oldest first, so that a correction comes last.

        Args:
            of_notes: Δ's score for each of `all_notes`. Δ's own answer is never shown: a small
                model would copy it, right or wrong.
            gold: the turns that `oracle` chooses from.
        """
        if "gold" in self._agent.evidence:
            self._gold |= (own := {line: t for t in gold for line in self._lines(dated(t))})
            chosen = self._within_budget([*Index(own).search(question, len(own)), *own])
            return [line for line in own if line in chosen]
        if "linked" in self._agent.evidence:
            found = self._within_budget(self._linked.search(question, self._agent.answering.hits))
            return self._in_order(sorted(found))
        best = self._distinct(self._search_lines(question, of_notes), question)
        pairs = self._search_pairs(question, of_notes)
        beside = [pair for pair in pairs if self._origins[pair] in best][:_PAIRS_BESIDE]

        def with_pairs(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                yield from [line, *(pair for pair in beside if self._origins[pair] == line)]

        found = self._within_budget(with_pairs(best))
        return [x for x in with_pairs(self._in_order(sorted({*best} & {*found}))) if x in found]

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


def _wording(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".!")
