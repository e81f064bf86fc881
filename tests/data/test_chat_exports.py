"""The chats are model-written, in the layouts of the programs that export them."""

import json

import pytest

import jaxmem


@pytest.fixture
def read(tmp_path):
    def read(value):
        (tmp_path / "a.json").write_text(json.dumps(value))
        return [record[:2] for record in jaxmem.read_file(tmp_path / "a.json")]

    return read


def test_chatgpt_gives_the_active_branch(read):
    def node(parent, role, **content):
        return {"parent": parent, "message": {"author": {"role": role}, "content": content}}

    image = {"content_type": "image_asset_pointer", "asset_pointer": "file-1"}
    mapping = {
        "root": {"parent": None, "message": None},
        "blank": node("root", "system", content_type="text", parts=[""]),
        "new": node("blank", "user", content_type="multimodal_text", parts=[image, "Rostock"]),
        "thought": node("new", "assistant", content_type="thoughts", thoughts=[{"content": "Hm"}]),
        "ran": node("thought", "tool", content_type="execution_output", text="42"),
        "old": node("blank", "user", content_type="text", parts=["Kiel"]),
    }
    empty = [{"title": "New", "mapping": x, "current_node": None} for x in ({}, None)]
    assert read([*empty, {"title": "Ferry", "mapping": mapping, "current_node": "ran"}]) == [
        ("user", "[image_asset_pointer]\nRostock"),
        ("tool", "42"),
    ]


def test_claude_gives_text_attachments_and_tools(read):
    lease = {"file_name": "lease.txt", "extracted_content": "Rent is 640."}
    parts = [
        {"type": "thinking", "thinking": "Hm"},
        {"type": "text", "text": "Looking.", "citations": []},
        {"type": "tool_result", "name": "search", "content": [{"type": "text", "text": "I am"}]},
    ]
    messages = [
        {"uuid": "1", "sender": "human", "text": "See this", "content": [], "attachments": [lease]},
        {"uuid": "2", "sender": "assistant", "text": "", "content": parts, "files": []},
    ]
    assert read(
        [{"name": "", "chat_messages": []}, {"name": "Flat", "chat_messages": messages}]
    ) == [
        ("user", "See this"),
        ("Rent is 640.", "lease.txt"),
        ("assistant", "Looking."),
        ("tool", "I am"),
    ]


def test_open_webui_gives_the_active_branch_once(read):
    upload = {"name": "a.txt", "file": {"data": {"content": "Gate 9"}}}
    nodes = {
        "a": {"parentId": None, "role": "user", "content": "Hi", "files": [upload]},
        "b": {"parentId": "a", "role": "assistant", "content": "Kept"},
        "c": {"parentId": "a", "role": "assistant", "content": "Retried"},
    }
    chat = {"history": {"messages": nodes, "currentId": "b"}, "messages": [nodes["a"], nodes["b"]]}
    empty = {"chat": {"history": {"messages": {}, "currentId": None}, "messages": []}}
    assert read([empty, {"chat": chat}]) == [
        ("user", "Hi"),
        ("Gate 9", "a.txt"),
        ("assistant", "Kept"),
    ]


@pytest.mark.parametrize(
    ("message", "role"),
    [
        ({"role": "tool", "tool_call_id": "1", "content": "dentist"}, "tool"),
        ({"type": "function_call_output", "call_id": "1", "output": "dentist"}, "tool"),
        ({"type": "function_call", "name": "find", "arguments": "dentist"}, "assistant"),
        ({"role": "user", "content": [{"type": "tool_result", "content": "dentist"}]}, "tool"),
        ({"role": "user", "parts": [{"functionResponse": {"response": "dentist"}}]}, "tool"),
        ({"from": "function_call", "value": "dentist"}, "assistant"),
        ({"from": "function_response", "value": "dentist"}, "tool"),
        ({"from": "observation", "value": "dentist"}, "tool"),
        ({"from": "human", "value": "<tool_response>dentist</tool_response>"}, "tool"),
    ],
)
def test_tools_are_never_the_user(message, role, read):
    [(found, text)] = read([message])
    assert found == role and "dentist" in text
