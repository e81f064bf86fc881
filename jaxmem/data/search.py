"""Multi-objective search (MEM1, arXiv 2506.15841) over HotpotQA (Yang et al., 2018)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxmem.data.download import RemoteFile
from jaxmem.data.episodes import Episode, Question, Task, Turn, read_episodes
from jaxmem.data.json_records import Record
from jaxmem.data.retrieval import Index
from jaxmem.errors import InputError, require, require_positive

_JOINTLY = "Give the answers in order, with semicolons between them: "


@dataclass(frozen=True)
class Search:
    """The settings of the `search` benchmark."""

    objectives: int = 4
    """Questions in one task."""
    turns: int = 10
    """The most queries in one task."""
    hits: int = 3
    guided: bool = True
    """Show one question at each turn, and ask them one by one. Small models need this."""

    def __post_init__(self) -> None:
        require_positive(self, "objectives", "turns", "hits")
        require(
            not self.guided or self.turns >= self.objectives,
            f"turns ({self.turns}) must be at least objectives, so that each question has one.",
        )

    @property
    def source(self) -> RemoteFile:
        return RemoteFile.on_hub(
            "hotpotqa/hotpot_qa", "distractor/validation-00000-of-00001.parquet"
        )


class SearchTool:
    """BM25 over the paragraphs of all questions in a file."""

    def __init__(self, paragraphs: Iterable[Turn], hits: int) -> None:
        self._paragraphs = {f"{turn.speaker} {turn.text}": turn for turn in paragraphs}
        self._hits = hits

    @cached_property
    def _index(self) -> Index:
        return Index(self._paragraphs)

    def __call__(self, number: int, queries: Sequence[str]) -> list[Turn]:
        return [self._paragraphs[hit] for hit in self._index.search(queries[-1], self._hits)]


@dataclass(frozen=True)
class _Found:
    """The share of the evidence that each query is the first to find."""

    tool: SearchTool
    evidence: tuple[Turn, ...]

    def __call__(self, number: int, queries: Sequence[str]) -> list[float]:
        missing, shares = set(self.evidence), []
        for query in queries:
            found = missing.intersection(self.tool(number, [query]))
            missing -= found
            shares.append(len(found) / max(len(set(self.evidence)), 1))
        return shares


def read_search(path: Path, settings: Search) -> list[Episode]:
    """Joins consecutive questions into tasks. Those that are left over make none."""
    singles, size = read_episodes(path, "HotpotQA", _single), settings.objectives
    require(len(singles) >= size, f"{path} has fewer questions than one task's {size}.")
    tool = SearchTool((turn for single in singles for turn in single.turns), settings.hits)
    groups = (singles[first : first + size] for first in range(0, len(singles) - size + 1, size))
    return [_task(number, group, tool, settings) for number, group in enumerate(groups)]


def _task(number: int, singles: Sequence[Episode], tool: SearchTool, settings: Search) -> Episode:
    name = f"{len(singles)}x:{number}"
    if errors := [single.error for single in singles if single.error]:
        return Episode(name, (), (), error=errors[0])
    parts = tuple(single.questions[0] for single in singles)
    text = "; ".join(part.text for part in parts)
    answer = "; ".join(part.answer.replace(";", ",") for part in parts)
    evidence = tuple(turn for part in parts for turn in part.evidence)
    if settings.guided:
        question = Question(name, text, answer, evidence=evidence, parts=parts)
        cues = [parts[turn * len(parts) // settings.turns].text for turn in range(settings.turns)]
    else:
        question = Question(name, _JOINTLY + text, answer, evidence=evidence)
        cues = [text] * settings.turns
    task = Task(tool, number, tuple(cues), _Found(tool, evidence))
    return Episode(name, (), (question,), task=task)


def _single(number: int, record: Record) -> Episode:
    paragraphs = []
    for title, sentences in _rows(record, "context", "sentences"):
        named = record._replace(fields={"title": title, "sentences": sentences})
        paragraphs.append(Turn("".join(named.texts("sentences")).strip(), named.text("title")))
    supported = record.fields.get("supporting_facts")
    titles = (
        [title for title, _ in _rows(record, "supporting_facts", "sent_id")] if supported else []
    )
    evidence = tuple(turn for turn in paragraphs if turn.speaker in titles)
    text, answer = record.text("question").strip(), record.text("answer")
    question = Question(str(number), text, answer, evidence=evidence)
    return Episode(str(number), tuple(paragraphs), (question,))


def _rows(record: Record, key: str, column: str) -> list[tuple[object, object]]:
    """From a list of [title, value], or from the Hugging Face Hub's object of columns."""
    table = record.get(key, list, dict)
    try:
        rows = zip(table["title"], table[column], strict=True) if isinstance(table, dict) else table
        return [(title, value) for title, value in rows]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{record.place}: {key!r} must be a list of [title, {column}].") from None
