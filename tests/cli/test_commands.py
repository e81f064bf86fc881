import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.cli.printing import print_table
from tests import tiny

AGENTS = [
    "none",
    "window",
    "summary",
    "retrieval",
    "linked",
    "notes",
    "text",
    "tmem",
    "weights",
    "hybrid",
    "oracle",
]
TRAINING = Path(__file__).parents[2] / "experiments/meta_tiny.toml"
SET = [word for setting in tiny.SETTINGS for word in ("--set", setting)]


def run(*arguments):
    main([str(argument) for argument in arguments])


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def test_eval_runs_every_agent_and_score_agrees_with_it(checkpoint, locomo, tmp_path, capsys):
    out = tmp_path / "run"
    command = ["eval", "locomo", "--data", locomo, "--model", checkpoint, "--out", out, *SET]
    command += ["--limit", 1, "--max-questions", 4, "--agents", *AGENTS]
    run(*command)
    first = capsys.readouterr()
    assert "hybrid" in first.out and "reading" in first.err and "reading" not in first.out
    assert {path.name for path in out.iterdir()} == {
        "official",
        "predictions.jsonl",
        "report.html",
        "results.json",
    }

    results, rows = json.loads((out / "results.json").read_text()), predictions(out)
    assert (results["format"], results["config"]["graft.neurons"]) == (1, 48)
    assert [(r["agent"], r["id"]) for r in rows] == [
        (a, f"a:{i}") for a in AGENTS for i in (0, 1, 3, 4)
    ]
    assert {r["agent"] for r in rows if r["evidence"]} | {"notes"} == {
        "retrieval",
        "linked",
        "oracle",
        "notes",
        "text",
        "hybrid",
    }
    text, hybrid = ([r for r in rows if r["agent"] == name] for name in ("text", "hybrid"))
    alike = [(t, h) for t, h in zip(text, hybrid, strict=True) if t["evidence"] == h["evidence"]]
    assert alike and all(t["prediction"] == h["prediction"] for t, h in alike)
    agents = results["agents"]
    assert agents["window"]["prompt_tokens"] > agents["none"]["prompt_tokens"]
    assert agents["tmem"]["prompt_tokens"] > agents["weights"]["prompt_tokens"]
    assert agents["notes"]["pairs"] == agents["hybrid"]["pairs"] >= agents["tmem"]["pairs"] > 0
    # Of one question's two evidence turns, only one fits the budget.
    recalls = [agents[name]["evidence_recall"] for name in ("oracle", "retrieval", "none")]
    assert recalls == [75, 75, None]
    [official] = json.loads((out / "official/hybrid.json").read_text())
    assert [qa["prediction"] for qa in official["qa"]] == [row["prediction"] for row in hybrid]
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;kayak" in page and "<b>kayak" not in page

    run(
        "score",
        "locomo",
        "--data",
        locomo,
        "--predictions",
        out / "predictions.jsonl",
        "--agent",
        "hybrid",
        "--json",
    )
    scored = json.loads(capsys.readouterr().out)
    assert (scored["n"], scored["f1"]) == (4, agents["hybrid"]["f1"])

    run(*command)  # a finished run is shown again, not repeated
    again = capsys.readouterr()
    assert again.out == first.out and "stored results" in again.err and "reading" not in again.err
    with pytest.raises(SystemExit, match="2"):
        run(*command, "--seed", 1)
    assert "its seed is 0, not 1" in capsys.readouterr().err


def test_an_interrupted_eval_resumes_to_the_same_predictions(
    checkpoint, locomo, tmp_path, settings
):
    def evaluate(name, report):
        jaxmem.evaluate(
            "locomo", tmp_path / name, data=locomo, model=checkpoint, agents=["none", "weights"],
            settings=settings, report=report,
        )  # fmt: skip
        return predictions(tmp_path / name)

    def interrupt(stage, done, total):
        if (stage, done) == ("b, weights: reading", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate("resumed", interrupt)
    stages = []
    resumed = evaluate("resumed", lambda stage, done, _: stages.append((stage, done)))
    assert next(stage for stage in stages if "reading" in stage[0]) == ("b, weights: reading", 1)
    assert resumed == evaluate("whole", lambda *_: None)


def test_conversations_are_read_once_for_themselves_and_as_each_others_control(
    checkpoint, locomo, tmp_path, settings, fresh_cache
):
    records = json.loads(locomo.read_text())
    del records[1]["conversation"]["session_2"]
    locomo.write_text(json.dumps(records))
    stages = []
    agents = jaxmem.evaluate(
        "locomo", tmp_path / "run", data=locomo, model=checkpoint, agents=["notes-control"],
        settings=settings, report=lambda stage, *_: stages.append(stage),
    )["agents"]  # fmt: skip
    extracted = {"a, notes: pairs: reading", "a, notes-control: pairs: reading"}
    assert {s for s in stages if "pairs" in s} == extracted
    assert agents["notes"]["pairs"] == agents["notes-control"]["pairs"] > 0
    # The two have the same questions, so each control gives the other's own answers.
    rows = {
        (r["agent"], r["id"]): (r["prediction"], r["evidence"])
        for r in predictions(tmp_path / "run")
    }
    assert all(rows["notes", f"a:{n}"] == rows["notes-control", f"b:{n}"] for n in range(5))

    # Another run finds them in the cache, whatever its context budget.
    stages.clear()
    again = jaxmem.evaluate(
        "locomo", tmp_path / "again", data=locomo, model=checkpoint,
        agents=["linked+context_budget=96"],
        settings=settings, report=lambda stage, *_: stages.append(stage),
    )["agents"]  # fmt: skip
    assert not any("pairs" in stage for stage in stages)
    assert again["linked+context_budget=96"]["pairs"] == agents["notes"]["pairs"]


def test_question_aware_extraction_reads_once_for_each_question(
    checkpoint, locomo, tmp_path, settings
):
    stages = []
    results = jaxmem.evaluate(
        "locomo", tmp_path / "run", data=locomo, model=checkpoint, agents=["notes"], limit=1,
        max_questions=2, settings=jaxmem.override(settings, ["extraction.question_aware=true"]),
        report=lambda stage, *_: stages.append(stage),
    )  # fmt: skip
    assert results["agents"]["notes"]["n"] == 2
    assert {f"a, notes: question {n} of 2: reading" for n in (1, 2)} <= set(stages)


def test_demo_prints_the_chat_the_pairs_and_both_answers(checkpoint, capsys):
    run("demo", "--model", checkpoint, *SET)
    out = capsys.readouterr().out
    assert all(part in out for part in ("Tallinn", "extracted", "Before", "Right: 0 of 12 before"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "lokomo"], "Did you mean 'locomo'"),
        (["eval", "locomo"], "locomo10.json"),
        (["eval", "locomo", "--data", "absent.json"], "absent.json"),
        (["eval", "locomo", "--agents", "weight"], "Did you mean 'weights'"),
        (["eval", "locomo", "--data", "locomo.json", "--limit", "0"], "--limit"),
        (["eval", "locomo", "--data", "locomo.json", "--out", "locomo.json"], "Cannot write"),
        (["eval", "locomo", "--data", "locomo.json", "--model", "."], "tokenizer.json"),
        (["eval"], "Name a benchmark"),
        (["eval", "episodes"], "--data"),
        (["eval", "clbench"], "licence"),
        (["eval", "recall", "--agents", "tmem+sgd.rang=2"], "Did you mean 'sgd.rank'"),
        (["eval", "recall", "--agents", "tmem+recall.facts=16"], "all agents share recall"),
        (["eval", "recall", "--agents", "a=none", "a=notes"], "Two agents have the label a"),
        (["eval", "recall", "--agents", "absent:agent"], "Cannot import absent:agent"),
        (["eval", "recall", "--set", "judge.url=http://u:p@localhost"], "put the key in"),
        (["compare", "."], "holds no finished run"),
        (["compare", "locomo.json"], "name the --benchmark"),
        (["eval", "recall", "--agents", "none,notes"], "spaces"),
        (["eval", "recall", "--seed", 10**20], "seed must be"),
        (["eval", "recall", "--set", "sgd.learned=locomo.json"], "rule=sgd"),
        (["eval", "recall", "--config", TRAINING], "pass the settings.toml"),
        (["demo", "--set", "ridge.slot=3"], "Did you mean 'ridge.slots'"),
        (["demo", "--set", "ridge.slots=many"], "ridge.slots must be a whole number"),
        (["demo", "--set", "ridge.slots=0"], "ridge.slots must be above 0"),
        (["demo", "--set", "sgd.subspace=pca"], "one of svd, random"),
        (["demo", "--set", "span_tokens"], "KEY=VALUE"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(arguments, cause, locomo, capsys, monkeypatch):
    monkeypatch.chdir(locomo.parent)
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    out, err = capsys.readouterr()
    assert out == "" and cause in err.splitlines()[-1] and err.count("jaxmem: ") == 1
    assert not list(locomo.parent.rglob("run.json"))


def test_output_survives_a_terminal_without_unicode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit, match="0"):
        run("--help")
    print("✓", flush=True)
    assert sys.stdout.buffer.getvalue().endswith(b"?\n")


def test_the_version_is_the_changelogs_newest(capsys):
    run("--version")
    newest = re.search(
        r"^## (\S+)", (TRAINING.parents[1] / "CHANGELOG.md").read_text(), re.MULTILINE
    )
    assert capsys.readouterr().out == f"jaxmem {newest[1]}\n"


def test_help_imports_no_jax():
    code = "import sys, jaxmem.cli.main; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_recall_writes_ready_pairs_sixteen_at_a_time_beside_a_control(checkpoint, tmp_path, capsys):
    config, out = tmp_path / "settings.toml", tmp_path / "run"
    config.write_text("rule = 'sgd'\n[recall]\nfacts = 32")
    command = ["eval", "recall", "--model", checkpoint, "--out", out, "--config", config, *SET]
    command += ["--set", "context_budget=512", "--max-questions", 30, "--seed", 3, "--control"]
    run(*command, "--agents", "notes", "weights")
    assert "notes over notes-control" in capsys.readouterr().out
    agents = json.loads((out / "results.json").read_text())["agents"]
    assert list(agents) == ["notes", "weights", "notes-control", "weights-control"]
    assert {a["pairs"] for a in agents.values()} == {32}
    assert {c["n"] for c in agents["notes"]["categories"].values()} == {2, 8, 9}
    gain = agents["weights"]["f1"] - agents["weights-control"]["f1"]
    assert agents["weights"]["over"]["weights-control"]["f1"] == pytest.approx(gain)
    gain = agents["notes"]["f1"] - agents["weights"]["f1"]
    assert agents["notes"]["over"]["weights"]["f1"] == pytest.approx(gain)
    written = [row for row in predictions(out) if row["category"] == 1 and row["evidence"]]
    found = {(r["agent"], f"{r['question']} {r['answer']}\n" in r["evidence"]) for r in written}
    assert found == {("notes", True), ("notes-control", False)}
    assert agents["notes"]["coverage"] == 100 > agents["notes-control"]["coverage"]
    assert "as written, write" in (out / "report.html").read_text()

    perfect = [{"id": row["id"], "prediction": row["answer"]} for row in predictions(out)[:30]]
    (tmp_path / "p.json").write_text(json.dumps(perfect))
    command = ["score", "recall", "--predictions", tmp_path / "p.json", "--set", "recall.facts=32"]
    run(*command, "--seed", 3, "--json")
    assert json.loads(capsys.readouterr().out)["f1"] == 100
    with pytest.raises(SystemExit, match="2"):
        run(*command)  # another seed's questions


def test_squad_is_answered_with_its_own_passages_or_with_others(checkpoint, tmp_path, settings):
    def record(title, context, question):
        return {
            "title": title,
            "context": context,
            "questions": [{"question": question, "answer": 1}],
        }

    records = [
        record("Mill", "The mill burned.", "What burned?"),
        record("Sea", "It sank.", "Sank?"),
    ]
    (tmp_path / "dev.json").write_text(json.dumps(records))
    jaxmem.evaluate(
        "squad", tmp_path / "run", data=tmp_path / "dev.json", model=checkpoint, control=True,
        agents=["retrieval"], settings=jaxmem.override(settings, ["squad.passages=1"]),
    )  # fmt: skip
    assert {(r["id"], r["agent"]): r["evidence"] for r in predictions(tmp_path / "run")} == {
        ("0:0", "retrieval"): ["Mill: The mill burned.\n"],
        ("1:0", "retrieval"): ["Sea: It sank.\n"],
        ("0:0", "retrieval-control"): [],
        ("1:0", "retrieval-control"): [],
    }


def test_a_wrong_setting_locks_no_folder_and_new_weights_are_another_run(
    checkpoint, locomo, tmp_path, settings
):
    model = shutil.copytree(checkpoint, tmp_path / "model")

    def evaluate(agents, *changes):
        changed = jaxmem.override(settings, changes)
        jaxmem.evaluate(
            "locomo",
            tmp_path / "run",
            data=locomo,
            model=model,
            agents=agents,
            limit=1,
            settings=changed,
        )

    with pytest.raises(jaxmem.InputError, match="from 0 to 2"):
        evaluate(["none", "tmem"], "sgd.layers=[40]")
    evaluate(["none"])
    (model / "model.safetensors").write_bytes(b"retrained")
    with pytest.raises(jaxmem.InputError, match="model_sha256"):
        evaluate(["none"])


def test_a_long_path_in_a_title_stays_on_one_line(capsys):
    print_table(path := "/folder" * 40, ["Source"], [])
    assert capsys.readouterr().out.splitlines()[0] == path
