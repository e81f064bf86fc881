"""Predictions in the layouts that the benchmarks' own scoring scripts read."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxmem.data.clbench import read_clbench
from jaxmem.data.json_records import read_records

Export = Callable[[Mapping[str, str], Path], tuple[str, str]]
"""From predictions by id, and the benchmark's file, to a file's suffix and its text."""


def json_lines(records: Iterable[Any]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def longmemeval(predictions: Mapping[str, str], data: Path) -> tuple[str, str]:
    return ".jsonl", json_lines({"question_id": k, "hypothesis": v} for k, v in predictions.items())


def squad(predictions: Mapping[str, str], data: Path) -> tuple[str, str]:
    return ".json", json.dumps(predictions)


def locomo(predictions: Mapping[str, str], data: Path) -> tuple[str, str]:
    def answered(name: str, questions: Any) -> list[dict[str, Any]]:
        ids = (f"{name}:{index}" for index in range(len(questions)))
        rows = zip(ids, questions, strict=True)
        return [qa | {"prediction": predictions[id_]} for id_, qa in rows if id_ in predictions]

    names = {id_.rpartition(":")[0] for id_ in predictions}
    samples = [
        {"sample_id": record["sample_id"], "qa": answered(record["sample_id"], record["qa"])}
        for _, record in read_records(data)
        if str(record.get("sample_id")) in names
    ]
    return ".json", json.dumps(samples)


def clbench(predictions: Mapping[str, str], data: Path) -> tuple[str, str]:
    tasks = zip(read_clbench(data), read_records(data), strict=True)
    return ".jsonl", json_lines(
        record | {"idx": episode.id, "model_output": predictions[episode.id]}
        for episode, (_, record) in tasks
        if episode.id in predictions
    )
