"""The folder of a training run."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from etils import epath

from jaxmem.errors import InputError, require
from jaxmem.evaluation.run_folder import require_same_run
from jaxmem.host.files import exclusively, read_json_object, write_text
from jaxmem.host.hub import local_fingerprint
from jaxmem.parallel.mesh import MESH_KEYS
from jaxmem.rollout.agents import OF_THE_RUN, Settings
from jaxmem.settings import TOY, identify, to_toml
from jaxmem.training.config import Training

FORMAT = 1
_SCRATCH = ("checkpoints", "tfds", "toy", "tensorboard")
_RESULTS = ("rule.safetensors", "settings.toml", "model")
_FILES = ("metrics.jsonl", "held_out.jsonl", "samples.jsonl", "curves.png", "start.safetensors")
_MAY_CHANGE = (
    *("steps", "evaluate_every", "save_every", "tensorboard"),
    *("micro_batch", "episode_batch", "grpo.remat", "checkpoints", *MESH_KEYS),
    *("judge.url", "judge.key_variable", "judge.timeout", "judge.retries", "judge.max_tokens"),
)


def checkpoints_folder(out: Path, config: Training) -> epath.Path:
    if "://" in config.checkpoints:
        return epath.Path(config.checkpoints)
    return epath.Path(Path(config.checkpoints or out / "checkpoints").expanduser().resolve())


def _holds_a_step(folder: epath.Path) -> bool:
    try:
        return folder.exists() and any(entry.name.isdigit() for entry in folder.iterdir())
    except (ImportError, OSError) as error:
        raise InputError(f"Cannot read {folder}: {error}") from error


@contextmanager
def claim(out: Path, config: Training) -> Iterator[None]:
    """Holds `out` for this process. With a checkpoint in it, it must be this run's."""
    settings = identify(config)
    if config.model != TOY and (fingerprint := local_fingerprint(config.model)):
        settings["model"] = f"sha256:{fingerprint}"
    header, path = {"format": FORMAT, "config": settings}, out / "training.json"
    checkpoints = checkpoints_folder(out, config)
    if not path.exists():
        require(
            not (config.checkpoints and _holds_a_step(checkpoints)),
            f"{checkpoints} holds the checkpoints of a run that is not in {out}. Bring that run's "
            "folder here, or choose other checkpoints.",
        )
        for name in (*_SCRATCH, *_RESULTS, *_FILES, "verdicts"):
            require(
                not (out / name).exists(),
                f"{out / name} is not from a training run. Move it, or choose another --out.",
            )
        write_text(path, json.dumps(header, indent=2))
    with exclusively(out):
        if _holds_a_step(checkpoints):
            fixed = {key: value for key, value in settings.items() if key not in _MAY_CHANGE}
            require_same_run(out, read_json_object(path), header | {"config": fixed})
        else:  # what a start without a checkpoint left may be for other settings
            require(
                not any((out / name).exists() for name in _RESULTS),
                f"{out} holds a run's results, but no checkpoint to resume. Choose another --out.",
            )
            for name in _SCRATCH:
                shutil.rmtree(out / name, ignore_errors=True)
            (out / "start.safetensors").unlink(missing_ok=True)
        write_text(path, json.dumps(header, indent=2))
        yield


def require_reach(out: Path, config: Training) -> None:
    """Of the checkpoints, for each process once the leader has claimed `out`."""
    require(
        bool(config.checkpoints) or (out / "training.json").exists(),
        f"The processes do not share {out}. Set checkpoints to a folder that all can reach.",
    )


def write_settings(out: Path, config: Training, changes: Mapping[str, Any]) -> None:
    """The trained agent's settings, for `eval --config`."""
    names = (field.name for field in fields(Settings) if field.name not in OF_THE_RUN)
    settings = Settings(**{name: getattr(config, name) for name in names} | dict(changes))
    trained = config.learn.model or config.learn.adapter
    model = "model/, beside this file" if trained else config.model
    write_text(out / "settings.toml", f"# For the model {model}.\n{to_toml(settings)}")
