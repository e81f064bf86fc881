"""Claiming the folder of a training run."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from jaxmem.errors import InputError, require
from jaxmem.evaluation.run_folder import require_same_run
from jaxmem.host.files import read_json_object, sha256, write_text
from jaxmem.settings import flatten
from jaxmem.training.config import Training

FORMAT = 1
_FOLDERS = ("checkpoints", "tfds", "toy", "tensorboard", "model")
_FILES = (
    "metrics.jsonl",
    "held_out.jsonl",
    "start.safetensors",
    "rule.safetensors",
    "settings.toml",
)
_MAY_CHANGE = ("steps", "micro_batch", "evaluate_every", "save_every", "tensorboard")


@contextmanager
def claim(out: Path, config: Training) -> Iterator[None]:
    """Holds `out` for this process. With a checkpoint in it, it must be this run's."""
    settings = flatten(config)
    for key in ("data.train", "data.held_out"):  # a file may move, but must not change
        settings[key] = settings[key] and f"sha256:{sha256(Path(settings[key]))}"
    header, path = {"format": FORMAT, "config": settings}, out / "training.json"
    if not path.exists():
        for name in (*_FOLDERS, *_FILES):
            require(
                not (out / name).exists(),
                f"{out / name} is not from a training run. Move it, or choose another --out.",
            )
        write_text(path, json.dumps(header, indent=2))
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is training in {out}.") from None
    with lock:
        if any(entry.name.isdigit() for entry in out.glob("checkpoints/*")):
            fixed = {key: value for key, value in settings.items() if key not in _MAY_CHANGE}
            require_same_run(out, read_json_object(path), header | {"config": fixed})
        else:  # what a start without a checkpoint left may be for other settings
            for name in _FOLDERS[:-1]:
                shutil.rmtree(out / name, ignore_errors=True)
            (out / "start.safetensors").unlink(missing_ok=True)
        write_text(path, json.dumps(header, indent=2))
        yield
