"""Choosing the text that goes before a question, on the host, between reading and answering."""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from jaxmem.data.episodes import Turn
from jaxmem.envs.spans import split_tokens
from jaxmem.host.retrieval import Index
from jaxmem.rollout.agents import Agent
from jaxmem.text.tokenizer import Tokenizer


class Note(NamedTuple):
    """An extracted pair, as text."""

    question: str
    answer: str
    span: int
    """The number of the span that it came from."""
    time: str


def _line(time: str, speaker: str, text: str) -> str:
    parts = [f"[{time}]" * bool(time), f"{speaker}:" * bool(speaker), *text.split()]
    return " ".join(filter(None, parts)) + "\n"


def retriever(
    agent: Agent, tokenizer: Tokenizer, turns: Sequence[Turn], notes: Sequence[Note]
) -> Callable[[str], list[str]]:
    """From a question to lines of evidence that fit the budget, the best last and so nearest it."""
    hits, budget = agent.answering.hits, agent.answering.evidence_tokens

    def lines(kind: str) -> list[str]:
        if kind == "pairs":
            return [_line(note.time, "", f"{note.question} {note.answer}") for note in notes]
        return [
            _line(turn.time, turn.speaker, tokenizer.decode(piece))
            for turn in turns
            for piece in split_tokens(tokenizer.encode(turn.text), tokenizer, budget // 2)
        ]

    indexes = [Index(list(dict.fromkeys(lines(kind)))) for kind in agent.evidence]

    def retrieve(question: str) -> list[str]:
        rankings = [index.search(question, hits) for index in indexes]
        chosen, room = [], budget
        for line in filter(None, chain.from_iterable(zip_longest(*rankings))):
            if (length := len(tokenizer.encode(line))) <= room:
                chosen.append(line)
                room -= length
        return chosen[::-1]

    return retrieve
