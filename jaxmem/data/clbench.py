"""CL-bench (Dou et al., arXiv 2602.03587): tasks whose context must be learned, and rubrics."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmem.data.download import RemoteFile
from jaxmem.data.episodes import Episode, Question, Turn, read_episodes, with_controls
from jaxmem.data.json_records import Record
from jaxmem.errors import require

LICENCE = "CL-bench's licence allows evaluation only, and forbids updating parameters on its data."
PERMISSION = "If you hold permission, say so with --set clbench.permission=true."
_NAME = "CL-bench.jsonl"
_EDGE = 600  # characters


@dataclass(frozen=True)
class ClBench:
    """The settings of the `clbench` benchmark."""

    permission: bool = False
    """You hold permission to update parameters on the data."""

    @property
    def source(self) -> RemoteFile:
        return RemoteFile.on_hub("tencent/CL-bench", _NAME)


def is_clbench(fields: Mapping[str, Any]) -> bool:
    metadata = fields.get("metadata")
    return "rubrics" in fields and isinstance(metadata, Mapping) and "context_category" in metadata


def read_clbench(path: Path) -> list[Episode]:
    """An agent reads all the messages. A `task_id` that repeats gets `#2`, `#3` and so on."""
    seen: Counter[str] = Counter()

    def episode(_: int, record: Record) -> Episode:
        metadata = record.child("metadata")
        seen[name := metadata.text("task_id")] += 1
        name += f"#{seen[name]}" * (seen[name] > 1)
        turns = [
            Turn(m.get("content", str), m.text("role").strip().title())
            for m in record.children("messages")
        ]
        asked = [
            turn.text.strip() for turn in turns if turn.speaker == "User" and turn.text.strip()
        ]
        require(bool(asked), f"{record.place}: there is no message from the user.")
        require(bool(rubrics := record.texts("rubrics")), f"{record.place}: there is no rubric.")
        question = Question(
            name,
            _edges(asked[-1]),
            "",
            groups=tuple(filter(None, [metadata.optional("context_category")])),
            preface=_edges("\n".join(turn.text for turn in turns if turn.speaker == "System")),
            rubrics=tuple(rubrics),
        )
        return Episode(name, tuple(turns), (question,))

    return with_controls(read_episodes(path, _NAME, episode), _same_context)


def _edges(text: str) -> str:
    """The request shares a message with its context, and stands at one end of it or the other."""
    if len(text) <= 2 * _EDGE:
        return text
    return f"{text[:_EDGE].rsplit(' ', 1)[0]} [...] {text[-_EDGE:].split(' ', 1)[-1]}"


def _same_context(episode: Episode, other: Episode) -> bool:
    return episode.turns[:1] == other.turns[:1]
