"""From predictions to a benchmark's scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxmem.data.episodes import Question
from jaxmem.errors import require, unknown
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.metrics import exact_match
from jaxmem.host.files import read_records


def percent(scores: Sequence[float]) -> float | None:
    return 100 * float(np.mean(scores)) if scores else None


def bootstrap_interval(scores: Sequence[float], resamples: int = 2000) -> list[float] | None:
    """The 95% interval of the mean over questions, in percent."""
    if not scores:
        return None
    means = np.random.default_rng(0).choice(scores, (resamples, len(scores))).mean(1)
    return np.percentile(100 * means, [2.5, 97.5]).tolist()


def summarise(benchmark: Benchmark, predictions: Mapping[Question, str]) -> dict[str, Any]:
    """`n`, `f1` and `em` cover the headline categories; `categories` covers all."""
    scores = {question: benchmark.f1(text, question) for question, text in predictions.items()}
    headline = [question for question in scores if question.category not in benchmark.apart]
    categories = {}
    for number, name in benchmark.categories.items():
        if values := [f1 for question, f1 in scores.items() if question.category == number]:
            categories[str(number)] = {"name": name, "n": len(values), "f1": percent(values)}
    return {
        "n": len(headline),
        "f1": percent([scores[question] for question in headline]),
        "f1_interval": bootstrap_interval([scores[question] for question in headline]),
        "em": percent([exact_match(predictions[q], q.answer) for q in headline]),
        "categories": categories,
    }


def score(
    benchmark: str, data: str | Path, predictions: str | Path, *, agent: str | None = None
) -> dict[str, Any]:
    """Scores a JSON Lines file of `{"id", "prediction"}`. `agent` picks one of a run's agents.

    Returns:
        `n`, `f1` and `em` (0 to 100) of the headline categories, `categories`, and in `scores`
        each prediction's own score (0 to 1).
    """
    found = find_benchmark(benchmark)
    questions = {q.id: q for episode in found.read(Path(data)) for q in episode.questions}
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
            f"{place}: {data} has no question {name!r}. Its ids look like "
            f"{next(iter(questions), '')!r}.",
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
