"""`compare`: runs, and other systems' predictions, side by side on the questions that all have."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.data.files import read_json_object, sha256
from jaxmem.data.json_records import read_records
from jaxmem.data.progress import Report, silent
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.experiment import settings_for
from jaxmem.evaluation.predictions import judged, require_answers, scored
from jaxmem.evaluation.run_folder import RunFolder
from jaxmem.evaluation.scoring import Row, standings
from jaxmem.evaluation.settings import OF_THE_RUN, Settings
from jaxmem.settings import as_assignments

_COSTS = ("seconds", "pairs", "peak_memory_bytes")
_OF_THE_OTHER_SIDE = (
    *("user.model", "user.temperature", "user.profile", "chronos.scripted"),
    *("dialogue.rounds", "dialogue.reply_tokens", "dialogue.thought_tokens"),
)
_log = logging.getLogger(__name__)


class _RunScores(NamedTuple):
    source: Path
    agent: str
    rows: dict[str, Row]
    costs: dict[str, Any]


def compare(
    sources: Sequence[str | Path],
    out: str | Path,
    *,
    benchmark: str | Benchmark | None = None,
    data: str | Path | None = None,
    settings: Sequence[str] = (),
    report: Report = silent,
) -> dict[str, Any]:
    """Compares runs and files of predictions on the questions that all of them have.

    Args:
        sources: folders of runs, and files of predictions as `score` reads them.
        out: the folder for `results.json`, `predictions.jsonl` and `report.html`.
        benchmark: needed if no source is a run, or if the runs are of a custom benchmark.
        data: the benchmark's file, to score files of predictions with, or to judge with.
        settings: `KEY=VALUE` strings for that scoring, over those of the first run. A judge that
            they name judges every source anew.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        The contents of `results.json`, with the keys `format`, `benchmark`, `model`, `data`,
            `official`, `caveat`, `failures`, `compared` (each source's configuration) and `agents`
            (scores by label, as from `evaluate`).
    """
    require(not isinstance(sources, str | Path), "Pass a list of runs, not one.")
    paths = [Path(source).expanduser() for source in dict.fromkeys(sources)]
    folder = RunFolder(Path(out).expanduser())
    require(bool(paths), "Name at least one run or file of predictions.")
    _require_free(folder.path)
    runs = {path: RunFolder(path).read() for path in paths if path.is_dir()}
    headers = [results for results, _ in runs.values()]
    require(bool(benchmark or runs), "No source is a run, so name the --benchmark.")
    found = find_benchmark(benchmark or _built_in(headers[0]["benchmark"]))
    for path, (results, _) in runs.items():
        name = results["benchmark"]
        require(name == found.name, f"{path} is a run of {name}, not of {found.name}.")
    chosen = _settings(found, headers[0]["config"] if headers else {}, settings)
    files, hashes = [path for path in paths if path not in runs], _values(headers, "data_sha256")

    entries = [
        _RunScores(path, label, {row["id"]: row for row in rows if row["agent"] == label}, costs)
        for path, (results, rows) in runs.items()
        for label, costs in results["agents"].items()
    ]
    if files or chosen.judge.model:
        require_answers(found)
        config = headers[0]["config"] if headers else {}
        limit = config.get("limit") if found.name == "recall" else None
        request = found.request(data, chosen, config.get("seed", 0), limit, report)
        hashes.add(request.data and sha256(request.data))
        questions = {q.id: q for episode in found.episodes(request) for q in episode.questions}
        for path, label, records in _by_agent(files):
            rows = scored(found, request, questions, records)
            entries.append(_RunScores(path, label, {row["id"]: row for row in rows}, {}))
    if len(hashes) > 1:
        _log.warning("The sources were made from different data files.")
    if not chosen.judge.model and len(_values(headers, "judge.model") | set([""] * len(files))) > 1:
        _log.warning("The sources have different judges. Name one for all with --set judge.model.")
    if found.converses:
        _warn_of_other_simulators(headers)
    shared = _shared_ids(entries)
    labels = _labels(entries)
    rows = [
        e.rows[id_] | {"agent": label}
        for label, e in zip(labels, entries, strict=True)
        for id_ in shared
    ]
    if chosen.judge.model:
        require(set(shared) <= questions.keys(), f"{request.data} is not the data of these runs.")
        rows = judged(found, request, questions, rows, report)
    agents = standings(found, rows)
    for agent, entry in zip(agents.values(), entries, strict=True):
        whole = len(entry.rows) == len(shared)  # a run's time is not that of a part of it
        agent |= {name: entry.costs.get(name) if whole else None for name in _COSTS}
    results = {
        "benchmark": found.name,
        "model": ", ".join(dict.fromkeys(header["model"] for header in headers)),
        "compared": {
            str(path): runs[path][0]["config"] if path in runs else None for path in paths
        },
        "data": ", ".join(dict.fromkeys(header["data"] or "" for header in headers)),
        "official": found.official,
        "caveat": found.caveat,
        "agents": agents,
        "failures": [failure for header in headers for failure in header["failures"]],
    }
    return folder.finish(results, rows)


def _built_in(name: str) -> str:
    """Opening someone's run must not import whatever it names."""
    require(":" not in name, f"These runs are of your own benchmark. Pass --benchmark {name}.")
    return name


def _require_free(out: Path) -> None:
    results = out / "results.json"
    if not (results.exists() and "compared" in read_json_object(results)):
        for name in ("results.json", "predictions.jsonl", "report.html", "unfinished"):
            require(not (out / name).exists(), f"{out / name} is in the way. Choose another --out.")


def _values(headers: Sequence[dict[str, Any]], key: str) -> set[Any]:
    return {header["config"].get(key) for header in headers}


def _warn_of_other_simulators(headers: Sequence[dict[str, Any]]) -> None:
    keys = [key for key in _OF_THE_OTHER_SIDE if len(_values(headers, key)) > 1]
    own = "" in _values(headers, "user.model") and False in _values(headers, "chronos.scripted")
    keys += ["the model, which played both sides"] * (
        own and len(_values(headers, "model_sha256")) > 1
    )
    if keys:
        _log.warning("The runs met different simulators. They differ in %s.", ", ".join(keys))


def _settings(benchmark: Benchmark, config: dict[str, Any], changes: Sequence[str]) -> Settings:
    # A server is never taken from a stored run: the key would go to whatever address that names.
    parts = set(OF_THE_RUN) - {"judge", "user"}
    inherited = as_assignments({k: v for k, v in config.items() if k.split(".")[0] in parts})
    return settings_for(benchmark, [*inherited, *changes])


def _by_agent(files: Sequence[Path]) -> Iterator[tuple[Path, str, list[Any]]]:
    for path in files:
        records = defaultdict(list)
        for place, record in read_records(path):
            records[str(record.get("agent") or path.stem)].append((place, record))
        require(bool(records), f"{path} holds no predictions.")
        yield from ((path, agent, found) for agent, found in records.items())


def _shared_ids(entries: Sequence[_RunScores]) -> list[str]:
    first = entries[0]
    shared = [id_ for id_ in first.rows if all(id_ in entry.rows for entry in entries)]
    require(bool(shared), "The sources have no question in common.")
    for entry in entries:
        for id_ in shared:
            label = "question" if "score" in first.rows[id_] else "answer"  # a dialogue has none
            require(
                entry.rows[id_][label] == first.rows[id_][label],
                f"{id_} is another question in {entry.source} than in {first.source}.",
            )
    if (most := max(len(entry.rows) for entry in entries)) > len(shared):
        message = "Only the %d questions that all sources have are compared. One has %d."
        _log.warning(message, len(shared), most)
    return shared


def _labels(entries: Sequence[_RunScores]) -> list[str]:
    """An agent's own label, behind as much of its source's name as tells it apart."""
    plain = Counter(entry.agent for entry in entries)
    named = Counter((entry.source.name, entry.agent) for entry in entries)

    def label(entry: _RunScores) -> str:
        source = entry.source.name if named[entry.source.name, entry.agent] == 1 else entry.source
        return entry.agent if plain[entry.agent] == 1 else f"{source}: {entry.agent}"

    return [label(entry) for entry in entries]
