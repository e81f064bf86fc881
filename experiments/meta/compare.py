"""The sgd rule as each kind of meta-gradient learns it, and untrained starts at their best rates.

    python -m experiments.meta.compare [--config FILE] [--run DIR]

It trains first, or resumes. Starts are tuned on the `tune` split of `recall`, and figures come from
`report`: new people, new wordings and some new relations. An answer is right if greedy decoding
gives exactly the value and stops. The control is the same rule with another episode in its memory.
"""

import json
import time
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
from jaxmem.data.examples import Example, recall_quiz
from jaxmem.data.json_records import read_records
from jaxmem.data.progress import show_progress, within
from jaxmem.evaluation.scoring import bootstrap_interval
from jaxmem.memory.calibration import whitening
from jaxmem.memory.sgd import SgdParams
from jaxmem.rollout.params import prepare_writer
from jaxmem.training.cached_tasks import CachedTasks, measure_cached, with_shortlist
from jaxmem.training.config import Meta
from jaxmem.training.folder import fingerprint
from jaxmem.training.splits import load_examples

KEY = jax.random.key(0)
HERE = Path(__file__).parent
RUNS = {
    "exact": [],
    "truncated": ["meta.unrolling.mode=truncated"],
    "first_order": ["meta.unrolling.mode=first_order"],
    "exact, from 8 times the rate, unclipped": ["sgd.learning_rate=2400", "optimizer.clip=1e9"],
}
TUNE_EPISODES = 8


def best_rate(recall: Any, start: SgdParams, rate: float) -> tuple[tuple[float, float], SgdParams]:
    """Doubles the rate until recall, or at a tie the loss, has been worse twice."""
    tried: list[tuple[tuple[float, float], SgdParams]] = []
    while len(tried) < 3 or max(x for x, _ in tried[-2:]) > max(x for x, _ in tried[:-2]):
        params = start._replace(learning_rate=jnp.float32(rate * 2 ** len(tried)))
        metrics = recall(params)
        tried.append(((metrics["recall"].mean(), -metrics["loss"].mean()), params))
    return max(tried, key=lambda x: x[0])


def gradient_costs(config: jaxmem.Training, *arguments: Any) -> dict[str, float]:
    """Of one batch's gradient. The memory is that of XLA's temporary buffers."""

    def loss(model: Any, params: SgdParams, table: Any, tasks: Any) -> jax.Array:
        return jax.vmap(partial(measure_cached, config, model, params, table))(tasks)["loss"].mean()

    compiled, times = jax.jit(jax.grad(loss, 1)).lower(*arguments).compile(), []
    for _ in range(11):
        began = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - began)
    memory: Any = compiled.memory_analysis()
    return {"seconds": float(np.median(times)), "megabytes": memory.temp_size_in_bytes / 1e6}


def plot(folders: dict[str, Path], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    recall, norm = figure.subplots(1, 2)
    for name, folder in folders.items():
        tune, steps = (
            [line for _, line in read_records(folder / f"{log}.jsonl")]
            for log in ("held_out", "metrics")
        )
        recall.plot([x["step"] for x in tune], [100 * x["recall"] for x in tune], "o-", label=name)
        norm.semilogy(np.array([x["gradient_norm"] for x in steps], float), linewidth=0.5)
    recall.set(xlabel="outer step", ylabel="reworded recall on tune, %", ylim=(0, 100))
    norm.set(xlabel="outer step", ylabel="norm of the meta-gradient")
    recall.legend(fontsize="small")
    figure.savefig(path, dpi=100)


def main(
    config: Path = HERE / "recipe.toml", run: Path = Path("runs/meta"), episodes: int = 32
) -> None:
    training = jaxmem.override(jaxmem.Training(), [], config)
    configs = {name: jaxmem.override(training, changes) for name, changes in RUNS.items()}
    folders = {name: run / str(number) for number, name in enumerate(RUNS)}
    splits = load_examples(training)
    test = [recall_quiz(replace(training.recall, split="report"), 0, n) for n in range(episodes)]
    with show_progress() as report:
        for name in RUNS:
            jaxmem.train(configs[name], folders[name], report=within(name, report))
        model = jaxmem.load_model(training.model, training.dtype)
        tokenizer = jaxmem.load_tokenizer(training.model)

        def prepared(config: jaxmem.Training = training, **changes: Any) -> Any:
            settings = replace(config, sgd=replace(config.sgd, **changes), meta=Meta())
            return prepare_writer(settings, model, tokenizer, KEY)

        examples, writer = [*splits["train"], *splits["held_out"], *test], prepared()
        cache = CachedTasks(
            training, writer, tokenizer, examples, fingerprint(training, run), report
        )

    measured = partial(jax.jit(measure_cached, static_argnums=0), training, model)

    def measure(examples: Sequence[Example], params: SgdParams) -> dict[str, np.ndarray]:
        each = [measured(params, cache.table, take(cache([x]), 0)) for x in examples]
        return jax.tree.map(lambda *values: np.array(values), *each)

    tuned = partial(best_rate, partial(measure, splits["held_out"][:TUNE_EPISODES]))
    keys, random = cache.taught_keys(splits["train"]), writer.rule
    whitened = {}
    for damping in (1.0, 0.1, 0.01):
        basis = whitening(keys.T @ keys / len(keys), damping)
        subspace = {site: basis @ a for site, a in random.subspace.items()}
        whitened[damping] = tuned(random._replace(subspace=subspace), 400)
    damping = max(whitened, key=lambda damping: whitened[damping][0])
    rules = {
        "the paper's SVD start": tuned(prepared(subspace="svd").rule, 0.002)[1],
        (start := f"whitened, with a damping of {damping}"): whitened[damping][1],
    } | {
        name: prepared(configs[name], learned=x / "rule.safetensors").rule
        for name, x in folders.items()
    }

    kinds = {
        "as_written": [x | {"asked": x["taught"]} for x in test],
        "control": [x | {"taught": test[n - 1]["taught"]} for n, x in enumerate(test)],
    }
    reworded = {name: measure(test, params)["recall"] for name, params in rules.items()}
    table = with_shortlist(model, cache.table, training.meta.shortlist)
    batch = cache(splits["train"][: training.batch])
    for name, params in rules.items():
        row = {kind: 100 * measure(x, params)["recall"].mean() for kind, x in kinds.items()}
        row |= {"reworded": 100 * reworded[name].mean(), "rate": params.learning_rate}
        row |= gradient_costs(configs[name], model, params, table, batch) if name in RUNS else {}
        # Over episodes, since the questions of one share a memory.
        gains = {
            "minus_whitened": bootstrap_interval(list(reworded[name] - reworded[start])),
            "exact_minus_this": bootstrap_interval(list(reworded["exact"] - reworded[name])),
        }
        print(name, json.dumps({k: float(f"{x:.3g}") for k, x in row.items()} | gains), flush=True)
    plot(folders, run / "comparison.png")


if __name__ == "__main__":
    tyro.cli(main)
