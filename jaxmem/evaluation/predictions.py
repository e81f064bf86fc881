"""`score`: a file of predictions, from any system, against a benchmark."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxmem.data.cache import cache_folder
from jaxmem.data.episodes import Question
from jaxmem.data.files import digest
from jaxmem.data.json_records import read_records
from jaxmem.data.progress import Report, silent
from jaxmem.errors import require, unknown
from jaxmem.evaluation.benchmarks import Benchmark, Request, find_benchmark
from jaxmem.evaluation.experiment import settings_for
from jaxmem.evaluation.judge import Judge
from jaxmem.evaluation.scoring import Row, judged_rows, scored_row, summarise
from jaxmem.evaluation.settings import Settings

# Ours, then LongMemEval's and CL-bench's.
_KEYS = (("id", "prediction"), ("question_id", "hypothesis"), ("idx", "model_output"))


def score(
    benchmark: str | Benchmark,
    predictions: str | Path,
    *,
    data: str | Path | None = None,
    agent: str | None = None,
    limit: int | None = None,
    settings: Settings | Sequence[str] = (),
    seed: int = 0,
    report: Report = silent,
) -> dict[str, Any]:
    """Scores a file of predictions, from any system, against a benchmark.

    `recall` is generated again from `limit`, `settings` and `seed`, so give those of the run.

    Args:
        benchmark: a name, `module:factory` or a `Benchmark`.
        predictions: JSON Lines of `{"id", "prediction"}`, or LongMemEval's or CL-bench's layout.
        data: the benchmark's file. Without it, the file is downloaded.
        agent: whose predictions to score, if the file holds those of several agents.
        limit: load only this many episodes, from the start.
        settings: `KEY=VALUE` strings change the benchmark's defaults; a `Settings` replaces them.
        seed: seeds a benchmark that generates or shuffles its episodes.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        One agent's scores in percent, as from `evaluate` (`f1`, `em`, `judged`, `categories` and so
            on), with `unanswered` (a count), `caveat` and `scores`. That maps each id to its F1 (0
            to 1), or to its verdict where there is no F1.
    """
    require_answers(found := find_benchmark(benchmark))
    request = found.request(data, settings_for(found, settings), seed, limit, report)
    require(
        bool(found.f1 or request.settings.judge.model),
        f"{found.name} has no reference answers. Name a judge with --set judge.model=MODEL.",
    )
    questions = {q.id: q for episode in found.episodes(request) for q in episode.questions}
    records = _records_of(Path(predictions), agent)
    rows = judged(found, request, questions, scored(found, request, questions, records), report)
    return summarise(found, rows) | {
        "unanswered": len(questions) - len(rows),
        "caveat": found.caveat,
        "scores": {row["id"]: row["f1" if found.f1 else "judged"] for row in rows},
    }


def require_answers(benchmark: Benchmark) -> None:
    require(
        not benchmark.converses,
        f"{benchmark.name} is scored while it is played, not afterwards. Run `jaxmem eval`.",
    )


def scored(
    benchmark: Benchmark,
    request: Request,
    questions: Mapping[str, Question],
    records: Sequence[tuple[str, dict[str, Any]]],
) -> list[Row]:
    rows: dict[str, Row] = {}
    for place, record in records:
        keys = next((keys for keys in _KEYS if keys[1] in record), _KEYS[0])
        for key in keys:
            is_text = type(record.get(key)) in (str, int, float)
            require(is_text, f'{place}: "{key}" is missing or is not text.')
        name, prediction = str(record[keys[0]]).strip(), str(record[keys[1]])
        require(
            name in questions,
            f"{place}: {request.data or benchmark.name} has no question {name!r}. Its ids look "
            f"like {next(iter(questions), '')!r}."
            + " Give the run's --seed, --limit and recall settings."
            * (request.data is None),
        )
        require(name not in rows, f"{place}: a second prediction for {name}.")
        rows[name] = scored_row(benchmark, questions[name], "", prediction)
    return list(rows.values())


def judged(
    benchmark: Benchmark,
    request: Request,
    questions: Mapping[str, Question],
    rows: list[Row],
    report: Report,
) -> list[Row]:
    """With no judge, the rows as they are. Verdicts are kept only until all are in."""
    if not (endpoint := request.settings.judge).model:
        return rows
    benchmark.check_judge(request.settings, report=report)
    judge = Judge(endpoint, cache_folder() / "verdicts" / digest(rows))
    rows = judged_rows(benchmark, rows, questions, judge, report)
    if all(row["judged"] is not None for row in rows):  # a server's model may change
        shutil.rmtree(judge.folder, ignore_errors=True)
    return rows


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
