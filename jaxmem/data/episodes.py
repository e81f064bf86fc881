"""What a benchmark gives: turns for the agent to read, and labelled questions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Turn:
    """One message of a chat or, with no speaker, a piece of a document."""

    text: str
    speaker: str = ""
    time: str = ""


@dataclass(frozen=True)
class Question:
    """An agent is shown `text` and nothing else."""

    id: str
    text: str
    answer: str
    category: int = 0


@dataclass(frozen=True)
class Episode:
    id: str
    turns: tuple[Turn, ...]
    questions: tuple[Question, ...]
