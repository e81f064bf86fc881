"""The `jaxmem` command. Each subcommand imports what it needs, so that `--help` is instant."""

import json as json_module
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

from jaxmem.errors import InputError
from jaxmem.host.hub import DEFAULT_MODEL

Assignments = Annotated[
    tyro.conf.UseAppendAction[tuple[str, ...]],
    tyro.conf.arg(metavar="KEY=VALUE", help="Change a setting. May be given many times."),
]
BenchmarkName = Annotated[str, tyro.conf.arg(metavar="BENCHMARK", help="locomo")]


def demo(model: str = DEFAULT_MODEL, seed: int = 0, set: Assignments = ()) -> None:
    """Read a bundled chat into fast weights, then answer from them with the chat gone.

    Args:
        model: A Hugging Face id or a folder.
        seed: Seeds all sampling.
    """
    from jaxmem.cli.printing import print_demo
    from jaxmem.demo import run_demo
    from jaxmem.host.progress import show_progress
    from jaxmem.rollout.agents import Settings
    from jaxmem.settings import override

    settings = override(Settings(), set)
    with show_progress() as report:
        result = run_demo(model, settings=settings, seed=seed, report=report)
    print_demo(result)


def evaluate(
    benchmark: BenchmarkName,
    /,
    out: Path | None = None,
    data: Path | None = None,
    model: str = DEFAULT_MODEL,
    agents: tuple[str, ...] = ("hybrid",),
    limit: int | None = None,
    max_questions: int | None = None,
    seed: int = 0,
    set: Assignments = (),
) -> None:
    """Run agents on a benchmark. Run the same command again to resume.

    Args:
        out: The folder for the results. Without it, runs/BENCHMARK.
        data: The benchmark's file.
        model: A Hugging Face id or a folder.
        agents: Any of none, window, retrieval, notes, tmem, weights and hybrid.
        limit: Take the first so many episodes.
        max_questions: Sample so many questions from each episode.
        seed: Seeds all sampling, of questions too.
    """
    from jaxmem.cli.printing import print_results
    from jaxmem.evaluation.runner import evaluate
    from jaxmem.host.progress import show_progress
    from jaxmem.rollout.agents import Settings
    from jaxmem.settings import override

    settings, out = override(Settings(), set), out or Path("runs", benchmark)
    with show_progress() as report:
        results = evaluate(
            benchmark,
            out,
            data=data,
            model=model,
            agents=agents,
            limit=limit,
            max_questions=max_questions,
            settings=settings,
            seed=seed,
            report=report,
        )
    print_results(results, out)


def score(
    benchmark: BenchmarkName,
    /,
    data: Path,
    predictions: Path,
    agent: str | None = None,
    json: bool = False,
) -> None:
    """Score a file of predictions with a benchmark's official metric.

    Args:
        data: The benchmark's file.
        predictions: JSON Lines of id and prediction.
        agent: Whose predictions to score, if the file holds several agents'.
        json: Print JSON, with the score of each prediction.
    """
    from jaxmem.evaluation.scoring import score

    scores = score(benchmark, data, predictions, agent=agent)
    if json:
        print(json_module.dumps(scores))
    else:
        from jaxmem.cli.printing import print_scores

        print_scores(scores)


class _Warnings(logging.Handler):
    """Looks `sys.stderr` up each time, because a progress bar replaces it to stay in place."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {record.getMessage()}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    logger = logging.getLogger("jaxmem")
    logger.handlers, logger.propagate = [_Warnings()], False
    try:
        tyro.extras.subcommand_cli_from_dict(
            {"demo": demo, "eval": evaluate, "score": score},
            prog="jaxmem",
            description="Memory in a language model's weights.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        )
    except InputError as error:
        print(f"jaxmem: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("jaxmem: interrupted.", file=sys.stderr)
        sys.exit(130)
