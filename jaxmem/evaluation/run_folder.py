"""The folder of one run: its results, and the scratch files from which it resumes."""

import json
import logging
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmem.data.files import digest, read_json_object, write_text
from jaxmem.data.json_records import read_records
from jaxmem.errors import require
from jaxmem.evaluation.exports import json_lines
from jaxmem.evaluation.report import render_report
from jaxmem.rollout.upgrades import are_old_examples, with_todays_hits

FORMAT = 1
_RENAMED = {
    "Reading": "ReadConfig",
    "Answering": "DecodeConfig",
    "Acting": "ActionConfig",
    "Summarising": "SummaryConfig",
    "Managing": "NoteEditConfig",
    "jaxmem.host.retrieval:Index": "jaxmem.data.retrieval:Index",
}
"""Version 0.1 recorded an agent of a user's own with these names for its parts."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def scratch(self) -> Path:
        return self.path / "unfinished"

    @property
    def headers(self) -> tuple[Path, Path]:
        """Where an unfinished run is described, and a finished one."""
        return self.scratch / "run.json", self.path / "results.json"

    def open(self, header: dict[str, Any], may_change: Collection[str]) -> dict[str, Any] | None:
        """Starts or resumes the run that `header` describes. If it is finished, its results."""
        started, results = self.headers
        header = {"format": FORMAT} | header
        for path in (started, results):  # a run with failures has both, and goes on
            if path.exists():
                stored = read_json_object(path)
                require_same_run(self.path, stored, header, may_change)
                if path == started and stored.get("versions") != header["versions"]:
                    message = "%s was begun with other versions: %s."
                    logging.getLogger(__name__).warning(message, self.path, stored.get("versions"))
                return stored if path == results else None
        for name in ("predictions.jsonl", "report.html", "official", self.scratch.name):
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
        write_text(self.path / "predictions.jsonl", json_lines(predictions))
        write_text(self.path / "report.html", render_report(results, predictions))
        text = json.dumps({"format": FORMAT} | results, indent=2)
        write_text(self.path / "results.json", text + "\n")
        return json.loads(text)

    def export(self, label: str, suffix: str, text: str) -> None:
        name = re.sub(r"[^\w+=.-]", "_", label)[:100]
        name += f"-{digest(label)[:6]}" * (name != label)
        write_text(self.path / "official" / (name + suffix), text)

    def read(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """A finished run's results and predictions."""
        path = self.path / "results.json"
        require(path.exists(), f"{self.path} holds no finished run.")
        results = read_json_object(path)
        require(
            results.get("format") == FORMAT and "config" in results,
            f"{self.path} is not a run of format {FORMAT}, as this jaxmem writes them.",
        )
        return results, [row for _, row in read_records(self.path / "predictions.jsonl")]


def _migrated(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _migrated(part) for key, part in with_todays_hits(value).items()}
    return _RENAMED.get(value, value) if isinstance(value, str) else value


def require_same_run(
    folder: Path, stored: dict[str, Any], header: dict[str, Any], may_change: Collection[str] = ()
) -> None:
    """Names the first key of `header`, or of its `config`, that the stored run differs in."""

    def without_new(value: Any, old: Any) -> Any:
        """Neither a setting that was added since the run began differs, nor a revised default."""
        if are_old_examples(old):
            return old
        if isinstance(value, dict) and isinstance(old, dict) and "type" in value:
            return {k: without_new(v, old[k]) for k, v in value.items() if k in old}
        if isinstance(value, dict) and isinstance(old, dict):
            return {k: without_new(v, old.get(k)) for k, v in value.items()}
        return value

    def flat(run: dict[str, Any]) -> dict[str, Any]:
        config = run.get("config")
        named = {key: run.get(key) for key in header if key != "config"}
        named |= config if isinstance(config, dict) else {}
        return named | {key: _migrated(named[key]) for key in named.keys() & {"variants"}}

    old = flat(stored)
    for key, value in flat(json.loads(json.dumps(header))).items():
        differs = f"its {key} is {old.get(key)!r}, not {value!r}"
        if key.endswith(".code"):
            differs = f"the code of its {key.rpartition('.')[0].replace('custom', 'rule')} differs"
        require(
            key in may_change
            or (old and key not in old)
            or old.get(key) == without_new(value, old.get(key)),
            f"{folder} holds another run: {differs}. Choose another --out, or delete that run.",
        )
