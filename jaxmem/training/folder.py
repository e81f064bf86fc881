"""The folder of a training run."""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from etils import epath

from jaxmem.data.code import code_digest
from jaxmem.data.endpoint import CONNECTION_KEYS
from jaxmem.data.files import exclusively, read_json_object, write_text
from jaxmem.data.hub import local_fingerprint, model_fingerprint
from jaxmem.errors import InputError, require
from jaxmem.evaluation.run_folder import require_same_run
from jaxmem.evaluation.settings import OF_THE_RUN, Settings
from jaxmem.models.mesh import MESH_KEYS
from jaxmem.settings import NOWHERE, TOY, identify, imported, to_toml
from jaxmem.training.config import Training

FORMAT = 1
HEADER = "training.json"
_OWNER = "run-id"
_SCRATCH = ("checkpoints", "tfds", "toy", "tensorboard")
_RESULTS = (
    *(f"{name}.safetensors" for name in ("rule", "scorer", "extractor", "reader")),
    *("settings.toml", "model"),
)
_FILES = ("metrics.jsonl", "held_out.jsonl", "samples.jsonl", "curves.png", "start.safetensors")
_MAY_CHANGE = (
    *("steps", "evaluate_every", "save_every", "tensorboard", "wandb"),
    *("micro_batch", "episode_batch", "grpo.remat", "checkpoints", *MESH_KEYS),
    *(f"{who}.{key}" for who in ("judge", "user") for key in ("url", *CONNECTION_KEYS)),
)


def model_source(config: Training, out: Path) -> Path | str:
    """Where the model is, as the run starts."""
    return out / TOY if config.model == TOY else config.model


def fingerprint(config: Training, out: Path) -> str:
    return model_fingerprint(model_source(config, out))


def checkpoints_folder(out: Path, setting: str) -> epath.Path:
    if "://" in setting:
        return epath.Path(setting)
    return epath.Path(Path(setting or out / "checkpoints").expanduser().resolve())


@contextmanager
def _using(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError) as error:
        raise InputError(f"Cannot keep checkpoints in {folder}: {error}") from error


def _holds_a_step(folder: epath.Path) -> bool:
    with _using(folder):
        return folder.exists() and any(entry.name.isdigit() for entry in folder.iterdir())


def _owner(folder: epath.Path) -> str | None:
    """The `id` of the run whose checkpoints go there."""
    with _using(folder):
        return (folder / _OWNER).read_text() if (folder / _OWNER).exists() else None


@contextmanager
def claim(out: Path, config: Training) -> Iterator[str]:
    """Locks `out` for this process, and gives the run's id. A checkpoint must be this run's."""
    settings = identify(config)
    if config.model != TOY and (hashed := local_fingerprint(config.model)):
        settings["model"] = f"sha256:{hashed}"
    if callable(reward := config.grpo.reward) or ":" in reward:
        settings["grpo.reward.code"] = code_digest(reward if callable(reward) else imported(reward))
    header, path = {"format": FORMAT, "config": settings}, out / HEADER
    if not path.exists():
        for name in (*_SCRATCH, *_RESULTS, *_FILES, "verdicts"):
            require(
                not (out / name).exists(),
                f"{out / name} is not from a training run. Move it, or choose another --out.",
            )
        write_text(path, json.dumps({"format": FORMAT}))
    with exclusively(out):
        stored, checkpoints = read_json_object(path), checkpoints_folder(out, config.checkpoints)
        run, resumes = stored.get("id") or uuid.uuid4().hex, _holds_a_step(checkpoints)
        require(
            not config.checkpoints or _owner(checkpoints) in (run, run if resumes else None),
            f"{checkpoints} is for another run than {out}. Delete it, or set other checkpoints.",
        )
        if resumes:
            fixed = {key: value for key, value in settings.items() if key not in _MAY_CHANGE}
            require_same_run(out, stored, header | {"config": fixed})
        else:
            _start_again(out, stored.get("config", {}).get("checkpoints", ""))
        with _using(checkpoints):
            checkpoints.mkdir(parents=True, exist_ok=True)
            (checkpoints / _OWNER).write_text(run)
        write_text(path, json.dumps(header | {"id": run}, indent=2))
        try:
            yield run
        except Exception:  # the fault may be in the user's code, which must then be free to change
            header["config"] = {k: v for k, v in settings.items() if not k.endswith(".code")}
            with suppress(InputError):
                write_text(path, json.dumps(header | {"id": run}, indent=2))
            raise


def _start_again(out: Path, earlier_checkpoints: str) -> None:
    """Clears what an earlier start without a checkpoint left, which may be for other settings."""
    for folder in (checkpoints_folder(out, setting) for setting in (earlier_checkpoints, "")):
        require(
            not _holds_a_step(folder),
            f"The checkpoints of {out} are in {folder}. Set checkpoints to that, or move them.",
        )
    require(
        not any((out / name).exists() for name in _RESULTS),
        f"{out} holds a run's results, but no checkpoint to resume. Choose another --out.",
    )
    for name in _SCRATCH:
        shutil.rmtree(out / name, ignore_errors=True)
    (out / "start.safetensors").unlink(missing_ok=True)


def require_reach(checkpoints: epath.Path, run: str) -> None:
    """Checks that this process can reach the checkpoints. Call it after the leader's `claim`."""
    require(
        _owner(checkpoints) == run,
        f"The processes do not share {checkpoints}. Set checkpoints to a folder that all reach.",
    )


def write_settings(out: Path, config: Training, changes: Mapping[str, Any]) -> None:
    """The trained agent's settings, for `eval --config`."""
    names = (field.name for field in fields(Settings) if field.name not in OF_THE_RUN)
    settings = Settings(**{name: getattr(config, name) for name in names} | dict(changes))
    trained = config.learn.model or config.learn.adapter
    if trained:  # it learned to answer under its own prompt
        settings = replace(settings, answering=replace(settings.answering, reader=NOWHERE))
    model = "model/, beside this file" if trained else config.model
    write_text(out / "settings.toml", f"# For the model {model}.\n{to_toml(settings)}")
