"""The manual's rule, by name from a module in the working directory."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.data.code import code_digest
from jaxmem.settings import describe, to_toml
from jaxmem.training.folder import claim
from jaxmem.training.sweep import over_seeds
from tests import tiny
from tests.helpers import assert_close
from tests.memory.oracles import FACTS
from tests.own_rule import SOURCE
from tests.training.test_meta import held_out_loss

RULE = "rule=mine:Momentum"
PAIRS = [{"question": question, "answer": answer} for question, answer in FACTS[:4]]


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine.py").write_text(SOURCE)
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def meta(checkpoint):
    Path("tasks.json").write_text(json.dumps([{"taught": PAIRS}]))
    changes = [f"model={checkpoint}", "data.train=tasks.json", "data.held_out=tasks.json"]
    changes += [RULE, "learn.rule=0.05", "batch=1", "steps=6", "custom.steps=2"]
    config = jaxmem.override(jaxmem.Training(), tiny.SETTINGS + changes)
    Path("meta.toml").write_text(to_toml(config))
    return config


def test_its_fields_are_settings_in_any_order():
    settings = jaxmem.override(jaxmem.Settings(), ["custom.decay=0.5", RULE])
    assert jaxmem.make_agent("hybrid", settings).reading.rule == sys.modules["mine"].Momentum(
        decay=0.5
    )
    assert jaxmem.override(settings, ["custom.rank=2"]).custom.decay == 0.5
    assert jaxmem.override(settings, ["rule=gated"]) == jaxmem.Settings()
    for changes, cause in [
        (["rule=Momentum"], "module:Name"),
        (["rule=mine:Absent"], "Cannot import"),
        (["rule=mine:MomentumParams"], "frozen dataclass"),
        (["rule=jaxmem:Unrolling"], "no method prepare"),
        ([RULE, "custom.decy=1"], "custom.decay"),
        ([RULE, "custom.rank=x"], "whole number"),
    ]:
        with pytest.raises(jaxmem.InputError, match=cause):
            jaxmem.override(jaxmem.Settings(), changes)


def begin(config):
    with claim(Path("run"), config):
        Path("run/checkpoints/1").mkdir(exist_ok=True)


def test_a_run_does_not_resume_under_other_code_unless_it_failed(meta):
    begin(meta)
    Path("mine.py").write_text(SOURCE.replace("decay * velocity", "decay**2 * velocity"))
    with pytest.raises(jaxmem.InputError, match="the code of its rule differs"):
        begin(meta)
    Path("mine.py").write_text(SOURCE)
    with pytest.raises(ZeroDivisionError), claim(Path("run"), meta):
        raise ZeroDivisionError
    Path("mine.py").write_text(SOURCE.replace("decay * velocity", "decay**2 * velocity"))
    begin(meta)


def test_rewards_of_one_name_are_told_apart():
    def shorter_than(limit):
        return lambda reply, question: len(reply) < limit

    def config(reward):
        return replace(
            usual := jaxmem.Training(model="toy"), grpo=replace(usual.grpo, reward=reward)
        )

    begin(config(shorter_than(5)))
    begin(config(shorter_than(5)))
    for other in (shorter_than(6), lambda reply, question: 1.0):
        with pytest.raises(jaxmem.InputError, match=r"the code of its grpo\.reward differs"):
            begin(config(other))
    assert code_digest(partial(round, ndigits=1)) != code_digest(partial(round, ndigits=2))


def test_an_agent_is_described_by_the_contents_of_its_learned_file():
    agent = jaxmem.make_agent("tmem", jaxmem.override(jaxmem.Settings(), ["sgd.learned=file"]))
    Path("file").write_text("one")
    before = describe(agent)
    Path("file").write_text("two")
    assert describe(agent) != before


def test_the_interval_over_seeds_is_students():
    # With two degrees of freedom, t is 4.3027.
    assert over_seeds([1, 2, 3])["interval"] == pytest.approx([-0.4841, 4.4841], abs=1e-4)
    assert over_seeds([1]) == {"mean": 1, "interval": None}
    assert over_seeds([1, np.nan]) == {"mean": None, "interval": None}


@pytest.mark.slow
def test_it_trains_resumes_and_is_evaluated(meta, checkpoint):
    for steps in ("3", "6"):
        main(["train", "meta.toml", "--rule", "mine:Momentum", "--out", "run", "--steps", steps])
    lines = Path("run/held_out.jsonl").read_text().splitlines()
    before, _, after = (json.loads(line)["loss"] for line in lines)
    settings = jaxmem.override(jaxmem.Settings(), [], "run/settings.toml")
    loss = held_out_loss(checkpoint, settings, [{"taught": PAIRS, "asked": PAIRS}])
    assert before > after == pytest.approx(loss, rel=1e-3)

    arguments = ["--config", "run/settings.toml", "--agents", "weights", "--out", "eval"]
    main(["eval", "recall", "--model", str(checkpoint), "--set", "recall.facts=16", *arguments])
    results = json.loads(Path("eval/results.json").read_text())
    assert not results["failures"] and results["config"]["custom.learned"].startswith("sha256:")


@pytest.mark.slow
def test_a_sweep_ends_in_a_table_of_its_runs(meta, capsys):
    with pytest.raises(jaxmem.InputError, match=r"custom\.rate must be"):
        jaxmem.sweep(meta, "out", {"custom.rate": [0.1, "fast"]})
    assert not Path("out").exists()
    over = ["--over", "custom.rate", "0.1", "1", "--seeds", "0", "1"]
    main(["sweep", "meta.toml", *over, "--out", "out", "--set", "steps=1"])

    def last(rate, seed):
        path = Path(f"out/custom.rate={rate}/seed={seed}/held_out.jsonl")
        return json.loads(path.read_text().splitlines()[-1])["loss"]

    low, high = (np.array([last(rate, seed) for seed in (0, 1)]) for rate in (0.1, 1))
    _, row = json.loads(Path("out/sweep.json").read_text())["rows"]
    assert row["each"] == high.tolist() and high[0] != high[1]
    assert row["over_first"]["mean"] == pytest.approx((high - low).mean())
    assert f"{high.mean():.3f}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_stored_memory_keeps_its_state_and_runs_it_only_when_named(checkpoint, capsys):
    for number, pair in enumerate(PAIRS[:2]):
        Path(f"{number}.jsonl").write_text(json.dumps(pair))
        model = ["--model", str(checkpoint)]
        main(["learn", f"{number}.jsonl", "--memory", "m", "--rule", "mine:Momentum", *model])
    saved = jaxmem.Memory.open("m", settings=[RULE]).replier.state()
    for path in Path("m").rglob("*.safetensors"):
        path.unlink()
    assert_close(saved, jaxmem.Memory.open("m", settings=[RULE]).replier.state())
    assert np.abs(saved.rule_state[0]).max() > 0

    del sys.modules["mine"]
    with pytest.raises(jaxmem.InputError, match=f"give the setting {RULE}"):
        jaxmem.Memory.open("m")
    assert "mine" not in sys.modules
    main(["rewrite", "--memory", "m", "--rule", "sgd", "--set", RULE])
    assert jaxmem.Memory.open("m").show()["rule"] == "sgd"


@pytest.mark.peers
def test_metrics_reach_weights_and_biases(configured, monkeypatch, tmp_path):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    judge = "judge.model=unused", "judge.url=http://127.0.0.1/secret"
    jaxmem.train(configured("wandb=bees", *judge), "run", steps=1)
    wandb.teardown()
    [sent] = (path.read_bytes() for path in Path("run/wandb").glob("offline-*/*.wandb"))
    [line] = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert b"metrics/loss" in sent and b"held_out/loss" in sent and b"secret" not in sent
    assert repr(line["loss"]).encode() in sent
