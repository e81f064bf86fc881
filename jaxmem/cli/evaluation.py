"""The commands that measure agents: `eval`, `score`, `compare`, and `profile` for their users."""

import json as json_module
from pathlib import Path
from typing import Annotated, Any

import tyro

from jaxmem.cli.options import Assignments, Extractor, Rule, with_extractor, with_rule
from jaxmem.data.hub import DEFAULT_MODEL

BenchmarkName = Annotated[
    str,
    tyro.conf.arg(
        metavar="BENCHMARK",
        help="locomo, longmemeval, search, clbench, squad, recall, zsre, personal, gsm8k, "
        "passages, eibench, chronos, outbound, episodes (your own file), or module:factory.",
    ),
]


def evaluate(
    benchmark: BenchmarkName = "",
    /,
    out: Path | None = None,
    config: Path | None = None,
    data: Path | None = None,
    model: str | None = None,
    agents: tuple[str, ...] | None = None,
    control: bool = False,
    limit: int | None = None,
    max_questions: int | None = None,
    seed: int | None = None,
    rule: Rule = None,
    extractor: Extractor = None,
    dry_run: bool = False,
    set: Assignments = (),
) -> None:
    """Run agents on a benchmark. Run the same command again to resume.

    Args:
        out: The folder for the results. Without it, runs/BENCHMARK or runs/CONFIG.
        config: A TOML file of settings, and of any of these arguments.
        data: The benchmark's file. Without it, it is downloaded.
        model: A Hugging Face id or a folder. Without it, SmolLM2-360M-Instruct.
        agents: Any of none, window, summary, retrieval, linked, notes, managed, text, tmem,
            weights, hybrid (the default), oracle and module:factory. NAME-control runs it again
            with a memory of unrelated text, and LABEL=NAME+KEY=VALUE is a variant with its own
            settings.
        control: Give every agent its control.
        limit: Take the first so many episodes. For recall, generate so many.
        max_questions: Sample so many questions from each episode.
        seed: Seeds all sampling, of questions too. Without it, 0.
        dry_run: Load no weights, and print an estimate of the time and the memory.
    """
    from jaxmem.cli.scores import print_estimate, print_results
    from jaxmem.data.cache import keep_compilations
    from jaxmem.data.progress import show_progress
    from jaxmem.evaluation.experiment import read_experiment
    from jaxmem.evaluation.runner import evaluate

    given = {"data": data, "model": model, "agents": agents, "control": control or None}
    counts = {"limit": limit, "max_questions": max_questions, "seed": seed}
    arguments = read_experiment(config, with_extractor(with_rule(set, rule), extractor), benchmark)
    arguments |= {name: value for name, value in (given | counts).items() if value is not None}
    out = out or Path(
        "runs",
        config.stem if config and not benchmark else arguments["benchmark"].replace(":", "."),
    )
    keep_compilations()
    with show_progress() as report:
        results = evaluate(out=out, dry_run=dry_run, report=report, **arguments)
    if dry_run:
        print_estimate(results)
    else:
        print_results(results, out)


def score(
    benchmark: BenchmarkName,
    /,
    predictions: Path,
    data: Path | None = None,
    agent: str | None = None,
    json: bool = False,
    config: Path | None = None,
    limit: int | None = None,
    seed: int | None = None,
    set: Assignments = (),
) -> None:
    """Score a file of predictions with a benchmark's official metric.

    Args:
        data: The benchmark's file. Without it, it is downloaded.
        predictions: JSON Lines of id and prediction.
        agent: Whose predictions to score, if the file holds several agents'.
        json: Print JSON, with the score of each prediction.
        config: The run's TOML file.
        limit: For recall, the run's --limit.
        seed: For recall, the run's --seed.
    """
    from jaxmem.data.progress import show_progress
    from jaxmem.evaluation.experiment import read_experiment
    from jaxmem.evaluation.predictions import score

    run = read_experiment(config, set, benchmark)
    given = {"data": data, "limit": limit, "seed": seed, "settings": None}
    arguments: dict[str, Any] = {
        name: run[name] if value is None else value for name, value in given.items()
    }
    with show_progress() as report:
        scores = score(benchmark, predictions, agent=agent, report=report, **arguments)
    if json:
        print(json_module.dumps(scores))
    else:
        from jaxmem.cli.scores import print_scores

        print_scores(scores)


def compare(
    runs: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="RUN")],
    /,
    out: Path = Path("runs/comparison"),
    benchmark: str | None = None,
    data: Path | None = None,
    set: Assignments = (),
) -> None:
    """Set runs, or other systems' predictions, side by side.

    Args:
        runs: Folders of runs, and files of predictions.
        out: The folder for the comparison.
        benchmark: Needed only if there is no run among them.
        data: The benchmark's file, to score files of predictions with.
    """
    from jaxmem.cli.scores import print_results
    from jaxmem.data.progress import show_progress
    from jaxmem.evaluation.compare import compare

    with show_progress() as report:
        results = compare(runs, out, benchmark=benchmark, data=data, settings=set, report=report)
    print_results(results, out)


def profile(
    chat: Annotated[Path, tyro.conf.arg(metavar="FILE")],
    /,
    out: Path,
    speaker: str = "user",
    model: str = DEFAULT_MODEL,
    seed: int = 0,
    set: Assignments = (),
) -> None:
    """Evolve a simulated user's profile from a real chat. Run the same command again to resume.

    Args:
        chat: Messages, in any layout that `learn` reads.
        out: The JSON file for the profile. Pass it to `eval` or `train` as user.profile.
        speaker: The name or the role of the person to describe.
        model: A Hugging Face id or a folder, unless user.model names another.
        seed: Seeds all sampling.
    """
    from jaxmem.data.progress import show_progress
    from jaxmem.settings import override
    from jaxmem.users.profiles import Profiling, evolve_profile

    settings = override(Profiling(), set)
    with show_progress() as report:
        result = evolve_profile(
            chat, out, speaker=speaker, model=model, settings=settings, seed=seed, report=report
        )
    scores = ", ".join(f"{100 * version['likeness']:.1f}" for version in result["versions"])
    print(
        f"{result['profile']}\nF1 with the real turns, by version: {scores}. The best is in {out}."
    )
