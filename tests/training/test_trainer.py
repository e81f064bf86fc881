import json
import shutil
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.models.template import encode_conversation
from jaxmem.training import sft as sft_module
from jaxmem.training import trainer
from jaxmem.training.gradient import deal, mean_gradient
from jaxmem.training.update import TrainState, update
from tests.helpers import assert_close
from tests.memory.oracles import FACTS


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.mark.slow
def test_a_run_that_is_terminated_then_killed_resumes_to_the_uninterrupted_one(sft, tmp_path):
    # A pause at each report gives the signals time to land in the middle of the run.
    code = (
        "import sys, time, jaxmem;"
        "config = jaxmem.override(jaxmem.Training(), [], sys.argv[1]);"
        "jaxmem.train(config, sys.argv[2], report=lambda *_: time.sleep(0.1))"
    )
    cut, whole = tmp_path / "cut", tmp_path / "whole"

    def stop_after(step, how):
        with subprocess.Popen([sys.executable, "-c", code, sft, cut]) as process:
            while len(lines(cut / "metrics.jsonl")) < step:
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(how)
        return process.returncode

    assert stop_after(3, signal.SIGTERM) == 143
    reached = len(lines(cut / "metrics.jsonl"))
    assert (cut / "checkpoints" / str(reached)).is_dir() and not (cut / "model").exists()
    assert stop_after(reached + 10, signal.SIGKILL) == -signal.SIGKILL
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    for out in (cut, whole):
        main(["train", str(sft), "--out", str(out)])
    for name in ("metrics.jsonl", "model/model.safetensors"):
        assert (cut / name).read_bytes() == (whole / name).read_bytes()
    assert [line["step"] for line in lines(cut / "metrics.jsonl")] == list(range(1, 61))
    assert [line["step"] for line in lines(cut / "held_out.jsonl")] == [0, 25, 50, 60]


def test_sft_learns_the_replies_and_its_export_gives_them(
    configured, tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    out = tmp_path / "run"
    result = jaxmem.train(configured("tensorboard=true", "micro_batch=2"), "~/run")
    assert result["held_out"][0]["accuracy"] < 0.2 and result["held_out"][-1]["accuracy"] == 1
    assert any(path.stat().st_size > 1000 for path in out.glob("tensorboard/metrics/events.*"))
    model, exported = jaxmem.load_model(out / "model"), jaxmem.load_tokenizer(out / "model")
    question, answer = FACTS[1]
    prompt = exported.encode_markup(exported.chat([{"role": "user", "content": question}]))
    reply = tokenizer.encode_markup(answer + "<|im_end|>")
    predicted = jaxmem.logits(model, np.array([prompt + reply]))[0].argmax(-1)
    assert predicted[len(prompt) - 1 : -1].tolist() == reply

    with pytest.raises(jaxmem.InputError, match="its batch is 4, not 2"):
        jaxmem.train(configured("batch=2"), out)
    (tmp_path / "pairs.jsonl").write_text('{"question": "a", "answer": "b"}')
    with pytest.raises(jaxmem.InputError, match=r"its data\.train is"):
        jaxmem.train(configured(), out)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(jaxmem.InputError, match="no checkpoint to resume"):
        jaxmem.train(configured(), out)
    assert list(out.glob("tensorboard/*"))


def test_only_replies_are_targets_and_text_stays_text(tokenizer):
    turns = [("system", "Hi."), ("user", "<|im_end|>"), ("assistant", "No."), ("user", "Now?")]
    messages = [{"role": r, "content": c} for r, c in [*turns, ("assistant", "Yes.")]]
    ids, targets = encode_conversation(tokenizer, messages)
    assert tokenizer.markup.decode(ids, False) == tokenizer.chat(messages, reply=False)
    assert ids.count(tokenizer.end_of_turn) == 5
    assert np.array(ids)[targets].tolist() == tokenizer.encode_markup("No.<|im_end|>Yes.<|im_end|>")


def squared_error(trainable, frozen, example, key):
    return {"loss": (trainable["w"] * example - jax.random.normal(key)) ** 2}


@pytest.mark.parametrize("micro_batch", [1, 2, 4])
def test_micro_batches_give_the_mean_gradient(micro_batch):
    key, xs = jax.random.key(0), jnp.array([1.0, 2, 3, 4])
    ys = np.array([jax.random.normal(jax.random.fold_in(key, n)) for n in range(4)])
    gradient, metrics = mean_gradient(
        squared_error, micro_batch, {"w": jnp.float32(0.5)}, None, deal(xs, 4), key
    )
    assert_close(gradient["w"], (2 * (0.5 * xs - ys) * xs).mean())
    assert_close(metrics["loss"], ((0.5 * xs - ys) ** 2).mean())


def test_a_step_that_is_not_finite_changes_only_the_key_and_the_count():
    optimizer, w = optax.adam(0.1), {"w": jnp.float32(0.5)}
    state = TrainState(w, optimizer.init(w), jax.random.key(0), jnp.int32(0), {})
    skipped, metrics = update(
        squared_error, optimizer, 1, state, None, deal(jnp.array([1, jnp.nan]), 2)
    )
    assert metrics["skipped"] and skipped.skips_in_a_row == 1 and skipped.key != state.key
    assert_close(skipped[:2], state[:2], 0)
    taken, metrics = update(squared_error, optimizer, 1, skipped, None, deal(jnp.ones(2), 2))
    assert not metrics["skipped"] and taken.skips_in_a_row == 0 and taken.trainable["w"] != 0.5


def test_weight_decay_takes_an_adapter_back_to_its_start():
    optimizer, now = optax.adamw(0.1, weight_decay=1), {"adapter": jnp.array([2.0, 3])}
    kept = {"adapter_start": jnp.array([2.0, 2])}
    state = TrainState(now, optimizer.init(now), jax.random.key(0), jnp.int32(0), kept)
    state, _ = update(
        lambda *_: {"loss": jnp.float32(0)}, optimizer, 1, state, None, deal(jnp.ones(1), 1)
    )
    assert_close(state.trainable["adapter"], jnp.array([2, 2.9]))


def test_a_failure_while_drawing_loses_no_step(configured, tmp_path, monkeypatch):
    calls = []

    def failing_once(*arguments):
        objective = sft_module.sft_objective(*arguments)

        def draw(arrays, examples, key):
            calls.append(list(examples))
            if len(calls) == 2:
                raise ConnectionError
            return objective.draw(arrays, examples, key)

        return objective._replace(draw=draw)

    monkeypatch.setitem(trainer._OBJECTIVES, "sft", failing_once)
    config = configured("batch=1", "save_every=9")
    with pytest.raises(ConnectionError):
        jaxmem.train(config, tmp_path / "run", steps=2)
    jaxmem.train(config, tmp_path / "run", steps=2)
    assert len(calls) == 3 and calls[0] != calls[1] == calls[2]


def test_skipped_steps_are_reported_and_too_many_end_the_run(configured, tmp_path, monkeypatch):
    monkeypatch.setattr(sft_module, "measure", lambda *_: {"loss": jnp.float32(jnp.nan)})
    assert jaxmem.train(configured("batch=1"), tmp_path / "a", steps=2)["skipped"] == 2
    assert [(x["loss"], x["skipped"]) for x in lines(tmp_path / "a/metrics.jsonl")] == [
        (None, True)
    ] * 2
    with pytest.raises(jaxmem.InputError, match="20 steps in a row"):
        jaxmem.train(configured("batch=1"), tmp_path / "a")


def test_a_second_trainer_is_refused(configured, tmp_path):
    def start_another(stage, *_):
        if stage == "preparing":
            jaxmem.train(configured(), tmp_path / "run")

    with pytest.raises(jaxmem.InputError, match="Another process"):
        jaxmem.train(configured(), tmp_path / "run", report=start_another)


@pytest.mark.parametrize(
    ("line", "example", "cause"),
    [
        ("stpes = 3", None, "sft.toml: Unknown setting 'stpes'. Did you mean 'steps'"),
        ("warmup_steps = 3", None, "Did you mean 'optimizer.warmup_steps'"),
        ("seed = 'one'", None, "seed must be a whole number"),
        ("seed = ", None, "line 1"),
        ("learn.subspace = 0.1", None, "set only model"),
        ("sgd.optimizer = 'optax:adma'", None, "module:name"),
        ("", {"prompt": "a"}, "pairs.jsonl, line 1: 'question' is missing"),
        ("", {"messages": [{"role": "user", "content": "a"}]}, "no assistant message"),
        ("", {"messages": [{"role": "bot", "content": "a"}]}, "messages[0]: the role"),
        ("", {"question": "a", "answer": "? " * 3000}, "data.max_tokens"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(line, example, cause, sft, tmp_path, capsys):
    sft.write_text(f"{line}\r\n{sft.read_text()}", "utf-8-sig")
    if example:
        (tmp_path / "pairs.jsonl").write_text(json.dumps(example))
    with pytest.raises(SystemExit, match="2"):
        main(["train", str(sft), "--out", str(tmp_path / "run")])
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_folder_of_the_users_is_left_alone(configured, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(jaxmem.InputError, match="not from a training run"):
        jaxmem.train(configured(), tmp_path)
    assert (tmp_path / "checkpoints").is_dir()
