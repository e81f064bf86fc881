"""A meta-learned sgd rule against untrained starts, each at its best learning rate.

    python -m experiments.meta_compare [--config FILE] [--run DIR]

It trains first, or resumes. Rates are chosen on the `tune` split of `recall`, and figures come from
`report`: new people, new wordings and some new relations. An answer is right if greedy decoding
gives exactly the value and stops. The control is the same rule with another episode in its memory.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from matplotlib.figure import Figure

import jaxmem
from jaxmem.batching import take
from jaxmem.data.examples import recall_quiz
from jaxmem.data.json_records import read_records
from jaxmem.data.progress import Report, show_progress, within
from jaxmem.evaluation.scoring import bootstrap_interval
from jaxmem.memory.rows import WriteBatch, make_lesson
from jaxmem.memory.sgd import Sgd, SgdParams
from jaxmem.training.meta import TaskEncoder

KEY = jax.random.key(0)
HERE = Path(__file__).parent
Episodes = Sequence[Sequence[WriteBatch]]
"""Each is what is taught, and what is asked."""


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def episodes(reader: jaxmem.TextAgent, config: jaxmem.Training, split: str, count: int) -> Episodes:
    recall = jaxmem.override(config.recall, [f"split={split}"])
    examples = [recall_quiz(recall, 0, number) for number in range(count)]
    tasks = TaskEncoder(reader.tokenizer, examples)(examples)
    lesson = partial(make_lesson, reader.params.template, reader.params.end)
    return [[lesson(pairs) for pairs in take(tasks, number)] for number in range(count)]


# Under `vmap` over the rule's parameters, all candidates share one pass through the trunk.
@partial(jax.jit, static_argnames="rule")
def memories(rule: Sgd, model: Any, candidates: SgdParams, taught: WriteBatch) -> Any:
    return jax.vmap(lambda p: jaxmem.write_all(rule, model, p, taught)[0].fast_weights)(candidates)


quizzes = jax.jit(jax.vmap(jaxmem.quiz, (None, 0, None)))


def sweep(
    rule: Sgd, model: Any, start: SgdParams, centre: float, tune: Episodes, report: Report
) -> dict[float, float]:
    """Reworded recall by rate, best first, in steps of √10 until the best is not at an end."""
    scores: dict[float, tuple[float, float]] = {}
    powers = np.arange(-2, 3)
    while True:
        rates = [float(f"{centre * 10 ** (power / 2):.3g}") for power in powers]
        candidates = stack([start._replace(learning_rate=jnp.float32(rate)) for rate in rates])
        results = []
        for number, (taught, asked) in enumerate(tune):
            report(f"rates {rates[0]} to {rates[-1]}", number, len(tune))
            result = quizzes(model, memories(rule, model, candidates, taught), asked)
            results.append(jax.device_get(result))
        losses, right = stack(results)
        for index, rate in enumerate(rates):
            scores[rate] = 100 * float(right[:, index].mean()), -float(losses[:, index].mean())
        best = max(scores, key=scores.__getitem__)
        if best not in (rates[0], rates[-1]) or min(scores) < best < max(scores):
            return {rate: scores[rate][0] for rate in sorted(scores, key=scores.__getitem__)[::-1]}
        powers += 5 if best == rates[-1] else -5


def measure(
    rule: Sgd, model: Any, candidates: dict[str, SgdParams], test: Episodes, report: Report
) -> dict[str, dict[str, np.ndarray]]:
    """For each candidate and measure, the share of each episode's questions that are right."""
    stacked, count = stack(list(candidates.values())), len(candidates)
    shares: list[dict[str, np.ndarray]] = []
    other = memories(rule, model, stacked, test[-1][0])
    for number, (taught, asked) in enumerate(test):
        report("measuring", number, len(test))
        own = memories(rule, model, stacked, taught)
        both = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), own, other)
        written, reworded = (quizzes(model, both, x).right.mean(1) for x in (taught, asked))
        shares.append(
            {
                "as_written": written[:count],
                "reworded": reworded[:count],
                "control": reworded[count:],
            }
        )
        other = jax.block_until_ready(own)
    table = jax.device_get(stack(shares))
    return {name: take(jax.tree.map(np.transpose, table), n) for n, name in enumerate(candidates)}


def plot(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    loss, recall, rates = figure.subplots(1, 3)
    for axes, key, scale in ((loss, "loss", 1), (recall, "recall", 100)):
        for name, style in (("training", {"alpha": 0.4}), ("tune", {"marker": "o"})):
            curve = results["curves"][name]
            axes.plot(curve["step"], scale * np.array(curve[key], float), label=name, **style)
    for name, scores in results["sweeps"].items():
        rates.semilogx(*zip(*sorted(scores.items()), strict=True), marker="o", label=name)
    loss.set(xlabel="outer step", ylabel="loss on reworded questions")
    recall.set(xlabel="outer step", ylabel="reworded recall, %", ylim=(0, 100))
    rates.set(xlabel="inner learning rate", ylabel="reworded recall on tune, %", ylim=(0, 100))
    loss.legend()
    rates.legend()
    figure.savefig(path, dpi=90)


def main(
    config: Path = HERE / "meta_smollm.toml",
    run: Path = Path("runs/meta_smollm"),
    tune_episodes: int = 4,
    report_episodes: int = 12,
) -> None:
    training = jaxmem.override(jaxmem.Training(), [], config)
    with show_progress() as report:
        jaxmem.train(training, run, report=report)
        model, tokenizer = jaxmem.load_model(training.model), jaxmem.load_tokenizer(training.model)
        reader = jaxmem.TextAgent.create(jaxmem.make_agent("tmem", training), model, tokenizer, KEY)
        tune = episodes(reader, training, "tune", tune_episodes)
        test = episodes(reader, training, "report", report_episodes)

        rule = training.sgd

        def prepared(**changes: Any) -> SgdParams:
            return replace(rule, **changes).prepare(model, tune[0][0], KEY)

        starts = {  # with the middle of the first sweep
            "svd": (prepared(subspace="svd"), 0.01),
            "random": (prepared(subspace="random"), 3.0),
            "whitened": (prepared(learned=run / "start.safetensors"), 1000.0),
        }
        sweeps, tuned = {}, {}
        for name, (start, centre) in starts.items():
            sweeps[name] = sweep(rule, model, start, centre, tune, within(name, report))
            tuned[name] = start._replace(learning_rate=jnp.float32(next(iter(sweeps[name]))))
        tuned["learned"] = prepared(learned=run / "rule.safetensors")
        shares = measure(rule, model, tuned, test, report)

    def curve(name: str) -> dict[str, list[float]]:
        lines = [line for _, line in read_records(run / name)]
        return {key: [round(line[key], 3) for line in lines] for key in ("step", "loss", "recall")}

    table = {
        name: {key: round(100 * float(x.mean()), 1) for key, x in mine.items()}
        | {
            "learning_rate": float(f"{tuned[name].learning_rate:.3g}"),
            # Over episodes, since the questions of one share a memory.
            "learned_minus_this": bootstrap_interval(
                list(shares["learned"]["reworded"] - mine["reworded"])
            ),
        }
        for name, mine in shares.items()
    }
    curves = {"training": curve("metrics.jsonl"), "tune": curve("held_out.jsonl")}
    results = {"report": table, "sweeps": sweeps, "curves": curves}
    (run / "comparison.json").write_text(json.dumps(results) + "\n")
    plot(results, run / "comparison.png")
    for name, row in table.items():
        print(name, json.dumps(row))


if __name__ == "__main__":
    tyro.cli(main)
