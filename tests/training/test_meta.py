import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.data.examples import recall_quiz
from jaxmem.data.recall import Recall
from tests import tiny
from tests.memory.oracles import FACTS

TINY = Path(__file__).parents[2] / "experiments/meta_tiny.toml"
KEY = jax.random.key(0)


def held_out_loss(model, settings, examples):
    """The trainer's figure, from its exported files and the public functions alone."""
    agent = jaxmem.make_agent("weights", settings)
    decoder, tokenizer = jaxmem.load_model(model), jaxmem.load_tokenizer(model)
    reader, losses = jaxmem.TextAgent.create(agent, decoder, tokenizer, KEY), []
    for example in examples:
        taught, asked = (
            reader.lesson([(pair["question"], pair["answer"]) for pair in example[part]])
            for part in ("taught", "asked")
        )
        memory, _ = jaxmem.write_all(agent.reading.rule, decoder, reader.params.rule, taught)
        losses.append(jaxmem.quiz(decoder, memory.fast_weights, asked).loss)
    return np.mean(losses)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The tiny experiment in two calls, and then moved."""
    out = tmp_path_factory.mktemp("meta") / "run"
    for steps in ("10", "30"):
        small = [f"--set={change}" for change in ("data.held_out_episodes=1", "batch=2")]
        main(["train", str(TINY), "--out", str(out), "--steps", steps, *small])
    return shutil.move(out, out.with_name("moved"))


@pytest.mark.slow
def test_the_tiny_experiment_lowers_the_loss_and_its_rule_loads(run, caplog):
    held_out = [json.loads(line) for line in (run / "held_out.jsonl").read_text().splitlines()]
    assert [line["step"] for line in held_out] == [0, 10, 25, 30]
    assert held_out[-1]["loss"] < held_out[0]["loss"] - 0.5
    settings = jaxmem.override(jaxmem.Settings(), [], run / "settings.toml")
    loss = held_out_loss(run / "toy", settings, [recall_quiz(Recall(16, "tune"), 0, 0)])
    assert loss == pytest.approx(held_out[-1]["loss"], rel=1e-3)
    assert "learned with" not in caplog.text


@pytest.mark.slow
def test_a_rule_file_that_does_not_fit_is_refused_or_warned_of(run, checkpoint, caplog):
    def create(folder, name, *changes):
        agent = jaxmem.make_agent(name, jaxmem.override(jaxmem.Settings(), changes))
        model, tokenizer = jaxmem.load_model(folder), jaxmem.load_tokenizer(folder)
        return jaxmem.TextAgent.create(agent, model, tokenizer, KEY)

    path = run / "rule.safetensors"
    create(run / "toy", "tmem", f"sgd.learned={path}")
    assert "sgd.epochs = 3 and another prompts.recall" in caplog.text
    for folder, name, change, cause in [
        (checkpoint, "tmem", f"sgd.learned={path}", "another model"),
        (run / "toy", "weights", f"gated.learned={path}", "for the rule sgd, not gated"),
        (run / "toy", "tmem", f"sgd.learned={run / 'toy/model.safetensors'}", "not a rule"),
        (run / "toy", "tmem", f"sgd.learned={run / 'absent'}", "no such file"),
    ]:
        with pytest.raises(jaxmem.InputError, match=cause):
            create(folder, name, change)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        ["rule=ridge", "learn.metric_b=1e-3"],
        ["rule=graft", "learn.threshold=0.05"],
        ["gated.step=0.2", "learn.sharpness=0.05"],
    ],
)
def test_a_rule_and_the_model_train_together_on_a_users_file(checkpoint, tmp_path, rule):
    pairs = [{"question": question, "answer": answer} for question, answer in FACTS]
    examples = [
        {"taught": pairs[:4], "asked": pairs[:1]},
        {"taught": pairs[4:], "asked": pairs[4:]},
    ]
    path, out = tmp_path / "quizzes.json", tmp_path / "run"
    path.write_text(json.dumps([examples[0], {"taught": pairs[4:]}]))
    changes = [f"model={checkpoint}", f"data.train={path}", f"data.held_out={path}", "batch=2"]
    changes += ["learn.model=1e-4", "learn.step_size=0.1", *rule, "steps=10"]
    result = jaxmem.train(jaxmem.override(jaxmem.Training(), tiny.SETTINGS + changes), out)
    before, after = (line["loss"] for line in result["held_out"])
    settings = jaxmem.override(jaxmem.Settings(), [], out / "settings.toml")
    assert before > after == pytest.approx(held_out_loss(out / "model", settings, examples), 1e-3)
