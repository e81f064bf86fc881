"""The conversations that ChatGPT, Claude and Open WebUI export, as lists of plain messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

Fields = Mapping[str, Any]
_UNSAID = ("thoughts", "reasoning_recap", "model_editable_context")
_REASONING = re.compile(r'<details type="reasoning".*?</details>\s*|<think>.*?</think>\s*', re.S)


def _object(value: Any) -> Fields:
    return value if isinstance(value, Mapping) else {}


def _branch(nodes: Fields, last: Any, parent: str) -> list[Fields]:
    """From the root to `last`, or else to the newest node. Edits and retries leave others."""
    branch: dict[str, Fields] = {}
    name = str(last) if str(last) in nodes else next(reversed(list(nodes)), "")
    while name in nodes and name not in branch:
        branch[name] = _object(nodes[name])
        name = str(branch[name].get(parent))
    return list(branch.values())[::-1]


def _chatgpt(conversation: Fields) -> Iterator[Fields]:
    nodes = _branch(_object(conversation["mapping"]), conversation.get("current_node"), "parent")
    for message in filter(None, (_object(node.get("message")) for node in nodes)):
        author, content = _object(message.get("author")), _object(message.get("content"))
        role, kind = author.get("role"), content.get("content_type")
        said = content.get("parts") or content.get("text") or content.get("result")
        if kind == "user_editable_context":  # the custom instructions, in every conversation
            role, said = "system", [content.get("user_profile"), content.get("user_instructions")]
        if kind not in _UNSAID and said and said != [""]:
            time = message.get("create_time") or conversation.get("create_time")
            about = {"name": author.get("name"), "time": time, "id": message.get("id")}
            yield {"role": role, "content": said} | about


def _claude(conversation: Fields) -> Iterator[Fields]:
    messages = list(map(_object, conversation["chat_messages"] or ()))
    if any("parent_message_uuid" in message for message in messages):
        nodes = {str(message.get("uuid")): message for message in messages}
        last = conversation.get("current_leaf_message_uuid")
        messages = _branch(nodes, last, "parent_message_uuid")
    return ({**message, "id": message.get("uuid")} for message in messages)


def _open_webui(history: Fields) -> Iterator[Fields]:
    def attachment(upload: Fields) -> Fields:
        text = _object(_object(upload.get("file")).get("data")).get("content")
        return {"file_name": upload.get("name"), "extracted_content": text}

    for message in _branch(history["messages"], history.get("currentId"), "parentId"):
        kept = {key: message.get(key) for key in ("role", "content", "timestamp", "id")}
        if kept["role"] == "assistant" and isinstance(kept["content"], str):
            kept["content"] = _REASONING.sub("", kept["content"])
        yield kept | {"attachments": [attachment(_object(x)) for x in message.get("files") or ()]}


def exported_messages(value: Fields) -> list[Fields] | None:
    """The branch that the user last saw. None if this is not a conversation of those programs."""
    if "mapping" in value and {"current_node", "title"} & value.keys():
        return list(_chatgpt(value))
    if "chat_messages" in value and isinstance(value["chat_messages"], list | None):
        return list(_claude(value))
    chat = _object(value.get("chat")) or value
    if isinstance(nodes := (history := _object(chat.get("history"))).get("messages"), Mapping):
        return list(_open_webui(history)) if nodes else list(chat.get("messages") or ())
    if chat is not value and isinstance(chat.get("messages", []), list | None):
        return list(chat.get("messages") or ()) if {"messages", "title"} & chat.keys() else None
    return None
