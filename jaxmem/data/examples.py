"""Training examples: from users' JSON files, or from the `recall` generator."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxmem.data import clbench, recall
from jaxmem.data.episodes import Turn
from jaxmem.data.files import whole_characters
from jaxmem.data.json_records import Record, read_records
from jaxmem.errors import require

Example = dict[str, list[dict[str, str]]]
"""Named lists of flat records: `taught` and `asked` pairs, `messages`, or `replies`."""

_ROLES = ("system", "user", "assistant")


def _pair(record: Record) -> dict[str, str]:
    return {key: whole_characters(record.text(key)).strip() for key in ("question", "answer")}


def pairs_of(records: Iterable[dict[str, str]]) -> list[tuple[str, str]]:
    return [(record["question"], record["answer"]) for record in records]


def _records(path: Path, layout: str) -> list[Record]:
    records = [Record(fields, place, layout) for place, fields in read_records(path)]
    require(bool(records), f"{path} holds no examples.")
    return records


def read_quizzes(path: Path) -> list[Example]:
    """Each example has pairs to write and pairs to ask, which by default are the same."""

    def pairs(record: Record, key: str) -> list[dict[str, str]]:
        found = [_pair(child) for child in record.children(key)]
        require(bool(found), f"{record.place}: {key!r} is empty.")
        return found

    layout = '{"taught": [{"question", "answer"}, ...], "asked": [...]}'
    return [
        {
            "taught": pairs(r, "taught"),
            "asked": pairs(r, "asked" if "asked" in r.fields else "taught"),
        }
        for r in _records(path, layout)
    ]


def read_conversations(
    path: Path, may_use_clbench: bool = False, side: str = "assistant"
) -> list[Example]:
    """Each example is a list of messages, or a pair, which counts as two."""

    def message(record: Record) -> dict[str, str]:
        role = record.text("role").strip().lower()
        require(role in _ROLES, f"{record.place}: the role must be one of {', '.join(_ROLES)}.")
        content = str(record.get("content", str, int, float))
        return {"role": role, "content": whole_characters(content)}

    def messages(record: Record) -> list[dict[str, str]]:
        require(
            may_use_clbench or not clbench.is_clbench(record.fields),
            f"{record.place}: {clbench.LICENCE} {clbench.PERMISSION}",
        )
        if "messages" not in record.fields:
            texts = zip(_ROLES[1:], _pair(record).values(), strict=True)
            return [{"role": role, "content": text} for role, text in texts]
        found = [message(child) for child in record.children("messages")]
        replies = any(m["role"] == side for m in found)
        require(replies, f"{record.place}: there is no {side} message to learn from.")
        return found

    layout = '{"messages": [{"role", "content"}, ...]} or {"question", "answer"}'
    return [{"messages": messages(record)} for record in _records(path, layout)]


def recall_quiz(
    settings: recall.Recall, seed: int, number: int, relations: Sequence[recall.Relation] = ()
) -> Example:
    """An episode's pairs, then its reworded and corrected questions."""
    episode = recall.recall_episode(settings, seed, number, relations)
    asked = [q for q in episode.questions if q.category in (recall.REWORDED, recall.CORRECTED)]
    taught = [turn.pair for turn in episode.turns if turn.pair]
    return {
        "taught": [{"question": question, "answer": answer} for question, answer in taught],
        "asked": [{"question": q.text, "answer": q.answer} for q in asked],
    }


def scored_reply(context: str, reply: str, labels: list[float]) -> dict[str, str]:
    texts = {"context": whole_characters(context), "reply": whole_characters(reply)}
    return texts | {"labels": json.dumps(labels)}


def read_rankings(path: Path) -> list[Example]:
    """Each example is replies to one question: best first, or with `scores`."""

    def example(record: Record) -> Example:
        replies = record.texts("replies")
        scores = [-float(place) for place in range(len(replies))]
        if record.fields.get("scores") is not None:
            given = (record._replace(fields={"scores": x}) for x in record.get("scores", list))
            scores = [one.number("scores", -1e9, 1e9) for one in given]
        require(len(scores) == len(replies), f"{record.place}: give one score for each reply.")
        require(len(set(scores)) > 1, f"{record.place}: no reply is better than another.")
        question = record.text("question")
        return {
            "replies": [
                scored_reply(question, r, [s]) for r, s in zip(replies, scores, strict=True)
            ]
        }

    return list(map(example, _records(path, '{"question", "replies": [best, ..., worst]}')))


def read_rated_turns(
    path: Path, rubrics: Iterable[str]
) -> list[tuple[str, list[Turn], str, list[float]]]:
    """A user's profile, the turns before theirs, that turn, and its score on each rubric."""

    def rated(record: Record) -> tuple[str, list[Turn], str, list[float]]:
        messages = record.children("messages")
        turns = [Turn(m.text("content"), m.text("role").strip().lower()) for m in messages]
        require(
            bool(turns) and turns[-1].speaker == "user",
            f"{record.place}: the last message is the one that is rated, and must be the user's.",
        )
        profile = "\n".join(turn.text for turn in turns if turn.speaker == "system")
        scores = [record.child("scores").number(name, 0, 1) for name in rubrics]
        return profile, [t for t in turns[:-1] if t.speaker != "system"], turns[-1].text, scores

    layout = '{"messages": [...], "scores": {"human", "persona", "coherence"}}'
    return list(map(rated, _records(path, layout)))
