import asyncio
import io
import os
import shutil
import sys

import jax
import mcp
import pytest
from starlette.testclient import TestClient

import jaxmem
from jaxmem.cli.main import main
from jaxmem.models.adapter import Adapter
from jaxmem.rollout.adapters import save_adapter
from jaxmem.rollout.reader import DECLINED
from jaxmem.sampling.stream import DecodeRow
from jaxmem.store.texts import ReplyText


def test_a_chat_remembers_across_a_restart_shows_its_sources_and_forgets(
    new_memory, capsys, monkeypatch
):
    def chat(*lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        main(
            ["chat", "--memory", str(memory.opened.folder.path), "--set", "answering.max_tokens=8"]
        )
        return capsys.readouterr()

    memory = new_memory()
    chat("My cat is called Quillon.", "", "My locker is 7731.", "/forget", "word " * 900, "I row.")
    assert [x["content"] for x in memory.show()["messages"]] == [
        "My cat is called Quillon.",
        "I row.",
    ]
    assert memory.show()["slots"]["used"] and not memory.show()["pending"]
    out, errors = chat(
        "Whose cat?", "/sources", "/forget Quillon", "y", "/forget zebra", "/quit", "Unsaid."
    )
    assert out.count("My cat is called Quillon.") == 2 and "Forgot chat#" in out
    assert "Nothing has all" in errors
    assert [x["content"] for x in memory.show()["messages"]] == ["I row.", "Whose cat?"]


def test_a_chat_streams_what_generate_gives_for_its_history(new_memory):
    with jaxmem.Chat(memory := new_memory(), "none") as chat:
        first, pieces = "".join(chat.say("Hello.")), list(chat.say("And then?"))
    history = [("user", "Hello."), ("assistant", first), ("user", "And then?")]
    messages = [{"role": role, "content": text} for role, text in history]
    assert len(pieces) > 1 and "".join(pieces) == memory.generate(messages, agent="none")


async def use_the_tools(server, memory):
    async with mcp.Client(server) as client:

        async def call(name, **arguments):
            result = await client.call_tool(name, arguments)
            return result.content[0].text if result.is_error else result.structured_content

        tools = (await client.list_tools()).tools
        assert {tool.name: tool.input_schema["required"] for tool in tools} == {
            "remember": ["text"], "recall": ["question"], "ask": ["question"], "forget": ["id"],
        }  # fmt: skip
        id_ = (await call("remember", text="My cat is called Quillon."))["id"]
        [found] = (await call("recall", question="Whose cat?"))["evidence"][:1]
        assert found["id"] == id_ and found["text"].endswith("User: My cat is called Quillon.")
        answered = await call("ask", question="Whose cat?")
        assert answered["answer"] and found in answered["evidence"]
        assert "whole source" in await call("forget", id="chat")
        assert "Unknown source or id" in await call("forget", id="absent")
        assert "empty" in await call("remember", text=" ")
        assert len(memory.show()["messages"]) == 1
        assert await call("forget", id=id_) == {"forgotten": id_}
        assert await call("recall", question="Whose cat?") == {"evidence": []}


def test_the_mcp_tools(new_memory):
    asyncio.run(use_the_tools(jaxmem.mcp_server(memory := new_memory()), memory))


@pytest.mark.slow
def test_the_mcp_tools_over_stdio(new_memory):
    arguments = [
        "-m",
        "jaxmem",
        "mcp",
        "--memory",
        str((memory := new_memory()).opened.folder.path),
    ]
    server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    asyncio.run(use_the_tools(server, memory))


@pytest.mark.parametrize(
    ("read", "shown"),
    [
        (" found: Quillon", "Quillon"),
        (" found: Quillon ??", "I'm not sure. The nearest that I have: Quillon"),
        (" unknown", DECLINED),
        ("", DECLINED),
    ],
)
def test_a_readers_reply_is_shown_only_when_it_is_whole(read, shown, tokenizer):
    text, row = ReplyText(tokenizer, reader_tokens=99), DecodeRow(None, tokenizer.encode(read))
    assert text.more(row) == ""
    row.finish = "stop"
    assert text.more(row) == shown


def test_a_question_about_the_user_goes_to_the_reader(new_memory, model, tmp_path):
    factors = Adapter(rank=2, top_layers=1).init(model, jax.random.key(0))
    save_adapter(path := tmp_path / "reader.safetensors", "reader", factors, model)
    memory = new_memory("memory", f"answering.reader={path}")
    with jaxmem.Chat(memory) as chat:
        assert "".join(chat.say("What is a locker code?")) == memory.generate(
            "What is a locker code?"
        )
        assert "".join(chat.say("What is my locker code?")) == DECLINED
    with TestClient(jaxmem.chat_app(memory), "http://localhost") as client:
        messages = [{"role": "user", "content": "What is my locker code?"}]
        asked = {"model": "jaxmem", "messages": messages, "max_tokens": 3, "user": "noor"}
        for _ in range(2):  # a user whose folder was deleted starts anew
            [choice] = client.post("/v1/chat/completions", json=asked).json()["choices"]
            shutil.rmtree(tmp_path / "memory/users")
            assert choice["finish_reason"] == "length"
            assert (
                DECLINED.startswith(choice["message"]["content"]) and choice["message"]["content"]
            )
