"""`compare`: runs, and other systems' predictions, side by side on the questions that all have."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.experiment import settings_for
from jaxmem.evaluation.predictions import score_file
from jaxmem.evaluation.run_folder import RunFolder
from jaxmem.evaluation.scoring import Row, standings
from jaxmem.host.files import read_json_object, sha256
from jaxmem.host.progress import Report, silent
from jaxmem.rollout.agents import OF_THE_RUN
from jaxmem.settings import as_assignments

_COSTS = ("seconds", "pairs", "peak_memory_bytes")


class _Entry(NamedTuple):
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
    """Writes `results.json`, `predictions.jsonl` and `report.html` to `out`; returns the first.

    Args:
        sources: folders of runs, and files of predictions as `score` reads them.
        benchmark: needed only if no source is a run.
        data: the benchmark's file, to score files of predictions with.
        settings: `KEY=VALUE` strings for that scoring, over those of the first run.
    """
    require(not isinstance(sources, str | Path), "Pass a list of runs, not one.")
    paths, folder = (
        [Path(s).expanduser() for s in dict.fromkeys(sources)],
        RunFolder(Path(out).expanduser()),
    )
    require(bool(paths), "Name at least one run or file of predictions.")
    _require_free(folder.path)
    runs = {path: RunFolder(path).read() for path in paths if path.is_dir()}
    headers = [results for results, _ in runs.values()]
    require(bool(benchmark or runs), "No source is a run, so name the --benchmark.")
    found = find_benchmark(benchmark or _built_in(headers[0]["benchmark"]))
    for path, (results, _) in runs.items():
        name = results["benchmark"]
        require(name == found.name, f"{path} is a run of {name}, not of {found.name}.")
    _warn_of_differences(headers)

    entries = [
        _Entry(path, label, {row["id"]: row for row in rows if row["agent"] == label}, costs)
        for path, (results, rows) in runs.items()
        for label, costs in results["agents"].items()
    ]
    if files := [path for path in paths if path not in runs]:
        config = headers[0]["config"] if headers else {}
        entries += _scored(found, files, config, data, settings, report)
    shared = _shared_ids(entries)
    labels = _labels(entries)
    rows = [
        e.rows[id_] | {"agent": label}
        for label, e in zip(labels, entries, strict=True)
        for id_ in shared
    ]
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


def _warn_of_differences(headers: Sequence[dict[str, Any]]) -> None:
    for key in ("data_sha256", "judge.model"):
        if len({header["config"].get(key) for header in headers}) > 1:
            logging.getLogger(__name__).warning("The runs differ in their %s.", key)


def _scored(
    benchmark: Benchmark,
    files: Sequence[Path],
    config: dict[str, Any],
    data: str | Path | None,
    changes: Sequence[str],
    report: Report,
) -> list[_Entry]:
    # A judge is never taken from a stored run: the key would go to whatever address that names.
    parts = set(OF_THE_RUN) - {"judge"}
    inherited = as_assignments({k: v for k, v in config.items() if k.split(".")[0] in parts})
    settings = settings_for(benchmark, [*inherited, *changes])
    limit = config.get("limit") if benchmark.name == "recall" else None
    request = benchmark.request(data, settings, config.get("seed", 0), limit, report)
    if request.data and config:
        _warn_of_differences(
            [
                {"config": config},
                {
                    "config": {
                        "data_sha256": sha256(request.data),
                        "judge.model": settings.judge.model,
                    }
                },
            ]
        )
    questions = {q.id: q for episode in benchmark.episodes(request) for q in episode.questions}
    scored = {path: score_file(benchmark, request, questions, path, None, report) for path in files}
    return [_Entry(p, p.stem, {row["id"]: row for row in rows}, {}) for p, rows in scored.items()]


def _shared_ids(entries: Sequence[_Entry]) -> list[str]:
    first = entries[0]
    shared = [id_ for id_ in first.rows if all(id_ in entry.rows for entry in entries)]
    require(bool(shared), "The sources have no question in common.")
    for entry in entries:
        for id_ in shared:
            require(
                entry.rows[id_]["answer"] == first.rows[id_]["answer"],
                f"{id_} is another question in {entry.source} than in {first.source}.",
            )
    if (most := max(len(entry.rows) for entry in entries)) > len(shared):
        message = "Only the %d questions that all sources have are compared. One has %d."
        logging.getLogger(__name__).warning(message, len(shared), most)
    return shared


def _labels(entries: Sequence[_Entry]) -> list[str]:
    """An agent's own label, behind as much of its source's name as tells it apart."""
    plain = Counter(entry.agent for entry in entries)
    named = Counter((entry.source.name, entry.agent) for entry in entries)

    def label(entry: _Entry) -> str:
        source = entry.source.name if named[entry.source.name, entry.agent] == 1 else entry.source
        return entry.agent if plain[entry.agent] == 1 else f"{source}: {entry.agent}"

    return [label(entry) for entry in entries]
