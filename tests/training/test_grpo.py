import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.data.episodes import Question
from jaxmem.envs.stream import stream_segments
from jaxmem.evaluation.benchmarks import find_benchmark
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import random_model
from jaxmem.rollout.episode import rollout
from jaxmem.rollout.params import prepare
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens
from jaxmem.training.base import make_base
from jaxmem.training.gradient import deal
from jaxmem.training.groups import sampling_with
from jaxmem.training.grpo_loss import GrpoConstants, as_rollouts, measure
from jaxmem.training.rewards import find_reward
from jaxmem.training.splits import load_examples
from jaxmem.training.update import TrainState, make_optimizer, update
from tests import samples, tiny
from tests.samples import write_lines

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
QUESTION = Question("q", "Where does Ada live?", "in Lima")


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def letters(reply, question):
    """A reward that differs between the replies of a random model."""
    return sum(map(ord, reply)) % 7


@pytest.fixture
def grpo(checkpoint, tmp_path):
    records = [samples.own(place, place) for place in ("Lima", "Quito", "Oslo")]
    usual = [
        *(*tiny.SETTINGS, "objective=grpo", f"model={checkpoint}", "batch=1", "grpo.group=2"),
        f"data.train={write_lines(tmp_path / 'episodes.jsonl', records)}",
        f"grpo.reward={__name__}:letters",
    ]
    return lambda *changes: jaxmem.override(jaxmem.Training(), [*usual, *changes])


@pytest.mark.slow
def test_the_tiny_experiment_learns_what_to_write_and_its_model_loads(tmp_path, capsys):
    out, data = tmp_path / "run", EXPERIMENTS / "colours/held_out.jsonl"
    main(["train", str(EXPERIMENTS / "grpo_tiny.toml"), "--out", str(out)])
    first, *_, last = lines(out / "held_out.jsonl")
    assert last["change_interval"][0] > 0.1 and last["coverage"] > first["coverage"] + 0.1
    steps = lines(out / "metrics.jsonl")
    assert steps[0]["kl"] < 1e-6 < steps[-1]["kl"] and steps[-1]["entropy"] < steps[0]["entropy"]
    assert not any(line["clipped"] or line["skipped"] for line in steps)
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    best = lines(out / "samples.jsonl")[-1]["best"]
    assert best["reward"] == 1 and best["answers"][0]["answer"] in best["pairs"][0]

    model = ["--model", str(out / "model")]
    trained = [*model, "--config", str(out / "settings.toml"), "--out", str(tmp_path / "eval")]
    main(["eval", "episodes", "--data", str(data), "--agents", "none", "weights", *trained])
    scores = json.loads((tmp_path / "eval/results.json").read_text())["agents"]
    assert scores["weights"]["f1"] > 50 > scores["none"]["f1"]

    facts = write_lines(tmp_path / "facts.jsonl", [{"question": "Colour?", "answer": "red"}])
    small = ["--set", "gated.calibration_questions=200"]
    main(["learn", str(facts), "--memory", str(tmp_path / "memory"), *model, *small])
    main(["show", "--memory", str(tmp_path / "memory")])
    assert str(out / "model") in capsys.readouterr().out


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(grpo, tmp_path):
    # The rule's subspace is refreshed before the stop, so the checkpoint has to hold it.
    config = grpo(
        *("rule=sgd", "grpo.refresh_every=2", "grpo.remat=false", "grpo.tokens=['answer']"),
        *("steps=4", "learn.adapter=0.01", "adapter.start=geora", "optimizer.updates=2"),
        "adapter.top_layers=2",
    )
    cut, whole = tmp_path / "cut", tmp_path / "whole"
    for out, steps in ((cut, 3), (cut, None), (whole, None)):
        jaxmem.train(config, out, steps=steps)
    for name in ("metrics.jsonl", "samples.jsonl", "model/model.safetensors"):
        assert (cut / name).read_bytes() == (whole / name).read_bytes()
    assert any(line["clipped"] for line in lines(cut / "metrics.jsonl"))


@pytest.mark.slow
def test_a_text_agent_trains_on_search_in_bfloat16_over_float32_weights(grpo, tmp_path, model):
    data = write_lines(tmp_path / "search.jsonl", list(map(samples.hotpot, range(4))))
    config = grpo(
        *("grpo.agent=summary", "data.benchmark=search", f"data.train={data}", "micro_batch=2"),
        *("search.objectives=2", "search.turns=4", "dtype=bfloat16", "learn.model=1e-5"),
        "grpo.group=4",
    )
    assert jaxmem.train(config, tmp_path / "run", steps=2)["skipped"] == 0
    assert len(lines(tmp_path / "run/samples.jsonl")[0]["best"]["actions"]) == 4
    trained = jaxmem.load_model(tmp_path / "run/model", "float32", scan_layers=True)
    moved = jax.tree.map(lambda new, old: abs(new - old).max(), trained, model)
    assert all(0 < x < 2e-5 for x in jax.tree.leaves(moved))  # bfloat16 would round that away


@pytest.mark.slow
def test_the_papers_configuration_traces_at_qwen3_4b_shapes(tokenizer):
    config = jaxmem.override(jaxmem.Training(), [], EXPERIMENTS / "grpo_qwen3_4b.toml")
    agent = sampling_with(jaxmem.make_agent(config.grpo.agent, config), Sampler(1))
    key, rollouts = jax.random.key(0), (config.batch, config.grpo.group)
    [segment] = stream_segments([[5] * 12_288] * 9, agent.reading.shape, 10)

    def step(master):
        base, optimizer = make_base(config, master), make_optimizer(config)
        params = prepare(agent, base.model, tokenizer, key)
        play = partial(rollout, agent, params, segment, Tokens.empty(1, 64), task=Tokens.empty(64))
        _, trajectories = jax.vmap(play)(jax.random.split(key, np.prod(rollouts)))
        played = as_rollouts(config.grpo, trajectories, jnp.zeros(rollouts), jnp.ones(config.rows))
        batch = deal(played, config.rows)
        trainable, kept = {"model": master}, {"rule": params.rule}
        state = TrainState(trainable, optimizer.init(trainable), key, jnp.int32(0), kept)
        loss = partial(measure, agent, config.grpo)
        return update(
            loss, optimizer, config.micro_batch, state, GrpoConstants(base, params), batch
        )[0]

    shapes = decoder_config(tiny.QWEN3_4B)
    state = jax.eval_shape(lambda: step(random_model(shapes, key, jnp.float32)))
    weights = jax.tree.leaves(state.trainable)
    assert {x.dtype for x in weights} == {np.dtype("float32")}
    assert round(sum(x.size for x in weights) / 1e9, 2) == 4.02


def test_the_built_in_rewards(grpo, serve, tmp_path):
    def judge(request):
        verdict = "yes" if b"Peru" in request.body else "no"
        return 200, {}, json.dumps({"choices": [{"message": {"content": verdict}}]}).encode()

    def rewards(name):
        unchecked = "judge.model=m", f"judge.url={serve(judge)}/v1", "judge.least_agreement=0"
        config = grpo(f"grpo.reward={name}", *unchecked)
        reward = find_reward(config, find_benchmark("episodes"), tmp_path)
        return [reward(reply, QUESTION) for reply in ("In Lima.", "Lima, Peru", "")]

    assert list(map(rewards, ("f1", "em", "judge"))) == [[1, 0.5, 0], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("value", [float("nan"), "1", [1, 2]])
def test_a_reward_that_is_no_number_is_named(grpo, tmp_path, monkeypatch, value):
    monkeypatch.setitem(globals(), "letters", lambda *_: value)
    reward = find_reward(grpo(), find_benchmark("episodes"), tmp_path)
    with pytest.raises(jaxmem.InputError, match="The reward of 'Lima' for q is"):
        reward("Lima", QUESTION)


def test_a_held_out_episode_is_not_trained_on(grpo, tmp_path):
    held_out = write_lines(tmp_path / "held_out.jsonl", [samples.own("other", "Quito")])
    splits = load_examples(grpo(f"data.held_out={held_out}"))
    assert [[e.id for e in split] for split in splits.values()] == [["Lima", "Oslo"], ["other"]]


def test_regrouping_does_not_let_held_out_questions_into_training(grpo, tmp_path):
    data = write_lines(tmp_path / "search.jsonl", list(map(samples.hotpot, range(4))))
    config = grpo(
        *("data.benchmark=search", f"data.train={data}", "search.objectives=2"),
        "data.held_out_settings=['search.objectives=4']",
    )
    with pytest.raises(jaxmem.InputError, match="Every training episode shares text"):
        load_examples(config)


def test_recall_keeps_its_report_split_and_its_held_out_seed_apart(grpo):
    changes = ["data.benchmark=recall", "data.train=''", "recall.facts=16", "data.episodes=2"]
    changes += ["data.held_out_settings=['recall.facts=32']", "data.held_out_episodes=1"]
    first, second = (load_examples(grpo(*changes, f"seed={seed}")) for seed in (0, 1))
    assert [split[0].id.split("-")[0] for split in first.values()] == ["train", "tune"]
    assert first["held_out"] == second["held_out"] and first["train"] != second["train"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("grpo.group=1", "2 or more"),
        ("grpo.reward=f2", "f1, em, judge"),
        ("grpo.reward=judge", "needs a judge.model"),
        ("grpo.agent=wieghts", "Did you mean 'weights'"),
        ("learn.adapter=1e-3", "cannot both be set"),
        ("micro_batch=3", "must divide a step's 2"),
        ("grpo.tokens=['summary']", "samples here: extraction, answer"),
        ("data.held_out_settings=['context_budget=64']", "not context_budget"),
        ("data.train=''", "set data.train"),
        ("data.benchmark=clbench", "permission"),
    ],
)
def test_a_mistake_is_named_before_any_work(grpo, tmp_path, change, cause):
    with pytest.raises(jaxmem.InputError, match=cause):
        jaxmem.train(grpo("learn.model=1e-3", change), tmp_path / "run")


def test_rejection_sampling_trains_on_each_groups_best_rollout_alone():
    rewards = jnp.array([[0.2, 0.9, 0.9], [0.5, 0.5, 0.5], [jnp.nan, 0.0, 0.1]])
    settings = jaxmem.override(jaxmem.Training(), ["grpo.advantage=best"]).grpo
    rollouts = as_rollouts(settings, jnp.ones(9), rewards, jnp.ones(9))
    assert rollouts.trajectory.tolist() == [0, 1, 0, 0, 0, 0, 0, 0, 1]
    assert rollouts.advantage.tolist() == [0, 3, 0, 0, 0, 0, 0, 0, 3]


@pytest.mark.slow
def test_a_reward_trains_the_extractor_and_leaves_the_model(checkpoint, tmp_path):
    """It starts out copying either name, and is rewarded for the one that is asked about."""
    (corpus := tmp_path / "corpus.txt").write_text("Al: Bo, Cy\n- Who? Bo\nAl: Bo, Cy\n- Who? Cy\n")
    turns, questions = [{"speaker": "Al", "text": "Bo, Cy"}], [{"question": "Who?", "answer": "Cy"}]
    (asked := tmp_path / "asked.json").write_text(
        json.dumps({"turns": turns, "questions": questions})
    )
    common = [f"model={checkpoint}", "batch=1"]
    changes = ["objective=extractor", f"data.train={corpus}", "steps=100", "learn.adapter=0.02"]
    jaxmem.train(jaxmem.override(jaxmem.Training(), common + changes), tmp_path / "start")
    common += [s for s in tiny.SETTINGS if not s.startswith(("prompts.extract", "extraction"))]
    common += ["objective=grpo", "credit.methods=['by_pair']", f"data.train={asked}", "steps=12"]
    common += ["learn.extractor=2e-3", "extraction.pairs=1", "extraction.tokens=16", "grpo.group=8"]
    with pytest.raises(jaxmem.InputError, match="needs a LoRA to start from"):
        jaxmem.train(jaxmem.override(jaxmem.Training(), common), tmp_path / "none")
    common += [f"extraction.adapter={tmp_path / 'start/extractor.safetensors'}"]
    jaxmem.train(jaxmem.override(jaxmem.Training(), common), out := tmp_path / "run")
    rewards = [line["reward"] for line in lines(out / "metrics.jsonl")]
    assert np.mean(rewards[:2]) < 0.8 < np.mean(rewards[-3:])
    assert not (out / "model").exists()
    settings = jaxmem.override(jaxmem.Settings(), [], out / "settings.toml")
    assert settings.extraction.adapter == str(out / "extractor.safetensors")
    results = jaxmem.evaluate(
        "episodes",
        tmp_path / "eval",
        data=asked,
        model=checkpoint,
        agents=["weights"],
        settings=settings,
    )
    assert results["agents"]["weights"]["f1"] == 100
