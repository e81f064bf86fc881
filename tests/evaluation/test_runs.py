import json
import shutil
from dataclasses import replace
from pathlib import Path

import optax
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.evaluation.agent_specs import make_specs
from jaxmem.evaluation.benchmarks import find_benchmark
from jaxmem.evaluation.episode_runner import EpisodeRunner
from jaxmem.evaluation.sizes import batches_of, fitted, peak_bytes
from jaxmem.models.config import DecoderConfig
from tests import samples, tiny
from tests.samples import write_lines

FOLDER = Path(__file__).parents[2] / "experiments"
EXPERIMENTS = sorted([*FOLDER.glob("laptop/*.toml"), *FOLDER.glob("paper/*.toml")])
QWEN3_4B = DecoderConfig(151936, 2560, 9728, 36, 32, 8, 128, 40960)
RECORDS = {
    "longmemeval": [samples.longmemeval(), samples.longmemeval("q2", pet="newt")],
    "search": [samples.hotpot(n) for n in range(4)],
    "clbench": [samples.clbench(), samples.clbench("u", "Be a judge.")],
    "episodes": [samples.own(), samples.own("f", "Quito")],
}


@pytest.fixture
def evaluate(checkpoint, tmp_path):
    def run(benchmark, agents, *changes, records=None, out="run", **options):
        data = write_lines(tmp_path / "data.jsonl", records or RECORDS[benchmark])
        settings = [*tiny.SETTINGS, *changes]
        return jaxmem.evaluate(
            benchmark,
            tmp_path / out,
            data=data,
            model=checkpoint,
            agents=agents,
            settings=settings,
            **options,
        )

    return run


def rows(folder, name="predictions.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


@pytest.mark.parametrize("benchmark", RECORDS)
def test_no_label_reaches_any_agent_but_the_oracle(benchmark, evaluate, monkeypatch):
    """`EpisodeRunner.run` is the one way to an agent. Its inputs must not depend on labels."""
    given = {}

    def spy(runner, agent, inputs, *_):
        source = inputs.source
        if isinstance(source, jaxmem.Task):
            inputs = inputs._replace(source=(source.cues, source.tool(0, ["tower 1 mill"])))
        given.setdefault(agent.name, []).append(inputs)
        raise RuntimeError("seen")

    def relabelled(record):
        record = json.loads(json.dumps(record).replace("LABEL", "OTHER"))
        if benchmark == "longmemeval":
            record["haystack_sessions"][2][0]["has_answer"] = True
            record["question_type"] = "multi-session"
        elif benchmark == "search":
            record["supporting_facts"] = [["Mill", 0]]
        elif benchmark == "episodes":
            record["questions"][0]["evidence"] = [1]
        return record

    monkeypatch.setattr(EpisodeRunner, "run", spy)
    monkeypatch.setattr(EpisodeRunner, "text_agent", lambda *_: None)
    agents = [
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
    ]
    oracle, seen = ["oracle"] * (benchmark != "clbench"), []
    for records in (RECORDS[benchmark], list(map(relabelled, RECORDS[benchmark]))):
        with pytest.raises(jaxmem.InputError, match="seen"):
            evaluate(benchmark, agents + oracle, "clbench.permission=true", records=records)
        seen.append(dict(given))
        given.clear()
    assert [name for name in agents + oracle if seen[0][name] != seen[1][name]] == oracle
    assert "LABEL" not in repr(seen[0])


def test_a_broken_or_over_long_episode_is_reported_and_the_run_goes_on(evaluate, tmp_path):
    long = samples.longmemeval("long") | {"question": "Why? " * 9000}
    records = [{"question_id": "cut"}, long, samples.longmemeval()]
    results = evaluate("longmemeval", ["retrieval"], records=records)
    assert [(f["episode"], f["agent"]) for f in results["failures"]] == [
        ("record 1", None),
        ("long", "retrieval"),
    ]
    agent = results["agents"]["retrieval"]
    assert (agent["n"], agent["failed"], agent["evidence_recall"]) == (2, 1, 100)
    assert "is past the model" in (tmp_path / "run/report.html").read_text()
    official = rows(tmp_path / "run/official", "retrieval.jsonl")
    assert official == [
        {"question_id": r["id"], "hypothesis": r["prediction"]} for r in rows(tmp_path / "run")
    ]


def test_only_what_failed_is_run_again_and_a_full_device_halves_the_batch(
    evaluate, tmp_path, monkeypatch
):
    real, calls, faults = EpisodeRunner.run, [], {"f": OSError("The tool is down.")}

    def run(runner, agent, inputs, *rest):
        calls.append((inputs.name, agent.answering.batch))
        if agent.answering.batch > 1:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        if inputs.name in faults:
            raise faults.pop(inputs.name)
        return real(runner, agent, inputs, *rest)

    monkeypatch.setattr(EpisodeRunner, "run", run)
    [failure] = evaluate("episodes", ["none"])["failures"]
    assert failure["error"] == "OSError: The tool is down."
    assert evaluate("episodes", ["none"])["failures"] == []
    assert calls == [("e", 3), ("e", 1), ("f", 1), ("f", 3), ("f", 1)]
    assert not (tmp_path / "run/unfinished").exists()


def test_clbench_is_judged_and_no_file_holds_the_key(evaluate, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMEM_JUDGE_KEY", "a-secret")
    down, asked = [True], []

    def reply(request):
        asked.append(b"Requirement" in request.body)
        body = b'{"choices": [{"message": {"content": "yes"}}]}'
        return (400, {}, b"a-secret") if down and asked[-1] else (200, {}, body)

    judge = f"judge.url={serve(reply)}", "judge.model=m", "judge.least_agreement=0"
    agent = evaluate("clbench", ["window"], *judge)["agents"]["window"]
    assert (agent["f1"], agent["judged"], agent["judge_failures"]) == (None, None, 2)
    assert not any(b"a-secret" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    down.clear()
    agent = evaluate("clbench", ["window"], *judge, "judge.timeout=5")["agents"]["window"]
    assert (agent["groups"]["Rules"]["judged"], agent["judge_failures"]) == (100, 0)
    asked.clear()
    again = jaxmem.compare(
        [tmp_path / "run"], tmp_path / "c", data=tmp_path / "data.jsonl", settings=judge
    )
    assert again["agents"]["window"]["judged"] == 100 and any(asked)
    first, _ = rows(tmp_path / "run/official", "window.jsonl")
    assert first == samples.clbench() | {
        "idx": "t",
        "model_output": rows(tmp_path / "run")[0]["prediction"],
    }


def test_search_answers_each_part_from_what_its_queries_found(evaluate, tmp_path):
    agents = evaluate("search", ["oracle"], "search.objectives=2", "search.turns=3")["agents"]
    assert agents["oracle"]["evidence_recall"] == 100
    assert agents["oracle"]["f1_sum"] == pytest.approx(agents["oracle"]["f1"] / 50)
    assert [(r["prediction"].count(";"), len(r["actions"])) for r in rows(tmp_path / "run")] == [
        (1, 3)
    ] * 2


@pytest.mark.slow
def test_episodes_that_are_read_together_give_what_they_give_alone(evaluate, tmp_path):
    records, stages = [samples.own(), samples.own("f", "Quito, " * 40)], []
    records[1]["questions"][0]["question"] += " Tell me." * 20
    agents = ["alone=summary", "together=summary+episode_batch=9+prompts.act.system=Apart."]
    records[0]["turns"] *= 2
    evaluate(
        "episodes", agents, "summary.question_aware=true", "summary.sampler.temperature=1",
        records=records, report=lambda stage, *_: stages.append(stage),
    )  # fmt: skip
    alone, together = (
        [(r["summary"], r["prediction"]) for r in rows(tmp_path / "run") if r["agent"] == name]
        for name in ("alone", "together")
    )
    assert alone == together and len(set(alone)) == 4
    assert {s for s in stages if ", together" in s and "reading" in s} == {
        "e, together: 1 to 4 of 4 together: reading"
    }


def test_compare_pairs_runs_and_another_systems_file_on_their_common_questions(
    evaluate, tmp_path, capsys
):
    hostile = "<i>$x^{$=retrieval+answering.hits=1"
    first = evaluate("episodes", ["none", hostile], out="one")
    evaluate("episodes", ["none"], out="two", limit=1)
    theirs = [{"id": "e:0", "prediction": "Lima"}, {"id": "e:1", "prediction": "<script>"}]
    sources = tmp_path / "one", tmp_path / "two", write_lines(tmp_path / "rival.jsonl", theirs)
    main(
        [
            *map(
                str,
                ["compare", *sources, "--out", tmp_path / "c", "--data", tmp_path / "data.jsonl"],
            )
        ]
    )
    assert "Only the 2 questions" in capsys.readouterr().err
    agents = json.loads((tmp_path / "c/results.json").read_text())["agents"]
    assert list(agents) == ["one: none", "<i>$x^{$", "two: none", "rival"]
    assert first["config"]["variants"] == {"<i>$x^{$": {"agent": "retrieval", "answering.hits": 1}}
    assert agents["one: none"]["over"]["two: none"]["f1"] == 0
    assert agents["rival"]["over"]["two: none"]["f1"] == 50 - agents["two: none"]["f1"]
    page = (tmp_path / "c/report.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;" in page
    with pytest.raises(jaxmem.InputError, match="in the way"):
        jaxmem.compare(sources[:1], tmp_path / "two")
    with pytest.raises(jaxmem.InputError, match="its variants is"):
        evaluate("episodes", ["none", hostile.replace("=1", "=2")], out="one")


def test_a_dry_run_reads_no_weights_and_writes_nothing(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmem.models.checkpoint._read_tensor", None)
    plan = evaluate("longmemeval", ["none", "notes", "hybrid"], dry_run=True)
    none, notes, hybrid = (agent["seconds"] for agent in plan["agents"].values())
    assert 0 < none < notes < hybrid < plan["seconds"] < none + notes + hybrid
    assert plan["questions"] == 2 and not (tmp_path / "run").exists()


def test_rules_that_differ_only_in_a_closure_share_no_reading(model, tokenizer, settings, tmp_path):
    runner, names = EpisodeRunner(model, tokenizer, "tiny", 0), set()
    for momentum in (0, 0.9):
        rule = replace(settings.sgd, optimizer=lambda rate, m=momentum: optax.sgd(rate, m))
        runner.text_agent(agent := jaxmem.make_agent("weights", settings, rule), lambda *_: None)
        names.add(runner._snapshot(agent, tmp_path))
    assert len(names) == 2


def test_batches_shrink_to_fit_the_device():
    agent = jaxmem.make_agent("hybrid", jaxmem.override(jaxmem.Settings(), ["answering.batch=512"]))
    small, large = (fitted(agent, QWEN3_4B, 2, gigabytes * 10**9) for gigabytes in (24, 800))
    assert 1 < batches_of(small).questions < 512 and large == agent
    assert 8e9 < peak_bytes(small, QWEN3_4B, 2, 512) < 24e9


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_experiment_file_names_agents_that_can_be_built(path):
    run = jaxmem.read_experiment(path, benchmark="recall" if path.stem == "common" else None)
    specs = make_specs(run["agents"], run["control"], run["settings"])
    assert len({replace(e.agent, name="") for e in specs}) == len(run["agents"])
    assert ("Qwen3" if path.parent.name == "paper" else "SmolLM2") in run["model"]


def test_a_file_that_extends_itself_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text('extends = "b.toml"')
    (tmp_path / "b.toml").write_text('extends = "a.toml"')
    with pytest.raises(jaxmem.InputError, match="extends itself"):
        jaxmem.read_experiment(tmp_path / "a.toml")


@pytest.mark.parametrize("benchmark", [*RECORDS, "recall", "locomo"])
def test_a_tfds_builder_gives_back_the_episodes(benchmark, tmp_path, locomo):
    data = {"recall": None, "locomo": locomo}.get(benchmark, tmp_path / "data.jsonl")
    write_lines(tmp_path / "data.jsonl", RECORDS.get(benchmark, []))
    builder = jaxmem.dataset_builder(benchmark, tmp_path, data=data, settings=["recall.facts=16"])
    builder.download_and_prepare()
    example = builder.as_data_source("test")[0]
    words = {"longmemeval": "pet", "search": "tower", "clbench": "Plim", "recall": "?"}
    assert words.get(benchmark, "Ada").encode() in example["questions"]["text"][0]
    assert (len(example["turns"]["text"]) == 0) == (benchmark == "search")


@pytest.mark.parametrize("name", ["longmemeval", "clbench", "locomo"])
def test_a_run_gets_the_same_episodes_from_tfds_and_parses_its_file_once(
    name, tmp_path, locomo, monkeypatch
):
    records = [{"question_id": "broken"}, *RECORDS.get(name, [])]
    data = locomo if name == "locomo" else write_lines(tmp_path / "data.jsonl", records)
    benchmark = find_benchmark(name)
    request = benchmark.request(data, benchmark.settings, 0, None)
    episodes = benchmark.episodes(request)
    assert benchmark.served(request) == episodes and bool(episodes[0].error) == (name != "locomo")
    with monkeypatch.context() as patch:
        patch.setattr(jaxmem.Benchmark, "episodes", None)
        assert benchmark.served(request) == episodes
    data.write_text(data.read_text().replace("LABEL", "OTHER").replace("kayak", "canoe"))
    assert benchmark.served(request) == benchmark.episodes(request) != episodes
    monkeypatch.setenv("JAXMEM_CACHE", str(data))  # a cache that cannot be written
    assert benchmark.served(request) == benchmark.episodes(request)


def test_a_run_of_version_0_1_with_a_users_agent_is_the_same_run(tmp_path):
    """Never make this fixture again: it stands for the runs that users have."""
    references = Path(__file__).parents[1] / "references"
    old = shutil.copytree(references / "run-v1", tmp_path / "old")
    settings = jaxmem.override(jaxmem.Settings(), ["answering.max_tokens=4"])

    def run(agent):
        data, model = old / "episodes.jsonl", references / "memory-v1/model"
        agents = [replace(jaxmem.make_agent(agent, settings), name="mine")]
        return jaxmem.evaluate(
            "episodes", old / "run", data=data, model=model, settings=settings, agents=agents
        )

    assert run("retrieval") == json.loads((references / "run-v1/run/results.json").read_text())
    with pytest.raises(jaxmem.InputError, match="its variants is"):
        run("notes")
