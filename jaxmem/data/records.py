"""Documents, messages and pairs, and the many layouts in which JSON holds them."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxmem.data.clbench import LICENCE, is_clbench
from jaxmem.errors import InputError, require

QUESTION_NAMES = ("question", "questions", "q", "instruction", "prompt")
ANSWER_NAMES = ("answer", "answers", "a", "output", "response", "completion")
_ROLE_NAMES = ("role", "from", "speaker", "sender", "author")
_CONTENT_NAMES = ("content", "value", "text", "parts", "message")
_TIME_NAMES = ("time", "timestamp", "created_at", "date")
_LIST_NAMES = ("messages", "conversations", "conversation", "chat", "history", "pairs", "data")
_WRAPPING = {"type", "content_type", "role", "annotations", "tool_use_id", "answer_start"}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


class Document(NamedTuple):
    """The text of a plain or Markdown file."""

    text: str


class Message(NamedTuple):
    """One message of a chat."""

    role: str
    """system, user, assistant or tool."""
    content: str
    name: str = ""
    time: str = ""
    id: str = ""


class Pair(NamedTuple):
    """A question and its answer, which are written without extraction."""

    question: str
    answer: str


UserRecord = Document | Message | Pair


def plain_name(name: object) -> str:
    """A key or a column's title, without its case, padding or final colon."""
    return str(name).strip().removesuffix(":").strip().casefold()


def find_records(value: Any, place: str) -> Iterator[Message | Pair]:
    """Every message and pair in a JSON value, in order. Anything else in their place is refused."""
    if isinstance(value, list | tuple):
        for number, child in enumerate(value, 1):
            yield from find_records(child, f"{place}, record {number}")
        return
    require(isinstance(value, Mapping), f"{place}: expected a message or a pair, as an object.")
    require(not is_clbench(value), f"{place}: {LICENCE} A memory cannot learn it.")
    fields = {plain_name(key): child for key, child in value.items()}
    require(len(fields) == len(value), f"{place}: two keys differ only in case or spacing.")
    lists = [key for key in fields if key in _LIST_NAMES and _holds_objects(fields[key])]
    is_pair, is_message = names_a_pair(fields), _names_a_message(fields)
    own = {*QUESTION_NAMES, *ANSWER_NAMES, *_CONTENT_NAMES} if is_pair or is_message else set()
    others = [key for key in fields if key not in {*lists, *own} and _holds_records(fields[key])]
    if not (is_pair or is_message):
        lists, others = [key for key in fields if key in lists + others], []
        nested = [key for key in fields if _holds_objects(fields[key])]
        lists = lists or nested * (len(nested) == 1)  # so that the error names the record in it

    if lists and (system := _text(fields.get("system"))).strip():
        yield Message("system", system)
    for key in lists:
        yield from find_records(fields[key], f"{place}, {key}")
    if is_pair or is_message:
        yield make_pair(fields, place) if is_pair else _message(fields, place)
        for key in others:  # such as replies
            yield from find_records(fields[key], f"{place}, {key}")
    elif not lists and not any(fields.get(key) == [] for key in _LIST_NAMES):
        raise InputError(
            f"{place}: expected role and content, or question and answer, "
            f"but found {listed(value) or 'no keys'}."
        )


def names_a_pair(names: Collection[str]) -> bool:
    return all({*names} & {*wanted} for wanted in (QUESTION_NAMES, ANSWER_NAMES))


def _names_a_message(names: Collection[str]) -> bool:
    return all({*names} & {*wanted} for wanted in (_ROLE_NAMES, (*_CONTENT_NAMES, "tool_calls")))


def _holds_records(value: Any) -> bool:
    def has_one(child: Any) -> bool:
        if not isinstance(child, Mapping):
            return _holds_records(child)
        names = list(map(plain_name, child))
        return (
            names_a_pair(names)
            or _names_a_message(names)
            or any(map(_holds_records, child.values()))
        )

    return isinstance(value, list) and any(map(has_one, value))


def listed(names: Iterable[object]) -> str:
    text = ", ".join(filter(None, map(str, names)))
    return text if len(text) <= 200 else text[:200] + "..."


def make_pair(fields: Mapping[str, Any], place: str) -> Pair:
    question = _text(_first(fields, QUESTION_NAMES)).strip()
    choices = {"a", "b"} <= fields.keys()
    names = [name for name in ANSWER_NAMES if not (choices and name == "a")]
    answer = _text(_first(fields, names), ", ").strip()
    require(bool(question), f"{place}: there is no question.")
    require(bool(answer), f"{place}: there is no answer{'. A and B look like choices' * choices}.")
    if "instruction" in fields:  # Alpaca's `input` is what the instruction is about
        question = f"{question}\n\n{_text(fields.get('input'))}".strip()
    return Pair(question, answer)


def _message(fields: Mapping[str, Any], place: str) -> Message:
    speaker = _first(fields, _ROLE_NAMES)
    require(isinstance(speaker, str), f"{place}: the role must be text, such as user.")
    role = _ROLES.get(plain_name(speaker))
    name = _text(fields.get("name")) or ("" if role else speaker)  # any other role is a person
    content = _text(_first(fields, (*_CONTENT_NAMES, "tool_calls", "function_call")))
    time, id_ = _text(_first(fields, _TIME_NAMES)), _text(fields.get("id"))
    return Message(role or "user", content, name.strip(), time.strip(), id_.strip())


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(child, Mapping | list) for child in value)


def _first(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)


def _text(value: Any, separator: str = "\n") -> str:
    """All the text in a value. A part that has none, such as an image, leaves its type."""
    if isinstance(value, list | tuple):
        return separator.join(filter(None, (_text(part, separator) for part in value)))
    if isinstance(value, Mapping):
        fields = {plain_name(key): child for key, child in value.items()}
        kind, inner = str(fields.get("type")), fields.keys() - _WRAPPING
        if inner & {*_CONTENT_NAMES} and (len(inner) == 1 or kind.endswith("text")):
            return _text(_first(fields, _CONTENT_NAMES), separator)
        if {*re.split(r"[\W_]", kind)} & {"image", "audio", "video", "file"}:
            return "\n".join(filter(None, (f"[{kind}]", _text(_first(fields, _CONTENT_NAMES)))))
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)
