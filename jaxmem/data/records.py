"""Documents, messages and pairs, and the many layouts in which JSON holds them."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from jaxmem.data.chat_exports import exported_messages
from jaxmem.data.clbench import LICENCE, is_clbench
from jaxmem.errors import InputError, require

QUESTION_NAMES = ("question", "questions", "q", "instruction", "prompt")
ANSWER_NAMES = ("answer", "answers", "a", "output", "response", "completion")
_ROLE_NAMES = ("role", "from", "speaker", "sender", "author")
_CONTENT_NAMES = ("content", "value", "text", "parts", "message")
TIME_NAMES = ("time", "timestamp", "created_at", "date")
_LIST_NAMES = ("messages", "conversations", "conversation", "chat", "history", "pairs", "data")
_WRAPPING = {"type", "content_type", "role", "annotations", "tool_use_id", "answer_start"}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call", "tool_calls", "tool_use"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_RESULT = re.compile(r"(?:\w*(?:tool|function)[_ -]?(?:result|response|output)|\w+_call_output)s?")
_WRAPPED_RESULT = re.compile(r"\s*(?:<(?:tool|function)_(?:response|result)s?>|FUNCTION RESPONSE:)")
_THINKING = ("thinking", "redacted_thinking", "reasoning", "token_budget")


class Document(NamedTuple):
    """The text of a document, as Markdown."""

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


class DetailedPair(NamedTuple):
    """A pair that came with a date, or with other columns."""

    question: str
    answer: str
    time: str
    details: str


class Attachment(NamedTuple):
    """The text of a file that was sent with a message."""

    text: str
    name: str
    time: str


class TableRow(NamedTuple):
    """A row of an ordinary table, with each cell after its column's name."""

    text: str


UserRecord = Document | Message | Attachment | TableRow | Pair | DetailedPair


def text_of(record: UserRecord) -> str:
    if isinstance(record, Pair | DetailedPair):
        return f"{record.question} {record.answer}"
    return record.content if isinstance(record, Message) else record.text


def plain_name(name: object) -> str:
    """A key or a column's title, without its case, padding or final colon."""
    return str(name).strip().removesuffix(":").strip().casefold()


def find_records(value: Any, place: str) -> Iterator[UserRecord]:
    """Every message and pair in a JSON value, in order. Anything else in their place is refused."""
    if isinstance(value, list | tuple):
        for number, child in enumerate(value, 1):
            yield from find_records(child, f"{place}, record {number}")
        return
    require(isinstance(value, Mapping), f"{place}: expected a message or a pair, as an object.")
    require(not is_clbench(value), f"{place}: {LICENCE} A memory cannot learn it.")
    if (messages := exported_messages(value)) is not None:
        yield from find_records(messages, place)
        return
    fields = _with_role({plain_name(key): child for key, child in value.items()})
    require(
        len({*map(plain_name, value)}) == len(value),
        f"{place}: two keys differ only in case or spacing.",
    )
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
        yield from [make_pair(fields, place)] if is_pair else _messages(fields, place)
        for key in others:  # such as replies
            yield from find_records(fields[key], f"{place}, {key}")
    elif not lists and not any(fields.get(key, 0) in ([], None) for key in _LIST_NAMES):
        raise InputError(
            f"{place}: expected role and content, or question and answer, "
            f"but found {listed(value) or 'no keys'}."
        )


def _with_role(fields: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's Responses API, a call, its output and the reasoning are items with no role."""
    kind = "" if {*_ROLE_NAMES} & fields.keys() else str(fields.get("type"))
    if _RESULT.fullmatch(kind):
        return {"role": "tool", "content": fields.get("output") or fields.get("content")}
    if kind.endswith("_call") or kind in _THINKING:
        return {"role": "assistant", "content": [fields]}
    return fields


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


def make_pair(fields: Mapping[str, Any], place: str, details: str = "") -> Pair | DetailedPair:
    question = _text(_first(fields, QUESTION_NAMES)).strip()
    choices = {"a", "b"} <= fields.keys()
    names = [name for name in ANSWER_NAMES if not (choices and name == "a")]
    answer = _text(_first(fields, names), ", ").strip()
    require(bool(question), f"{place}: there is no question.")
    require(bool(answer), f"{place}: there is no answer{'. A and B look like choices' * choices}.")
    if "instruction" in fields:  # Alpaca's `input` is what the instruction is about
        question = f"{question}\n\n{_text(fields.get('input'))}".strip()
    time = _text(_first(fields, TIME_NAMES)).strip()
    return (
        DetailedPair(question, answer, time, details) if time or details else Pair(question, answer)
    )


def _kind(part: Any) -> str:
    """Of a message's part. Gemini's and Bedrock's have no type, and are named by their one key."""
    return plain_name(part.get("type") or next(iter(part), "")) if isinstance(part, Mapping) else ""


def _is_result(part: Any) -> bool:
    return bool(_RESULT.fullmatch(_kind(part)) or _WRAPPED_RESULT.match(_text(part)))


def _messages(fields: Mapping[str, Any], place: str) -> Iterator[Message | Attachment]:
    """A message and its attachments. Tools' results in it become messages of the role `tool`."""
    speaker = _first(fields, _ROLE_NAMES)
    require(isinstance(speaker, str), f"{place}: the role must be text, such as user.")
    role = "tool" if _RESULT.fullmatch(plain_name(speaker)) else _ROLES.get(plain_name(speaker))
    name = _text(fields.get("name")) or ("" if role else speaker)  # any other role is a person
    time, id_ = _text(_first(fields, TIME_NAMES)).strip(), _text(fields.get("id")).strip()
    said = (fields.get(key) for key in (*_CONTENT_NAMES, "tool_calls", "function_call"))
    content = next((value for value in said if _text(value).strip()), "")
    runs = groupby(content if isinstance(content, list) else [content], _is_result)
    for number, (is_result, run) in enumerate(runs, 1):
        own = f"{id_}~{number}" if id_ and number > 1 else id_
        if is_result:
            results = [x.get("content", x) if isinstance(x, Mapping) else x for x in run]
            yield Message("tool", _text(results), name.strip() * (role == "tool"), time, own)
        else:
            yield Message(role or "user", _text(list(run)), name.strip(), time, own)
    for file in fields["attachments"] if isinstance(fields.get("attachments"), list) else ():
        if isinstance(file, Mapping) and (text := _text(file.get("extracted_content"))).strip():
            yield Attachment(text, _text(file.get("file_name")), time)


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
        kind = str(fields.get("type") or fields.get("content_type"))
        inner = fields.keys() - _WRAPPING
        if kind in _THINKING:
            return ""
        if inner & {*_CONTENT_NAMES} and (
            len(inner) == 1 or kind.endswith(("text", "transcription"))
        ):
            return _text(_first(fields, _CONTENT_NAMES), separator)
        if {*re.split(r"[\W_]", kind)} & {"image", "audio", "video", "file"}:
            return "\n".join(filter(None, (f"[{kind}]", _text(_first(fields, _CONTENT_NAMES)))))
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)
