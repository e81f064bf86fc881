"""Dialogues through `eval`, `train` and `profile`, with the tiny model as the agent."""

import json
import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.data import bundled
from jaxmem.data.episodes import Episode, Turn
from jaxmem.models.template import encode_conversation
from jaxmem.rollout.replay import replay
from jaxmem.sampling.form import Option
from jaxmem.sampling.sampler import Sampler
from jaxmem.training.groups import play_dialogues, sampling_with
from jaxmem.training.scorer import load_scorer
from jaxmem.training.splits import load_examples
from jaxmem.users.conversing import in_dialogue
from jaxmem.users.role_play import user_context
from jaxmem.users.scene import Cast, Move, Result
from tests import tiny
from tests.samples import write_lines
from tests.users.scripted import SCENARIO, reaction

EXPERIMENTS = Path(__file__).parents[2] / "experiments/users"
BRIEF = ["dialogue.rounds=2", "dialogue.reply_tokens=4", "dialogue.thought_tokens=2"]
FACTS = ["My ferret is called Quill.", *(f"It rained on day {n}, all day long." for n in range(6))]


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.fixture
def remote(serve):
    """Settings for a simulator behind a URL, from a function of its prompt."""

    def start(reply):
        def respond(request):
            content = reply(json.loads(request.body)["messages"][0]["content"])
            return 200, {}, json.dumps({"choices": [{"message": {"content": content}}]}).encode()

        return ["user.model=m", f"user.url={serve(respond)}/v1", "user.retries=1"]

    return start


class Forgetful:
    """Says a fact, talks until that has left the context, and asks for it."""

    def form(self, settings):
        return [[Option("", 3)]]

    def script(self, scene):
        for text in (*FACTS, "And my ferret?"):
            yield Move("Listen.", [Turn(text, "User")])
        return Result(1.0)


@pytest.mark.parametrize(
    ("name", "in_view"),
    [
        ("none", []),
        pytest.param("retrieval", [0, 6], marks=pytest.mark.slow),
        pytest.param("weights", [], marks=pytest.mark.slow),
    ],
)
def test_each_agent_replies_from_its_own_memory(name, in_view, model, tokenizer, settings):
    changes = ["rule=sgd", "sgd.learning_rate=1", "prompts.extract.reply=Done"]
    agent, key = jaxmem.make_agent(name, jaxmem.override(settings, changes)), jax.random.key(0)
    reader = jaxmem.TextAgent.create(sampling_with(agent, Sampler(1)), model, tokenizer, key)
    agent, params = in_dialogue(reader.agent, reader.params, tokenizer, Forgetful().form(None))
    [played] = play_dialogues(
        replace(reader, agent=agent, params=params),
        [Episode("e", (), ())],
        [key],
        size=1,
        cast=Cast(None),
        scenario_of=lambda _: Forgetful(),
    )
    shown = tokenizer.decode(played.trajectory.steps.action.prompts.to_lists()[len(FACTS)])
    assert "User: And my ferret?" in shown and FACTS[1] not in shown
    assert all(FACTS[n] in shown for n in in_view) and (FACTS[0] in shown) == (name == "retrieval")
    if name == "weights":  # each reply was sampled under the Δ of its turn
        scored = jax.jit(replay, static_argnums=0, static_argnames="kinds")
        under_delta = scored(agent, params, played.trajectory, kinds=("action",))["action"]
        np.testing.assert_allclose(under_delta.log_probs, under_delta.sampled, atol=2e-3)
        assert agent.reading.acting.under_fast_weights and played.trajectory.steps.write.rows.any()


@pytest.mark.parametrize("name", ["retrieval", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_a_returning_users_questions_are_answered_from_memory(
    name, checkpoint, tmp_path, monkeypatch
):
    asked, ask = [], jaxmem.TextAgent.ask

    def noted(reader, known, questions, *rest):
        asked.append((questions, [turn.text for turn in known.turns if turn.speaker == "User"]))
        return [x._replace(text="Quill") for x in ask(reader, known, questions, *rest)]

    monkeypatch.setattr(jaxmem.TextAgent, "ask", noted)
    turns = [{"say": "Hello?"}, {"say": FACTS[0]}, {"say": "My ferret?", "expects": ["Quill"]}]
    data = write_lines(tmp_path / "a.jsonl", [{"role": "A vet.", "meetings": [{"turns": turns}]}])
    options = {"data": data, "model": checkpoint, "settings": [*tiny.SETTINGS, *BRIEF]}
    results = jaxmem.evaluate("returning", tmp_path / "run", agents=[name], **options)
    assert results["agents"][name]["score"] == 100
    assert asked == [(["Hello?"], []), (["My ferret?"], ["Hello?", FACTS[0]])]


def test_a_simulators_failure_is_left_out_and_tried_again(checkpoint, remote, tmp_path, capsys):
    broken, calls = [True], []

    def user(prompt):
        calls.append(prompt)
        if broken and "Halloran" in prompt:
            return "<think>hm</think>I cannot."
        return reaction(-10, 10, say="<b>Better.</b>")

    changes = [*tiny.SETTINGS, *BRIEF, *remote(user)]
    out = tmp_path / "run"
    command = ["eval", "eibench", "--model", str(checkpoint), "--agents", "none", "--limit", "2"]
    command += ["--out", str(out), *(word for change in changes for word in ("--set", change))]
    main(command)
    assert "The simulator failed in 1 dialogues" in capsys.readouterr().out
    scores = json.loads((out / "results.json").read_text())["agents"]["none"]
    support = 100 * (20 / 30 + 20 / 25) / 2
    assert (scores["score"], scores["simulator_failures"], scores["failed"]) == (
        pytest.approx(support),
        1,
        0,
    )
    assert scores["n"] == 1
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;Better." in page and "SECRET" in page and "not the published" in page

    broken.clear(), calls.clear()
    main(command)
    assert not any("Dara" in prompt for prompt in calls) and not (out / "unfinished").exists()
    scores = jaxmem.compare([out], tmp_path / "compared")["agents"]["none"]["categories"]
    assert {x["name"]: x["score"] for x in scores.values()} == {
        "Support": pytest.approx(support),
        "Defense": 100,
    }
    with pytest.raises(jaxmem.InputError, match="scored while it is played"):
        jaxmem.score("eibench", out / "predictions.jsonl")


@pytest.mark.slow
def test_calls_with_a_local_simulator_and_judge_are_the_same_in_a_batch(checkpoint, tmp_path):
    def rows(batch):
        changes, out = [*tiny.SETTINGS, *BRIEF, f"episode_batch={batch}"], tmp_path / str(batch)
        changes.append("judge.least_agreement=0")
        jaxmem.evaluate(
            "outbound", out, model=checkpoint, agents=["window"], limit=3, settings=changes
        )
        return lines(out / "predictions.jsonl")

    alone = rows(1)
    assert [row["groups"] for row in alone] == [["willing"], ["busy"], ["wary"]]
    assert all(row["score"] == 0.55 * row["flow"] + 0.45 * row["interaction"] for row in alone)
    assert rows(2) == alone


def training(checkpoint, *changes):
    usual = [*tiny.SETTINGS, *BRIEF, "objective=grpo", f"model={checkpoint}", "learn.model=0.02"]
    usual += ["batch=1", "grpo.agent=window", "grpo.remat=false", "data.benchmark=eibench"]
    return jaxmem.override(jaxmem.Training(), [*usual, *changes])


@pytest.mark.slow
def test_ctc_learns_from_the_turns_what_the_outcome_does_not_say(checkpoint, remote, tmp_path):
    pleased = []

    def user(prompt):
        """Pleased by an `e` at first. Its next turn undoes that, so every outcome is the same."""
        first, *later = re.findall("^Agent: (.*)", prompt, re.MULTILINE) or [""]
        change = 5 * ("e" in first) * (-1 if later else 1)
        if not later and re.search("^Agent: ", prompt, re.MULTILINE):
            pleased.append(bool(change))
        return reaction(-change, change)

    changes = [*remote(user), "credit.methods=['ctc']", "dialogue.reply_tokens=1", "steps=8"]
    changes += ["grpo.group=12", "optimizer.warmup_steps=0", "grpo.agent=none", "context_budget=32"]
    changes += [f"data.train={write_lines(tmp_path / 'one.jsonl', [SCENARIO])}"]
    jaxmem.train(training(checkpoint, *changes), tmp_path / "run")
    steps, samples = (lines(tmp_path / f"run/{name}.jsonl") for name in ("metrics", "samples"))
    assert {line["reward"] for line in steps} == {0} and len(pleased) == 8 * 12
    # Credit moves within a rollout, so a group is tied just when no turn of it pleased the user.
    flat = [not any(pleased[first : first + 12]) for first in range(0, 8 * 12, 12)]
    assert [line["tied"] for line in steps] == flat and not all(flat)
    firsts = [line[end]["transcript"][1]["text"] for line in samples for end in ("best", "worst")]
    assert all("e" in text for text in firsts[-6:]) and not all("e" in text for text in firsts[:6])


@pytest.mark.slow
def test_a_rubric_model_is_trained_and_then_rewards_a_simulator(checkpoint, remote, tmp_path):
    def rated(text, score):
        messages = [{"role": "assistant", "content": "Hello."}, {"role": "user", "content": text}]
        return {"messages": messages, "scores": {"human": score, "persona": 1, "coherence": score}}

    data = write_lines(tmp_path / "rated.jsonl", [rated("hi, you ok?", 1), rated("I assist.", 0)])
    changes = ["objective=rubric", f"model={checkpoint}", "learn.head=0.02", "steps=30", "batch=2"]
    changes += [f"data.train={data}", f"data.held_out={data}"]
    result = jaxmem.train(jaxmem.override(jaxmem.Training(), changes), tmp_path / "rubric")
    path = tmp_path / "rubric/scorer.safetensors"
    assert result["held_out"][-1]["accuracy"] == 1 and load_scorer(path, "rubric").head.bias[1] > 0

    changes = [*remote(lambda _: "I am sorry."), "data.side=user", f"grpo.rubric={path}"]
    jaxmem.train(
        training(checkpoint, *changes, "grpo.group=3", "data.episodes=1"), tmp_path / "run", steps=1
    )
    [line], [sample] = (lines(tmp_path / f"run/{name}.jsonl") for name in ("metrics", "samples"))
    assert 0 < line["reward"] < 1 and line["gradient_norm"] > 0 and not line["clipped"]
    assert (
        sample["best"]["transcript"][1]["text"] == "I am sorry."
        and sample["best"]["transcript"][2]["thought"]
    )


def test_role_reversal_learns_the_users_turns_alone(tmp_path, tokenizer, locomo):
    def examples(*changes):
        config = jaxmem.override(jaxmem.Training(), ["objective=sft", "data.side=user", *changes])
        return [example["messages"] for example in load_examples(config)["train"]]

    def learned(messages):
        ids, targets = encode_conversation(tokenizer, messages)
        return tokenizer.decode(np.array(ids)[targets])

    said = {"system": "A shy baker.", "user": "Hello?", "assistant": "Yes?"}
    chat = [{"role": role, "content": text} for role, text in (*said.items(), ("user", "Bread."))]
    found = examples(f"data.train={write_lines(tmp_path / 'a.jsonl', [{'messages': chat}])}")
    prompts = {learned(messages): messages[0]["content"] for messages in found}
    assert set(prompts) == {"Hello?", "Bread."} and "Yes?" not in prompts["Hello?"]
    assert re.search("A shy baker.\n.*\nUser: Hello.\nAgent: Yes.\n", prompts["Bread."])

    found = examples("data.benchmark=locomo", f"data.train={locomo}", "data.context_turns=1")
    prompt = next(m[0]["content"] for m in found if learned(m).startswith("My sister"))
    assert (
        len(found) == 8 and "Ada\n" in prompt and "Agent: Look" in prompt and "Lima" not in prompt
    )


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_each_experiment_is_a_valid_configuration(path):
    if "\nagents =" in path.read_text():
        assert "SmolLM2" in jaxmem.read_experiment(path, benchmark="chronos")["model"]
    else:
        assert jaxmem.override(jaxmem.Training(), [], path).learn.adapter


def test_a_local_simulator_scores_a_profile_by_the_likelihood_of_held_out_turns(
    checkpoint, model, tokenizer, tmp_path
):
    said = ["Ahoy one", "Ahoy two", "Ahoy last"]
    chat = write_lines(tmp_path / "chat.jsonl", [{"role": "user", "content": x} for x in said])
    settings = jaxmem.Profiling(revisions=0, profile_tokens=2, context_turns=1)
    found = jaxmem.evolve_profile(chat, tmp_path / "a.json", model=checkpoint, settings=settings)
    prompt = user_context(found["profile"], [Turn(said[1], "User")])
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": said[2]}]
    ids, targets = map(np.array, encode_conversation(tokenizer, messages))
    log_probs = np.array(jax.nn.log_softmax(jaxmem.logits(model, ids[None])[0]))
    expected = log_probs[np.arange(len(ids) - 1), ids[1:]][targets[1:]].mean()
    assert np.log(found["versions"][0]["likeness"]) == pytest.approx(expected, abs=1e-3)


def test_chronos_tunes_on_its_train_split_and_holds_out_another():
    changes = [
        "objective=sft",
        "data.benchmark=chronos",
        "data.episodes=8",
        "data.held_out_episodes=2",
    ]
    splits = load_examples(jaxmem.override(jaxmem.Training(), changes))
    for examples, split in zip(splits.values(), ("train", "tune"), strict=True):
        items = {re.match(r"Intent: (\w+)", e["messages"][1]["content"])[1] for e in examples}
        assert items and items <= set(bundled.chronos_material()["items"][split])


def test_a_profile_evolves_keeps_its_best_and_resumes(remote, tmp_path, capsys):
    revisions, prompts = iter(["Says ahoy.", "Says nothing."]), []

    def model(prompt):
        prompts.append(prompt)
        if "Write the profile again" in prompt:
            return next(revisions)
        if "seven lines" in prompt:
            return reaction(say="Ahoy there" if "Says ahoy." in prompt else "Good day")
        return "Too formal." if "differ" in prompt else "A person."

    turns = [
        ("Kit", "Ahoy one"),
        ("Bo", "Hm."),
        ("Kit", "Ahoy two"),
        ("Bo", "Hm."),
        ("Kit", "Ahoy LAST"),
    ]
    chat = write_lines(
        tmp_path / "chat.jsonl", [{"role": "user", "name": n, "content": t} for n, t in turns]
    )
    out, changes = tmp_path / "kit.json", remote(model)

    def run(*more):
        sets = (word for change in (*changes, *more) for word in ("--set", change))
        main(["profile", str(chat), "--speaker", "Kit", "--out", str(out), *sets])
        return json.loads(out.read_text())

    assert run("revisions=0")["profile"] == "A person."
    stored = run("revisions=2")
    assert [version["likeness"] for version in stored["versions"]] == [0, 0.5, 0]
    assert stored["profile"] == "Says ahoy." and not any("LAST" in prompt for prompt in prompts)
    assert sum("Describe the User" in prompt for prompt in prompts) == 1
    out.write_text(json.dumps(stored | {"profile": "Says ahoy. Sails."}))
    assert run("revisions=2", "user.max_tokens=9")["profile"] == "Says ahoy. Sails."
    revisions = iter([""] * 9)
    with pytest.raises(SystemExit):
        run("revisions=3")
    assert "wrote nothing" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        run("turns=1")
    assert "another chat or other settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["grpo.reward=em"], "scores its own dialogues"),
        (["grpo.agent=oracle"], "marks no evidence"),
        (["grpo.tokens=['answer']"], "samples here: action"),
        (["data.benchmark=chronos", "data.side=user"], "follows a script"),
        (["data.benchmark=recall", "data.side=user"], "needs a dialogue benchmark"),
        (["objective=rubric"], "learn.head is the rate"),
        (["user.profile=nowhere.json"], "Cannot read nowhere.json"),
    ],
)
def test_a_mistake_is_named_before_any_work(checkpoint, tmp_path, changes, cause):
    with pytest.raises(jaxmem.InputError, match=cause):
        jaxmem.train(training(checkpoint, *changes), tmp_path / "run")
