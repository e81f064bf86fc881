import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.data.endpoint import Endpoint
from jaxmem.data.episodes import Question
from jaxmem.data.hub import checkpoint_folder
from jaxmem.evaluation.benchmarks import find_benchmark
from jaxmem.evaluation.judge import Judge, longmemeval_checks
from jaxmem.evaluation.local_judge import LocalJudge
from jaxmem.training.rewards import find_reward
from tests import samples, tiny
from tests.samples import write_lines

JSON = {"Content-Type": "application/json"}


def said(text, finish_reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return 200, JSON, json.dumps({"choices": [choice]}).encode()


def refused(status, **error):
    return status, JSON, json.dumps({"error": error}).encode()


@pytest.fixture
def judge(serve, tmp_path):
    """A judge whose server gives these replies in turn, and the requests that it got."""

    def build(*replies, **settings):
        left, requests = list(replies), []

        def reply(request):
            requests.append((request.path, request.headers, json.loads(request.body)))
            return left.pop(0)() if callable(left[0]) else left.pop(0)

        return Judge(Endpoint("m", f"{serve(reply)}/v1", **settings), tmp_path), requests

    return build


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Yes.", 1),
        ("**No**, not yes", 0),
        ("<think>No, wait.</think>\nyes", 1),
        ("It names no pet. Verdict: Yes", 1),
        ("Nothing is missing, so I would not say no", None),
        ("No errors found. Yes", 1),
        ("Yes or no: no", 0),
        ("The answer is yes.", 1),
        ("Answer: Yes. It matches.", 1),
        ("Yes. On second thoughts: no.", None),
        ("<think>yes", None),
        (None, None),
    ],
)
def test_a_verdict_is_read_and_never_guessed(judge, reply, expected):
    ask, _ = judge(said(reply), retries=0)
    assert ask(["?"]) == expected


def test_a_busy_server_is_asked_again_after_the_time_that_it_names(judge, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setenv("JAXMEM_JUDGE_KEY", "secret\n")
    ask, requests = judge(
        (429, {"Retry-After": 7}, b""), (503, {"Retry-After": 9}, b""), said("yes")
    )
    assert (ask(["?"]), ask(["?"]), waits) == (1, 1, [pytest.approx(7, abs=0.5), 9])
    assert [(path, h["Authorization"]) for path, h, _ in requests] == 3 * [
        ("/v1/chat/completions", "Bearer secret")
    ]


def test_a_rate_limit_is_waited_out_for_minutes_but_a_spent_quota_is_not(judge, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    ask, _ = judge(*[refused(429, code="rate_limit_exceeded")] * 20, said("yes"))
    assert ask(["?"]) == 1 and sum(waits) > 120
    ask, _ = judge(*[refused(429, code="rate_limit_exceeded")] * 99)
    assert ask(["?"]) is None
    ask, _ = judge(refused(429, code="insufficient_quota"), retries=0)
    with pytest.raises(jaxmem.InputError, match="quota"):
        ask(["?"])


def test_cut_off_reasoning_is_no_verdict_and_gets_more_room(judge, tmp_path):
    ask, requests = judge(*[said("At first sight: yes", "length")] * 3, said("No."), retries=1)
    assert ask(["?"]) is None and not list(tmp_path.iterdir())
    assert ask(["?"]) == 0
    assert [body["max_completion_tokens"] for *_, body in requests] == [256, 512] * 2


@pytest.mark.parametrize(
    ("parameter", "left"),
    [
        ("temperature", {"max_completion_tokens"}),
        ("max_completion_tokens", {"max_tokens", "temperature"}),
    ],
)
def test_a_parameter_that_the_model_rejects_is_not_sent_again(judge, parameter, left):
    ask, requests = judge(refused(400, param=parameter), said("yes"), said("no"))
    assert (ask(["a"]), ask(["b"])) == (1, 0)
    assert [body.keys() - {"model", "messages"} for *_, body in requests[1:]] == [left] * 2


def test_what_is_set_for_openai_goes_to_no_other_server(judge, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"):
        monkeypatch.setenv(f"OPENAI_{name}", "X-Own: private")
    ask, requests = judge(said("yes"), (307, {"Location": "/elsewhere"}, b""))
    assert ask(["a"]) == 1
    assert "private" not in str(requests[0][1]) and "Authorization" not in requests[0][1]
    with pytest.raises(jaxmem.InputError, match="HTTP 307"):
        ask(["b"])


def test_retries_are_bounded_and_a_dead_judge_is_given_up(judge):
    ask, requests = judge(
        lambda: time.sleep(1) or said("yes"), *[(500, {}, b"")] * 99, retries=1, timeout=0.2
    )
    assert [ask([str(n)]) for n in range(15)] == [None] * 15
    assert len(requests) == 2 * 10


def test_a_refused_key_is_named_but_not_repeated(judge, monkeypatch):
    monkeypatch.setenv("JAXMEM_JUDGE_KEY", "secret")
    ask, _ = judge((401, {}, b"The key secret is wrong."))
    with pytest.raises(jaxmem.InputError, match="The key <key> is wrong"):
        ask(["?"])


def test_each_kind_of_longmemeval_question_has_its_own_instruction():
    questions = [Question("", "{q}", "{a}", category) for category in range(1, 7)]
    questions.append(Question("", "{q}", "{a}", 5, groups=("abstention",)))
    texts = [longmemeval_checks("{gold}", question)[0] for question in questions]
    assert len(set(texts)) == 5 and texts[0] == texts[1] == texts[3]
    assert all("{q}" in text and "{a}" in text and "{gold}" in text for text in texts)


def test_every_rubric_must_be_met_and_failures_are_counted_apart(serve, tmp_path):
    def reply(request):
        text = json.loads(request.body)["messages"][0]["content"]
        return (
            (400, {}, b"")
            if "huge" in text
            else said("no" if "long" in text and "brief" in text else "yes")
        )

    data = write_lines(tmp_path / "c.jsonl", [samples.clbench(name) for name in "abcd"])
    texts = {"a": "6", "b": "6, at long last", "c": "huge", "d": ""}
    path = write_lines(
        tmp_path / "p.jsonl", [{"idx": k, "model_output": v} for k, v in texts.items()]
    )
    settings = [f"judge.url={serve(reply)}", "judge.model=m", "judge.least_agreement=0"]
    result = jaxmem.score("clbench", path, data=data, settings=settings)
    assert result["scores"] == {"a": 1, "b": 0, "c": None, "d": 0}
    assert (result["judged"], result["judge_failures"]) == (pytest.approx(100 / 3), 1)
    assert result["rubrics_met"] == pytest.approx(100 * (1 + 0.5 + 0) / 3)
    with pytest.raises(jaxmem.InputError, match="Name a judge"):
        jaxmem.score("clbench", path, data=data)


def test_a_local_judge_gives_the_likelier_word(checkpoint, model, tokenizer, tmp_path):
    ask, verdicts = Judge(Endpoint(str(checkpoint)), tmp_path), []
    yes, no = ([tokenizer.encode(w)[0] for w in (word, word.title())] for word in ("yes", "no"))
    for letter in "abcdefghijkl":
        before, after = tokenizer.chat([{"role": "user", "content": "@"}]).split("@")
        ids = [
            *tokenizer.encode_markup(before),
            *tokenizer.encode(letter),
            *tokenizer.encode_markup(after),
        ]
        probabilities = np.array(jax.nn.softmax(jaxmem.logits(model, np.array([ids]))[0, -1]))
        verdicts.append(probabilities[yes].sum() > probabilities[no].sum())
        assert ask([letter]) == verdicts[-1]
    assert ask(["word " * 9000]) is None


@pytest.mark.parametrize("model_folder", ["checkpoint", "hybrid"])
def test_a_local_judge_is_unmoved_by_what_it_read_before(model_folder, request):
    name = str(request.getfixturevalue(model_folder))
    texts = ["Ada keeps bees. Is it so?", "Ada keeps bees. Why?", "Ada keeps bees. Why?", "Ada"]
    judge = LocalJudge(name)
    found, fresh = list(map(judge.log_odds, texts)), [LocalJudge(name).log_odds(x) for x in texts]
    assert found == pytest.approx(fresh, abs=1e-4) and len({round(x, 3) for x in fresh}) == 3


def knowing(serve, benchmark, mistakes):
    """Settings for a judge that has the labels of the check, and gets the first few wrong."""
    cases = find_benchmark(benchmark).judge_cases()
    verdicts = {text: good != (n < mistakes) for n, (text, good) in enumerate(cases)}
    assert len(verdicts) == 20 and sum(good for _, good in cases) == 10

    def reply(request):
        text = json.loads(request.body)["messages"][0]["content"]
        return said("yes" if verdicts.get(text, True) else "no")

    return [f"judge.url={serve(reply)}", "judge.model=m"]


@pytest.mark.parametrize("name", ["longmemeval", "clbench", "outbound"])
def test_a_judge_must_get_85_percent_of_the_clear_cases(name, serve):
    def checked(mistakes):
        settings = jaxmem.override(jaxmem.Settings(), knowing(serve, name, mistakes))
        return find_benchmark(name).check_judge(settings)

    assert (checked(0), checked(3)) == (100, 85)
    with pytest.raises(jaxmem.InputError, match="cannot tell good from bad"):
        checked(4)
    mumbling = [f"judge.url={serve(lambda request: said('Hm.'))}", "judge.model=m"]
    with pytest.raises(jaxmem.InputError, match="too few verdicts"):
        find_benchmark(name).check_judge(jaxmem.override(jaxmem.Settings(), mumbling))


def test_a_judge_that_passes_everything_stops_each_kind_of_run(checkpoint, serve, tmp_path):
    url = serve(lambda request: said("yes"))
    lenient, finding = [f"judge.url={url}", "judge.model=m"], "10 of 10 clearly good .* 0 of 10"
    data = write_lines(tmp_path / "own.jsonl", [samples.own("Lima", "Lima")])
    options = {"model": checkpoint, "agents": ["none"]}

    def evaluate(judge):
        settings = [*tiny.SETTINGS, *judge]
        return jaxmem.evaluate("episodes", tmp_path / "a", data=data, settings=settings, **options)

    with pytest.raises(jaxmem.InputError, match=finding):
        evaluate(lenient)
    assert evaluate(knowing(serve, "episodes", 2))["judge_agreement"] == 90
    with pytest.raises(jaxmem.InputError, match=finding):
        jaxmem.score("episodes", tmp_path / "a/predictions.jsonl", data=data, settings=lenient)
    with pytest.raises(jaxmem.InputError, match=finding):  # the simulator, standing in
        simulator = [f"user.url={url}", "user.model=m"]
        jaxmem.evaluate("outbound", tmp_path / "b", settings=simulator, **options)
    config = jaxmem.override(jaxmem.Training(), [*lenient, "grpo.reward=judge"])
    with pytest.raises(jaxmem.InputError, match=finding):
        find_reward(config, find_benchmark("episodes"), tmp_path)


@pytest.mark.peers
def test_a_real_server_gives_verdicts(real_model, tmp_path):
    folder = str(checkpoint_folder(real_model, weights=True))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    # The client's own retries wait for the server to start.
    endpoint = Endpoint(
        folder, f"http://127.0.0.1:{port}/v1", timeout=300, retries=20, max_tokens=48
    )
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            assert "Paris" in endpoint.complete("What is the capital of France?")
            judge = Judge(replace(endpoint, retries=0), tmp_path)
            assert judge(["Is fire hot? (Yes or No)"]) == 1
            assert judge(["Write a poem about the sea."]) is None
        finally:
            server.kill()
