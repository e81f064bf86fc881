"""A real server on loopback, and OpenAI's own client."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import openai
import pytest
import uvicorn

import jaxmem
from jaxmem.sampling.stream import DecodeBatch
from jaxmem.serving import endpoint, new_messages
from tests.store.samples import asked, write_pairs

TITLE = "### Task:\nGenerate a title.\n<chat_history>\nUSER: I keep bees.\n</chat_history>"


def user(text):
    return {"role": "user", "content": text}


def said(memory):
    return [message["content"] for message in memory.show()["messages"]]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def memory(new_memory):
    return new_memory("memory", "answering.batch=4", "answering.context_tokens=400")


@pytest.fixture
def start(memory, monkeypatch):
    monkeypatch.setattr("jaxmem.serving.flushing._QUIET_SECONDS", 1000)
    running = []

    def started(**options):
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(
            uvicorn.Config(jaxmem.chat_app(memory, **options), log_level="critical")
        )
        running.append((server, thread := threading.Thread(target=server.run, args=([listener],))))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        return openai.OpenAI(base_url=url, api_key="right", max_retries=0)

    yield started
    for server, thread in running:
        server.should_exit = True
        thread.join()


def reply(client, messages, model="jaxmem", **options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return client.chat.completions.create(model=model, messages=messages, **options)


def text(*arguments, **options):
    return reply(*arguments, **options).choices[0].message.content


def test_a_reply_is_the_memorys_own_whole_or_streamed(start, memory, files, tokenizer):
    memory.learn(files.pairs)
    client, question = start(), "Who keeps bees?"
    assert [model.id for model in client.models.list()] == ["jaxmem", "jaxmem-weights"]
    assert client.models.retrieve("jaxmem").object == "model"
    assert text(client, question) == memory.generate(question)

    parts = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    whole = reply(client, parts, "jaxmem-weights")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("Ada", "stop")
    sizes = len(asked(tokenizer, question)), len(tokenizer.encode("Ada"))
    assert whole.usage.model_dump(exclude_none=True) == dict(
        zip(
            ["prompt_tokens", "completion_tokens", "total_tokens"],
            [*sizes, sum(sizes)],
            strict=True,
        )
    )
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = reply(client, question, "jaxmem-weights", **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Ada"
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert (last.choices, last.usage) == ([], whole.usage) and len({c.id for c in chunks}) == 1


def test_limits_stop_and_seed(start):
    client, story = start(), "Tell me of the sea."
    for name, count in [("max_tokens", 3), ("max_completion_tokens", 20)]:
        cut = reply(client, story, **{name: count})
        assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (count, "length")
    stop = (whole := cut.choices[0].message.content)[9:13]
    stopped = reply(client, story, max_tokens=100_000, stop=["never said", stop]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole.partition(stop)[0], "stop")
    chunks = reply(client, story, max_tokens=20, stop=stop, stream=True)
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == whole.partition(stop)[0]
    one, same, other, *unseeded = (
        text(client, story, temperature=1.5, seed=x) for x in (1, 1, 2, None, None)
    )
    assert one == same and len({one, other, *unseeded}) == 4


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"model": "gpt"}, 404, "model_not_found"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "system", "content": "Hi."}]}, 400, "from the user"),
        (
            {"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]},
            400,
            "image_url",
        ),
        ({"messages": [user("word " * 900)]}, 400, "context_length_exceeded"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 2}, 400, "unsupported_parameter"),
        ({"user": ""}, 400, "user is empty"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape_and_is_not_stored(
    change, status, cause, start, memory
):
    with pytest.raises(openai.APIStatusError) as caught:
        reply(start(), **{"messages": "I keep bees."} | change)
    assert caught.value.status_code == status and cause in str(caught.value.body)
    assert not said(memory)
    assert set(caught.value.body) == {"message", "type", "param", "code"}


def test_users_are_decoded_together_and_each_has_their_own_facts(
    start, memory, tmp_path, monkeypatch
):
    names = {"../../outside": "Ada", "/tmp": "Cy", "NOOR": "Bo", "noor": "Di"}
    for name, keeper in names.items():
        memory.user(name).learn(write_pairs(tmp_path / "a.csv", {"Who keeps bees?": keeper}))
    sizes, step, submit, jobs = [], DecodeBatch.step, endpoint.DecodeThread.submit, []

    def when_all_have_come(decoder, job):
        jobs.append(job)
        for due in jobs * (len(jobs) == 4):
            submit(decoder, due)

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(
            DecodeBatch, "step", lambda batch: sizes.append(len(batch.rows)) or step(batch)
        )
        patch.setattr(endpoint.DecodeThread, "submit", when_all_have_come)
        client = start()
        replies = pool.map(
            lambda x: text(client, "Who keeps bees?", "jaxmem-weights", user=x), names
        )
        assert list(replies) == list(names.values()) and max(sizes) == 4
    assert text(client, "Who keeps bees?", "jaxmem-weights") not in names.values()
    reply(client, "I am Eve.", extra_headers={"X-OpenWebUI-User-Id": "eve"})
    assert said(memory.user("eve")) == ["I am Eve."] and said(memory) == ["Who keeps bees?"]
    assert {x.name for x in tmp_path.iterdir()} == {"memory", "a.csv"}


def test_each_new_message_is_remembered_once(start, memory, monkeypatch):
    client, chat = start(), [{"role": "system", "content": "Be kind."}]
    for fact in ("I live in Oslo.", "I live in Lima.", "I row."):
        chat.append(user(fact))
        first = text(client, chat)
        assert text(client, chat) == first
        chat.append({"role": "assistant", "content": first})
    reply(client, TITLE)
    assert said(memory) == ["I live in Oslo.", "I live in Lima.", "I row."]
    reply(client, [user("I live in Oslo."), {"role": "assistant", "content": ""}])
    assert said(memory) == ["I live in Lima.", "I row.", "I live in Oslo."]
    memory.forget(*memory.about("Lima"))
    monkeypatch.setattr(new_messages, "RETRY_TIME", timedelta(0))  # as if it were another day
    monkeypatch.setattr("jaxmem.serving.flushing._QUIET_SECONDS", 0)
    reply(client, [*chat, user("I row.")])
    wait_for(lambda: not memory.show()["pending"])
    assert said(memory) == ["I row.", "I live in Oslo.", "I row."]
    assert memory.show()["slots"]["used"]


def status_of(client, headers, body=b"", path="/v1/models"):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request("POST" if "chat" in path else "GET", path, body, headers)
    response = connection.getresponse()
    assert response.status == 200 or json.load(response)["error"]["message"]
    return response.status


def test_who_is_refused(start, memory):
    client, chat = start(), "/v1/chat/completions"
    for headers, status in [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Origin": f"http://127.0.0.1:{client.base_url.port}"}, 200),
        ({"Host": "example.test"}, 403),
        ({"Host": "localhost.example.test"}, 403),
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert status_of(client, headers) == status
    assert status_of(client, {"Content-Length": str(10**9)}, None, chat) == 413
    assert status_of(client, {}, iter([b" " * 500_001] * 2), chat) == 413
    assert [status_of(client, {}, x, chat) for x in (b"{", b"[" * 10**5, b"[]")] == [400] * 3
    assert status_of(client, {}, path="/other") == 404

    with pytest.raises(jaxmem.InputError, match="needs a key"):
        jaxmem.chat_app(memory, host="0.0.0.0")
    client = start(key="right", host="0.0.0.0")  # which still listens on loopback here
    assert status_of(client, {"Host": "example.test", "Authorization": "Bearer right"}) == 200
    assert status_of(client, {}) == 401
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_a_full_queue_is_refused_and_a_failure_ends_only_its_own_request(start, monkeypatch):
    entered, release, add = threading.Event(), threading.Event(), DecodeBatch.add

    def failing(batch, request):
        entered.set(), release.wait()
        monkeypatch.setattr(DecodeBatch, "add", add)
        raise MemoryError

    monkeypatch.setattr(endpoint, "MOST_REQUESTS", 1)
    monkeypatch.setattr(DecodeBatch, "add", failing)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(reply, client := start(), "One.")
        try:
            assert entered.wait(60)
            with pytest.raises(openai.RateLimitError):
                reply(client, "Two.")
        finally:
            release.set()
        assert isinstance(first.exception(), openai.InternalServerError)
    assert text(client.with_options(max_retries=1), "Three.")


@pytest.mark.slow
def test_sigterm_ends_the_reply_in_flight_and_loses_nothing(memory):
    command = [
        sys.executable,
        "-m",
        "jaxmem",
        "serve",
        "--port",
        "0",
        "--memory",
        memory.opened.folder.path,
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="none")
            chunks = reply(client, "I keep bees.", user="noor", max_tokens=100, stream=True)
        finally:
            server.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].choices[0].finish_reason
        assert "Traceback" not in server.communicate()[1]
    assert said(memory.user("noor")) == ["I keep bees."]
