"""The folder of one run: its results, and the scratch files from which it resumes."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmem.errors import require
from jaxmem.evaluation.report import render_report
from jaxmem.host.files import read_json_object, write_text

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def scratch(self) -> Path:
        return self.path / "unfinished"

    def open(self, header: dict[str, Any]) -> dict[str, Any] | None:
        """Starts or resumes the run that `header` describes. If it is finished, its results."""
        results, started = self.path / "results.json", self.scratch / "run.json"
        header = {"format": FORMAT} | header
        for path in (results, started):
            if path.exists():
                stored = read_json_object(path)
                require_same_run(self.path, stored, header)
                return stored if path == results else None
        for name in ("predictions.jsonl", "report.html", self.scratch.name):
            require(
                not (self.path / name).exists(),
                f"{self.path / name} is not from a jaxmem run. Move it, or choose another --out.",
            )
        write_text(started, json.dumps(header))
        return None

    def abandon_if_unused(self) -> None:
        """Lets a run that failed before any work be started again with other arguments."""
        if {path.name for path in self.scratch.iterdir()} <= {"run.json", ".lock"}:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def finish(self, results: dict[str, Any], predictions: list[dict[str, Any]]) -> dict[str, Any]:
        lines = "".join(json.dumps(row) + "\n" for row in predictions)
        write_text(self.path / "predictions.jsonl", lines)
        write_text(self.path / "report.html", render_report(results, predictions))
        # Last, because it is what marks the run as finished.
        text = json.dumps({"format": FORMAT} | results, indent=2)
        write_text(self.path / "results.json", text + "\n")
        shutil.rmtree(self.scratch)
        return json.loads(text)


def require_same_run(folder: Path, stored: dict[str, Any], header: dict[str, Any]) -> None:
    """Names the first key of `header`, or of its `config`, that the stored run differs in."""

    def flat(run: dict[str, Any]) -> dict[str, Any]:
        config = run.get("config")
        named = {key: run.get(key) for key in header if key != "config"}
        return named | (config if isinstance(config, dict) else {})

    old = flat(stored)
    for key, value in flat(json.loads(json.dumps(header))).items():
        require(
            old.get(key) == value,
            f"{folder} holds another run: its {key} is {old.get(key)!r}, not {value!r}. "
            "Choose another --out, or delete that run.",
        )
