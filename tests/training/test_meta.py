import json
import shutil
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.batching import take
from jaxmem.cli.main import main
from jaxmem.data.examples import recall_quiz
from jaxmem.data.recall import Recall
from jaxmem.training.base import make_base
from jaxmem.training.meta import meta_objective
from jaxmem.training.splits import load_examples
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


@pytest.fixture
def cached(checkpoint, tmp_path):
    """Two writes of two batches, the last of which is padding."""
    pairs = [{"question": question, "answer": answer} for question, answer in FACTS]
    examples = [{"taught": pairs, "asked": pairs[1:5]}, {"taught": pairs[:3]}]
    (path := tmp_path / "quizzes.json").write_text(json.dumps(examples))
    changes = [f"model={checkpoint}", f"data.train={path}", f"data.held_out={path}", "rule=sgd"]
    changes += ["sgd.layers=[-1]", "sgd.projections=['down']", "sgd.batch=2", "sgd.epochs=2"]
    changes += ["sgd.learning_rate=0.3", "meta.rows_per_write=4", "meta.cached=true", "batch=2"]
    changes += [f"learn.{name}=0.01" for name in ("subspace", "learning_rate", "initial_b")]
    return lambda *more: jaxmem.override(jaxmem.Training(), [*tiny.SETTINGS, *changes, *more])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exact", "truncated", "first_order"])
def test_cached_activations_give_the_values_and_gradients_of_the_whole_model(
    cached, model, tokenizer, tmp_path, mode
):
    results = []
    for setting in ("meta.cached=true", "meta.cached=false"):
        config = cached(f"meta.unrolling.mode={mode}", setting)
        splits = load_examples(config)
        objective = meta_objective(config, make_base(config, model), tokenizer, splits, tmp_path)
        task = take(objective.draw({}, splits["train"], KEY).batch, 0)

        def loss(arrays, frozen, task, measure=objective.measure):
            metrics = measure(arrays, frozen, task, KEY)
            return metrics["loss"], metrics["recall"]

        gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))
        results.append(gradient(objective.trainable, objective.frozen, task))
    assert all(np.abs(x).max() > 1e-4 for x in jax.tree.leaves(results[1][1]["subspace"]))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-5), *results)


@pytest.mark.slow
def test_a_shortlist_trains_a_rule_and_a_second_run_reads_the_cache(cached, tmp_path, monkeypatch):
    config = cached("meta.shortlist=4", "meta.rows_per_write=16", "steps=10")
    before, after = jaxmem.train(config, tmp_path / "run")["held_out"]
    settings = jaxmem.override(jaxmem.Settings(), [], tmp_path / "run/settings.toml")
    loss = held_out_loss(config.model, settings, load_examples(config)["held_out"])
    assert before["loss"] > after["loss"] == pytest.approx(loss, 1e-3)
    monkeypatch.setattr("jaxmem.training.cached_tasks.activations", None)
    assert jaxmem.train(config, tmp_path / "again")["held_out"][-1]["loss"] == after["loss"]


def test_cached_activations_are_refused_where_they_would_go_stale(cached, tmp_path):
    for change in ("rule=ridge", "learn.model=1e-3", "sgd.train_a=true", "sgd.layers=[-2]"):
        with pytest.raises(jaxmem.InputError, match=r"meta\.cached needs"):
            jaxmem.train(cached(change), tmp_path / "run")


def test_every_second_training_episode_is_from_a_file_of_relations(tmp_path):
    records = [
        {"questions": [f"{x} {n}, {{person}} {{sic}}?" for x in "abc"], "values": list("wxyz")}
        for n in range(4)
    ]
    (path := tmp_path / "relations.json").write_text(json.dumps(records))
    usual = jaxmem.override(jaxmem.Training(), ["data.episodes=4", "recall.facts=16"])
    config = jaxmem.override(usual, [f"data.relations={path}"])
    own, bundled = load_examples(config), load_examples(usual)
    assert own["held_out"] == bundled["held_out"] and own["train"][::2] == bundled["train"][::2]
    for example in own["train"][1::2]:
        taught, asked = (
            {x["question"][1:]: (x["question"][0], x["answer"]) for x in example[part]}
            for part in ("taught", "asked")
        )
        assert len(taught) == 16 and all(fact.endswith("{sic}?") for fact in taught)
        for fact, (wording, value) in taught.items():
            assert asked[fact][0] != wording and asked[fact][1] == value
    path.write_text(json.dumps([*records, records[0] | {"values": list("wwxy")}]))
    with pytest.raises(jaxmem.InputError, match="record 5: give 4 different values"):
        load_examples(config)
