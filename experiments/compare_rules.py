"""The write rules on `recall`: an ablation of `graft`, and recall against the facts written.

    python -m experiments.compare_rules [--model NAME] [--run DIR]

Each row is kept once it is measured, in a folder for the model and the default settings, so the
same command resumes. A reply counts if it contains the answer.
"""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from matplotlib.figure import Figure

import jaxmem
from jaxmem.batching import take
from jaxmem.data import recall
from jaxmem.data.episodes import Question
from jaxmem.data.files import checksum, read_json_object, write_text
from jaxmem.data.progress import Report, show_progress, within
from jaxmem.evaluation.metrics import contains
from jaxmem.evaluation.scoring import bootstrap_interval
from jaxmem.memory.graft import Graft, GraftParams
from jaxmem.memory.rule import write
from jaxmem.rollout.text_io import ReadResult
from jaxmem.settings import to_toml

KEY = jax.random.key(0)
SETTINGS = ["context_spans=16", "answering.max_tokens=8", "answering.batch=64"]
RULES = ["graft", "ridge", "sgd"]
SIZES = [32, 128, 256]
SAMPLE = 64
COLUMNS = {
    "as_written": recall.AS_WRITTEN,
    "reworded": recall.REWORDED,
    "corrected": recall.CORRECTED,
    "general": recall.GENERAL,
}
Scores = dict[str, list[float]]


def variants(create: Callable[..., jaxmem.TextAgent]) -> dict[str, Callable[[], jaxmem.TextAgent]]:
    def changed(change: Callable[[GraftParams], GraftParams]) -> jaxmem.TextAgent:
        """Parameters are arguments of the compiled scan, so this compiles nothing."""
        graft = create("graft")
        return replace(graft, params=graft.params._replace(rule=change(graft.params.rule)))

    def no_rewording(_: GraftParams) -> GraftParams:
        return create("graft", "graft.rewording=0").params.rule

    def no_threshold(params: GraftParams) -> GraftParams:
        return params._replace(threshold=1e-6 * params.threshold)

    def shared_neurons() -> jaxmem.TextAgent:
        """So few that most of them hold two tokens."""
        graft = create("graft")
        reading = replace(graft.agent.reading, rule=Graft(neurons=320))
        return replace(graft, agent=replace(graft.agent, reading=reading))

    return {
        "graft": partial(create, "graft"),
        "no_rewording": partial(changed, no_rewording),
        "no_threshold": partial(changed, no_threshold),
        "shared_neurons": shared_neurons,
        "ridge": partial(create, "ridge"),
    }


def ask(reader: jaxmem.TextAgent, known: ReadResult, **parts: Sequence[Question]) -> Scores:
    texts = [question.text for part in parts.values() for question in part]
    answers = iter(reader.ask(known, texts))
    return {name: [contains(next(answers).text, q) for q in part] for name, part in parts.items()}


def of(questions: Sequence[Question], category: int) -> list[Question]:
    return [question for question in questions if question.category == category]


def ablation_row(reader: jaxmem.TextAgent, report: Report) -> Scores:
    episode = recall.recall_episode(recall.Recall(), 0, 0)
    parts = {name: of(episode.questions, category) for name, category in COLUMNS.items()}
    own, other = (reader.read(t, KEY, report=report) for t in (episode.turns, episode.unrelated))
    report("answering", 0, 1)
    return ask(reader, other, control=parts["reworded"]) | ask(reader, own, **parts)


def unwritten_row(reader: jaxmem.TextAgent) -> Scores:
    part = partial(of, recall.recall_episode(recall.Recall(), 0, 0).questions)
    return ask(reader, reader.read([], KEY), **{n: part(c) for n, c in COLUMNS.items()})


def curve(reader: jaxmem.TextAgent, report: Report) -> dict[str, Scores]:
    """One stream, asked at several points. The control asks for facts that are yet to come."""
    episode = recall.recall_episode(recall.Recall(SIZES[-1] + 2 * SAMPLE), 0, 0)
    written, reworded = (of(episode.questions, c) for c in (recall.AS_WRITTEN, recall.REWORDED))
    arrival = {turn.pair: n for n, turn in enumerate(episode.turns)}
    rule, params, known = reader.agent.reading.rule, reader.params, reader.read([], KEY)
    lesson = reader.lesson([turn.pair for turn in episode.turns])
    memory, points = known.state.memory, {}
    for end in range(recall.WRITE, SIZES[-1] + 1, recall.WRITE):
        report("writing", end, SIZES[-1])
        rows = take(lesson.rows, slice(end - recall.WRITE, end))
        memory, _ = write(rule, params.model, params.rule, memory, lesson.replace(rows=rows))
        jax.block_until_ready(memory)
        if end in SIZES:
            taught = [n for n, q in enumerate(written) if arrival[q.text, q.answer] < end]
            taught = random.Random(0).sample(taught, min(SAMPLE, len(taught)))
            points[str(end)] = ask(
                reader,
                replace(known, state=known.state._replace(memory=memory)),
                as_written=[written[n] for n in taught],
                reworded=[reworded[n] for n in taught],
                control=reworded[-SAMPLE:],
                general=of(episode.questions, recall.GENERAL)[::2],
            )
    return points


def means(scores: Scores) -> dict[str, float]:
    shares = {name: round(100 * float(np.mean(values)), 1) for name, values in scores.items()}
    return shares | {"n": len(scores["reworded"])}


def plot(curves: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    titles = {"as_written": "as written", "reworded": "reworded", "general": "general knowledge"}
    panels = figure.subplots(1, len(titles))
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for rule, points in curves.items():
            [line] = axes.plot(SIZES, [p[key] for p in points.values()], "o-", label=rule)
            if key == "reworded":
                control = [point["control"] for point in points.values()]
                axes.plot(SIZES, control, ":", color=line.get_color(), label=f"{rule}, not taught")
        axes.set(xscale="log", xlabel="facts written", ylim=(-3, 103), ylabel=f"{title}, % right")
        axes.set_xticks(SIZES, map(str, SIZES))
        axes.minorticks_off()
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", run: Path = Path("runs/compare_rules")
) -> None:
    run /= f"{Path(model).name}-{checksum(to_toml(jaxmem.Settings())):08x}"
    decoder, tokenizer = jaxmem.load_model(model), jaxmem.load_tokenizer(model)

    @cache
    def create(rule: str, *changes: str) -> jaxmem.TextAgent:
        settings = jaxmem.override(jaxmem.Settings(), [*SETTINGS, f"rule={rule}", *changes])
        agent = jaxmem.make_agent("weights", settings)
        return jaxmem.TextAgent.create(agent, decoder, tokenizer, KEY)

    def kept(name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = run / f"{name}.json"
        if not path.exists():
            write_text(path, json.dumps(measure()))
        return read_json_object(path)

    with show_progress() as report:
        rows = {"no_write": kept("no_write", lambda: unwritten_row(create("graft")))}
        for name, make in variants(create).items():
            rows[name] = kept(name, lambda m=make, n=name: ablation_row(m(), within(n, report)))
        streams = {
            rule: kept(f"{rule} curve", lambda r=rule: curve(create(r), within(r, report)))
            for rule in RULES
        }

    def intervals(row: Scores) -> dict[str, Any]:
        gains = {key: np.subtract(rows["graft"][key], row[key]) for key in ("reworded", "general")}
        return {key: bootstrap_interval(list(gain)) for key, gain in gains.items()}

    table = {name: means(row) | {"graft_minus_this": intervals(row)} for name, row in rows.items()}
    curves = {rule: {n: means(x) for n, x in points.items()} for rule, points in streams.items()}
    results = {"model": model, "ablation": table, "curves": curves}
    write_text(run / "comparison.json", json.dumps(results) + "\n")
    plot(curves, run / "comparison.png")
    for name, row in [*table.items(), *curves.items()]:
        print(name, json.dumps(row))
    print(f"The results are in {run}.")


if __name__ == "__main__":
    tyro.cli(main)
