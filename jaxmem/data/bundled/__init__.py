"""Model-written texts, and parameters trained on such texts, that ship in the wheel."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from jaxmem.data.episodes import Episode, Question, Turn
from jaxmem.data.files import read_json_object, read_utf8
from jaxmem.data.json_records import read_records

_FOLDER = Path(__file__).parent
EXTRACTOR = _FOLDER / "extractor.safetensors"
"""The default model's LoRA for extraction, from `experiments/extractor/recipe.toml`."""
READER = _FOLDER / "reader.safetensors"
"""Its LoRA for answering from evidence, from the two recipes in `experiments/reader`."""
RELATED_WORDS = _FOLDER / "related_words.safetensors"
"""Each English stem's nearest in that model's embeddings, from `scripts/make_related_words.py`."""
PERSONAL = _FOLDER / "personal"
GATE = _FOLDER / "gate.safetensors"
"""The default model's calibration of the gated rule, from `scripts/make_gate.py`."""
LEARNED_GATE = _FOLDER / "learned_gate.safetensors"
"""What `experiments/gate/recipe.toml` changes of that, from the same script."""


def calibration_pairs() -> list[tuple[str, str]]:
    """Loads the generic, model-written pairs that write rules are calibrated on.

    `scripts/make_calibration_pairs.py` makes them.

    Returns:
        (question, answer) strings.
    """
    records = read_records(_FOLDER / "calibration_pairs.jsonl")
    return [(record["question"], record["answer"]) for _, record in records]


def reworded_questions() -> list[list[str]]:
    """Questions about chats in two wordings, with no answer."""
    lines = read_utf8(_FOLDER / "reworded_questions.txt").splitlines()
    return [line.split(" | ") for line in lines if not line.startswith("#")]


def rewordings() -> list[tuple[list[str], str]]:
    """Questions in several wordings, each with its answer."""
    lines = read_utf8(_FOLDER / "rewordings.txt").splitlines()
    fields = (line.split(" | ") for line in lines if not line.startswith("#"))
    return [(wordings, answer) for answer, *wordings in fields]


@cache
def general_knowledge(*, held_out: bool) -> list[tuple[str, list[str]]]:
    """Easy questions with the answers that count as right. No setting is chosen on `held_out`."""
    records = read_records(_FOLDER / "general_knowledge.jsonl")
    return [(r["question"], r["answers"]) for _, r in records if r["held_out"] == held_out]


@cache
def recall_material() -> dict[str, Any]:
    return tomllib.loads(read_utf8(_FOLDER / "recall.toml"))


@cache
def chronos_material() -> dict[str, Any]:
    return tomllib.loads(read_utf8(_FOLDER / "chronos.toml"))


def judge_checks(kind: str) -> list[dict[str, Any]]:
    """Model-labelled cases that are clearly `good`, or clearly not."""
    return [x for _, x in read_records(_FOLDER / "judge_checks.jsonl") if x["kind"] == kind]


def scenarios(kind: str) -> Path:
    return _FOLDER / f"{kind}.jsonl"


def demo_episode() -> Episode:
    chat = read_json_object(_FOLDER / "demo.json")
    turns = [Turn(m["content"], m["name"], m["time"]) for m in chat["messages"]]
    questions = [
        Question(f"demo:{index}", q["question"], q["answer"])
        for index, q in enumerate(chat["questions"])
    ]
    return Episode("demo", tuple(turns), tuple(questions))
