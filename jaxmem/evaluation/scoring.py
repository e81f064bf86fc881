"""Scores predictions, and aggregates them into means, intervals and paired differences."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from jaxmem.data.episodes import Question
from jaxmem.data.progress import Report
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark
from jaxmem.evaluation.judge import Judge
from jaxmem.evaluation.metrics import contains, exact_match, tmem_f1

Row = dict[str, Any]
"""A line of `predictions.jsonl`."""

_COMPARED = ("f1", "em", "tmem_f1", "tmem_em", "judged", "score")
_MEANS = (*_COMPARED, "contains")
_OF_DIALOGUES = ("anger_score", "trust_score", "flow", "interaction")
_WHERE_MEASURED = ("gate_shut", "declined", "rubrics_met", *_OF_DIALOGUES)
_RESAMPLES = 2000
_FEWEST = 10  # questions; a bootstrap of fewer is far too sure of itself
_SUMS = ("f1_sum", "em_sum")


def share_held(benchmark: Benchmark, texts: Sequence[str], question: Question) -> float:
    """How much of the answer is in any of the texts."""
    answers = question.answer.split(";") if benchmark.listed else [question.answer]
    parts = [replace(question, answer=answer) for answer in answers]
    return sum(any(contains(text, part) for text in texts) for part in parts) / len(parts)


def scored_row(benchmark: Benchmark, question: Question, agent: str, prediction: str) -> Row:
    row: Row = {
        "id": question.id,
        "agent": agent,
        "question": question.text,
        "prediction": prediction,
        "answer": question.answer,
        "category": question.category,
        "groups": list(question.groups),
    }
    if benchmark.f1 is None:
        return row | {"f1": None}
    metrics = {"f1": benchmark.f1, "em": benchmark.em, "tmem_f1": tmem_f1, "tmem_em": exact_match}
    row |= {name: float(metric(prediction, question)) for name, metric in metrics.items()}
    if benchmark.listed:
        row |= {f"{name}_sum": row[name] * len(question.answer.split(";")) for name in ("f1", "em")}
    return row | {"contains": share_held(benchmark, [prediction], question)}


def verdicts_on(prediction: str, question: Question, benchmark: Benchmark, judge: Judge) -> Row:
    """`judged` needs every rubric, so `rubrics_met` tells a near miss from no reply."""
    checks, met = benchmark.checks(prediction, question), list[float]()
    require(bool(checks), "The benchmark has nothing to ask a judge about a question.")
    for check in checks:
        if (verdict := judge([check]) if prediction.strip() else 0.0) is None:
            return {"judged": None}
        met.append(verdict)
    return {"judged": min(met)} | ({"rubrics_met": float(np.mean(met))} if question.rubrics else {})


def judged_rows(
    benchmark: Benchmark,
    rows: Sequence[Row],
    questions: Mapping[str, Question],
    judge: Judge,
    report: Report,
) -> list[Row]:
    """`judged` is 1 or 0, or None where the judge failed. An empty prediction is wrong."""
    judged = []
    for number, row in enumerate(rows):
        report("judging", number, len(rows))
        judged.append(row | verdicts_on(row["prediction"], questions[row["id"]], benchmark, judge))
    return judged


def values(rows: Sequence[Row], name: str) -> list[float]:
    return [row[name] for row in rows if row.get(name) is not None]


def percent(scores: Sequence[float]) -> float | None:
    return 100 * float(np.mean(scores)) if scores else None


@lru_cache(maxsize=8)
def _resampled(count: int) -> np.ndarray:
    """[resamples, questions]: each question's weight in each resample."""
    drawn = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    return np.stack([np.bincount(row, minlength=count) for row in drawn]) / count


def bootstrap_interval(scores: Sequence[float]) -> list[float] | None:
    """The 95% interval of the mean over questions, in percent."""
    if len(scores) < _FEWEST:
        return None
    return np.percentile(100 * (_resampled(len(scores)) @ scores), [2.5, 97.5]).tolist()


def headline(benchmark: Benchmark, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row["category"] not in benchmark.apart]


def _with_intervals(rows: Sequence[Row]) -> dict[str, Any]:
    means = {name: percent(values(rows, name)) for name in _COMPARED}
    intervals = {f"{name}_interval": bootstrap_interval(values(rows, name)) for name in _COMPARED}
    unscored = sum(row.get("score", 0) is None for row in rows)
    return {"n": len(rows) - unscored, **means, **intervals}


def _by_part(
    benchmark: Benchmark, rows: Sequence[Row], scores: Callable[[Sequence[Row]], dict[str, Any]]
) -> dict[str, Any]:
    """The scores of the headline categories, then of each category and group."""
    groups = dict.fromkeys(group for row in rows for group in row["groups"])
    return scores(headline(benchmark, rows)) | {
        "categories": {
            str(number): {"name": name, **scores(part)}
            for number, name in benchmark.categories.items()
            if (part := [row for row in rows if row["category"] == number])
        },
        "groups": {name: scores([row for row in rows if name in row["groups"]]) for name in groups},
    }


def summarise(benchmark: Benchmark, rows: Sequence[Row]) -> dict[str, Any]:
    def scores(part: Sequence[Row]) -> dict[str, Any]:
        sums = {name: float(np.mean(found)) for name in _SUMS if (found := values(part, name))}
        means = (*_MEANS, *(name for name in _WHERE_MEASURED if values(part, name)))
        return _with_intervals(part) | {name: percent(values(part, name)) for name in means} | sums

    top, lengths = headline(benchmark, rows), values(rows, "prompt_tokens")
    return _by_part(benchmark, rows, scores) | {
        "coverage": percent(values(top, "covered")),
        "evidence_recall": percent(values(top, "evidence_recall")),
        "prompt_tokens": float(np.mean(lengths)) if lengths else None,
        "failed": sum("error" in row for row in rows),
        "judge_failures": sum(row.get("judged", 0) is None for row in rows),
        "simulator_failures": sum("simulator_failure" in row for row in rows),
    }


def standings(benchmark: Benchmark, rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """Each agent's scores, and in `over` its paired differences. All have the same questions."""
    by_agent: dict[str, dict[str, Row]] = {}
    for row in rows:
        by_agent.setdefault(row["agent"], {})[row["id"]] = row

    def gain(mine: Row, theirs: Row) -> Row:
        both = (name for name in _COMPARED if None not in (mine.get(name), theirs.get(name)))
        parts = {"category": mine["category"], "groups": []}
        parts["same"] = mine["prediction"] == theirs["prediction"]
        return parts | {name: mine[name] - theirs[name] for name in both}

    def compared(gains: Sequence[Row]) -> dict[str, Any]:
        return _with_intervals(gains) | {"same": percent(values(gains, "same"))}

    def over(mine: dict[str, Row], theirs: dict[str, Row]) -> dict[str, Any]:
        gains = _by_part(benchmark, [gain(mine[n], theirs[n]) for n in mine], compared)
        return {key: value for key, value in gains.items() if key != "groups"}

    return {
        label: summarise(benchmark, list(mine.values()))
        | {"over": {name: over(mine, other) for name, other in by_agent.items() if name != label}}
        for label, mine in by_agent.items()
    }
