import json

import pytest

import jaxmem
from jaxmem.data.endpoint import Endpoint
from jaxmem.data.progress import silent
from jaxmem.rollout.remote import parse_pairs, remote_pairs
from tests import tiny
from tests.samples import own, write_lines

TEXT = "Noor: My locker is 77-31, in Tallinn."
REPLY = "Sure!\n1. Which locker is Noor's? | 77-31\n- Where does Ada live? | Lima\n"


@pytest.mark.parametrize(
    ("reply", "pairs"),
    [
        (REPLY, [("Which locker is Noor's?", "77-31")]),
        ("| **Where is it?** | in tallinn |", [("Where is it?", "in tallinn")]),
        ("Which locker? | 77", []),
        ("<think>Who? | Noor</think>There is no fact.", []),
    ],
)
def test_only_answers_in_whole_words_of_the_text_are_kept(reply, pairs):
    assert parse_pairs(reply, TEXT) == pairs


def test_a_cut_off_reply_gives_its_whole_lines_but_not_its_reasoning(serve, tmp_path):
    def found(content):
        choice = {"message": {"content": content}, "finish_reason": "length"}
        url = serve(lambda _: (200, {}, json.dumps({"choices": [choice]}).encode()))
        return remote_pairs(Endpoint("m", url, retries=0), [TEXT], 4, tmp_path, silent)

    assert found(f"{REPLY}Where is it? | in") == [[("Which locker is Noor's?", "77-31")]]
    with pytest.raises(jaxmem.InputError, match="cut off"):
        found(f"<think>{REPLY}")


@pytest.fixture
def endpoint(serve):
    seen = []

    def reply(request):
        seen.append((request.headers["Authorization"], json.loads(request.body)))
        message = {"message": {"content": REPLY}, "finish_reason": "stop"}
        return 200, {}, json.dumps({"choices": [message]}).encode()

    return serve(reply), seen


def test_a_memory_learns_an_endpoints_pairs_and_stores_neither_its_address_nor_its_key(
    endpoint, checkpoint, tmp_path, monkeypatch
):
    (url, seen), folder = endpoint, tmp_path / "memory"
    monkeypatch.setenv("JAXMEM_EXTRACTOR_KEY", "sesame")
    settings = [*tiny.memory_settings(), f"extractor.url={url}", "span_tokens=64"]
    memory = jaxmem.Memory.open(folder, checkpoint, settings=settings)
    memory.observe({"role": "user", "name": "Noor", "content": "My locker is 77-31."})
    assert memory.flush() == 1
    [(key, request)] = seen
    assert key == "Bearer sesame" and "77-31" in request["messages"][0]["content"]
    [reply] = jaxmem.Memory.open(folder).ask("Which locker is Noor's?", agent="weights")
    assert reply.answer == "77-31"
    stored = (folder / "memory.db").read_bytes()
    assert b"77-31" in stored and b"sesame" not in stored and url.encode() not in stored


def test_an_evaluation_writes_an_endpoints_pairs(endpoint, checkpoint, tmp_path):
    jaxmem.evaluate(
        "episodes",
        tmp_path / "run",
        data=write_lines(tmp_path / "episodes.jsonl", [own()]),
        model=checkpoint,
        agents=["weights"],
        settings=[*tiny.SETTINGS, f"extractor.url={endpoint[0]}"],
    )
    first = json.loads((tmp_path / "run/predictions.jsonl").read_text().splitlines()[0])
    assert (first["prediction"], first["gate_shut"]) == ("Lima", False)
    assert "LABEL" not in json.dumps(endpoint[1])
