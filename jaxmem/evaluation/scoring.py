"""From predictions to a benchmark's scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxmem.data.episodes import Question
from jaxmem.errors import require, unknown
from jaxmem.evaluation.benchmarks import Benchmark, Request, find_benchmark
from jaxmem.evaluation.metrics import contains
from jaxmem.host.files import read_records
from jaxmem.rollout.agents import Settings


def percent(scores: Sequence[float]) -> float | None:
    return 100 * float(np.mean(scores)) if scores else None


def bootstrap_interval(scores: Sequence[float], resamples: int = 2000) -> list[float] | None:
    """The 95% interval of the mean over questions, in percent."""
    if not scores:
        return None
    means = np.random.default_rng(0).choice(scores, (resamples, len(scores))).mean(1)
    return np.percentile(100 * means, [2.5, 97.5]).tolist()


def summarise(benchmark: Benchmark, predictions: Mapping[Question, str]) -> dict[str, Any]:
    """The scores of the headline categories, then of each category and group."""

    def scores(questions: Sequence[Question]) -> dict[str, Any]:
        named = {"f1": benchmark.f1, "em": benchmark.em, "contains": contains}
        means = {k: percent([f(predictions[q], q) for q in questions]) for k, f in named.items()}
        return {"n": len(questions), **means}

    headline = [question for question in predictions if question.category not in benchmark.apart]
    groups = dict.fromkeys(group for question in predictions for group in question.groups)
    return scores(headline) | {
        "f1_interval": bootstrap_interval([benchmark.f1(predictions[q], q) for q in headline]),
        "categories": {
            str(number): {"name": name, **scores(questions)}
            for number, name in benchmark.categories.items()
            if (questions := [q for q in predictions if q.category == number])
        },
        "groups": {name: scores([q for q in predictions if name in q.groups]) for name in groups},
    }


def score(
    benchmark: str,
    predictions: str | Path,
    *,
    data: str | Path | None = None,
    agent: str | None = None,
    limit: int | None = None,
    settings: Settings | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Scores a JSON Lines file of `{"id", "prediction"}`. `agent` picks one of a run's agents.

    `recall` is generated again from `limit`, `settings` and `seed`, so give those of the run.

    Returns:
        `n`, `f1`, `em` and `contains` (0 to 100) of the headline categories, `categories`,
        `groups`, and in `scores` each prediction's own F1 (0 to 1).
    """
    found = find_benchmark(benchmark)
    episodes = found.episodes(Request(data, settings or Settings(), seed, limit))
    questions = {question.id: question for episode in episodes for question in episode.questions}
    texts: dict[Question, str] = {}
    for place, record in _records_of(Path(predictions), agent):
        for key in ("id", "prediction"):
            require(
                type(record.get(key)) in (str, int, float),
                f'{place}: "{key}" is missing or is not text.',
            )
        name = str(record["id"]).strip()
        require(
            name in questions,
            f"{place}: {data or benchmark} has no question {name!r}. Its ids look like "
            f"{next(iter(questions), '')!r}."
            + " Give the run's --seed, --limit and recall settings."
            * (data is None),
        )
        require(questions[name] not in texts, f"{place}: a second prediction for {name}.")
        texts[questions[name]] = str(record["prediction"])
    scores = {question.id: found.f1(text, question) for question, text in texts.items()}
    return summarise(found, texts) | {"scores": scores}


def _records_of(path: Path, agent: str | None) -> list[tuple[str, dict[str, Any]]]:
    records = list(read_records(path))
    require(bool(records), f"{path} holds no predictions.")
    agents = list(dict.fromkeys(str(record["agent"]) for _, record in records if "agent" in record))
    if agent is None:
        require(len(agents) < 2, f"{path} holds {', '.join(agents)}. Choose one with --agent.")
        return records
    require(bool(agents), f"{path} names no agents. Leave out --agent.")
    if agent not in agents:
        raise unknown("agent", agent, agents)
    return [(place, record) for place, record in records if str(record.get("agent")) == agent]
