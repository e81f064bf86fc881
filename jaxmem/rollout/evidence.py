"""Choosing the text that goes before a question, on the host, between reading and answering."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple

from jaxmem.data.episodes import Turn
from jaxmem.envs.spans import split_tokens
from jaxmem.host.retrieval import Index, Linked, Ranker
from jaxmem.rollout.agents import Agent, Answering
from jaxmem.text.tokenizer import Tokenizer

_LONGEST_LINE = 160  # tokens


class Note(NamedTuple):
    """An extracted pair, as text. A note of `managed` has no question."""

    question: str
    answer: str
    span: int
    """The number of the span that it came from."""
    time: str
    turn: int = 0
    """The number of the turn that it came from."""
    step: int = 0
    """The write that made it, counted from 0."""

    @property
    def text(self) -> str:
        return f"{self.question} {self.answer}".strip()


def evidence_lines(turn: Turn, tokenizer: Tokenizer, answering: Answering) -> list[str]:
    """A turn as one line, or as several if it is long or would take over half of the budget."""
    heading = [f"[{turn.time}]" * bool(turn.time), f"{turn.speaker}:" * bool(turn.speaker)]
    longest = min(answering.evidence_tokens // 2, _LONGEST_LINE)
    pieces = split_tokens(tokenizer.encode(turn.text), tokenizer, longest)
    return [
        " ".join(filter(None, [*heading, *tokenizer.decode(piece).split()])) + "\n"
        for piece in pieces
    ]


class Retriever:
    """Finds lines of turns and of pairs, by their words and by what the fast weights recall."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        answering: Answering,
        turns: Iterable[str],
        pairs: Iterable[tuple[str, str]],
        index: Callable[[Sequence[str]], Ranker] = Index,
    ) -> None:
        """`turns` are lines, and `pairs` are lines that each come with their pair's answer."""
        self._tokenizer, self._answering = tokenizer, answering
        self._by_answer = defaultdict(list)
        for line, answer in (pairs := list(pairs)):
            self._by_answer[answer].append(line)
        self._indexes = {"turns": index(list(turns)), "pairs": index([line for line, _ in pairs])}

    def search(self, question: str, kinds: Sequence[str], recalled: str = "") -> list[str]:
        """Hits of each kind in turn that fit the budget. The best is last, nearest the question.

        Args:
            recalled: the fast weights' answer. It adds a pair that has that answer, and is never
                shown itself: a small model would copy it, right or wrong.
        """
        rankings = [self._indexes[kind].search(question, self._answering.hits) for kind in kinds]
        if lines := self._by_answer.get(recalled):
            rankings.append(Index(lines).search(question, 1) or lines[-1:])
        in_turn = filter(None, chain.from_iterable(zip_longest(*rankings)))
        return _within_budget(in_turn, self._tokenizer, self._answering)[::-1]


def _within_budget(lines: Iterable[str], tokenizer: Tokenizer, answering: Answering) -> list[str]:
    chosen, room = [], answering.evidence_tokens
    for line in dict.fromkeys(lines):
        if (length := len(tokenizer.encode(line))) <= room:
            chosen.append(line)
            room -= length
    return chosen


class Evidence:
    """As much of an episode as the agent looks at, as lines that know their turns."""

    def __init__(
        self, agent: Agent, tokenizer: Tokenizer, turns: Sequence[Turn], notes: Sequence[Note]
    ) -> None:
        self._agent, self._tokenizer, kinds = agent, tokenizer, agent.evidence
        self._lines = partial(evidence_lines, tokenizer=tokenizer, answering=agent.answering)
        looked_at = turns if "turns" in kinds or "linked" in kinds else ()
        said = [(line, number) for number, t in enumerate(looked_at) for line in self._lines(t)]
        pairs = [
            (line, note)
            for note in (notes if "pairs" in kinds else ())
            for line in self._lines(Turn(note.text, time=note.time))
        ]
        self._notes = dict(pairs)
        self._sources = {line: turns[note.turn] for line, note in pairs}
        self._sources |= {line: turns[number] for line, number in said}
        self._linked = Linked(_keywords(said, notes), agent.index) if "linked" in kinds else None
        self._retriever = Retriever(
            tokenizer,
            agent.answering,
            (line for line, _ in said if "turns" in kinds),
            ((line, note.answer) for line, note in pairs),
            agent.index,
        )

    def find(self, question: str, recalled: str = "", gold: Sequence[Turn] = ()) -> list[str]:
        agent = self._agent
        fit = partial(_within_budget, tokenizer=self._tokenizer, answering=agent.answering)
        if "gold" in agent.evidence:  # in their order, and if they do not all fit, the best
            self._sources |= (lines := {line: turn for turn in gold for line in self._lines(turn)})
            best = Index(lines).search(question, len(lines))
            chosen = fit([*best, *lines])
            return [line for line in lines if line in chosen]
        if self._linked:
            return fit(self._linked.search(question, agent.answering.hits))[::-1]
        return self._retriever.search(question, agent.evidence, recalled)

    def sources(self, lines: Iterable[str]) -> list[Turn]:
        return list(dict.fromkeys(self._sources[line] for line in lines))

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
