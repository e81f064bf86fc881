"""A run's metrics: as JSON Lines, for TensorBoard and Weights & Biases, and as a plot."""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from jaxmem.data.files import write_bytes, write_text
from jaxmem.errors import InputError

Lines = Sequence[Mapping[str, Any]]
_SHOWN = (
    *("reward", "kl", "entropy", "clipped", "pairs_per_write"),
    *("loss", "recall", "accuracy", "gradient_norm"),
)


@contextmanager
def wandb_run(project: str, run: str, out: Path, settings: Mapping[str, Any]) -> Iterator[Any]:
    """The run with this id at Weights & Biases, resumed if it exists. With no project, None."""
    if not project:
        yield None
        return
    try:
        import wandb
    except ImportError as error:
        raise InputError("The setting wandb needs `pip install wandb`.") from error
    shown = {key: x for key, x in settings.items() if not key.endswith(".url")}  # may hold a key
    try:
        tracker = wandb.init(
            project=project, id=run, name=out.name, dir=out, config=shown, resume="allow"
        )
    except wandb.Error as error:
        raise InputError(f"Cannot log to Weights & Biases: {error}") from error
    with tracker:
        tracker.define_metric("*", step_metric="step")  # its own steps could not be run again
        yield tracker


class MetricsLog:
    """Lines of `{"step", ...}`. A number that is not finite is written as null."""

    def __init__(self, path: Path, kept_steps: int, tensorboard: bool, wandb: Any = None) -> None:
        """Drops what came after the checkpoint at `kept_steps`: those steps will be run again."""
        # A kill can leave half a line after the last line break.
        whole = path.read_text().split("\n")[:-1] if kept_steps and path.exists() else []
        self.lines = [line for line in map(json.loads, whole) if line["step"] <= kept_steps]
        write_text(path, "".join(json.dumps(line) + "\n" for line in self.lines))
        self._path, self._board, self._wandb = path, None, wandb
        if tensorboard:
            try:
                from tensorboardX import SummaryWriter
            except ImportError as error:
                raise InputError("tensorboard = true needs `pip install tensorboardX`.") from error
            folder = path.parent / "tensorboard" / path.stem
            self._board = SummaryWriter(str(folder), purge_step=kept_steps + bool(kept_steps))

    def add(self, step: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
        line = {"step": step} | {name: jax.tree.map(_plain, x) for name, x in metrics.items()}
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        numbers = {name: line[name] for name in metrics if isinstance(line[name], int | float)}
        if self._board is not None:
            for name, number in numbers.items():
                self._board.add_scalar(name, number, step)
        if self._wandb is not None:
            named = {f"{self._path.stem}/{name}": float(x) for name, x in numbers.items()}
            self._wandb.log({"step": step} | named)
        self.lines.append(line)
        return line

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return number if math.isfinite(number := np.asarray(value).item()) else None


def plot_curves(path: Path, training: Lines, held_out: Lines) -> None:
    if not training:
        return
    names = [name for name in _SHOWN if name in training[0]][:6]
    rows = -(-len(names) // 3)
    figure = Figure(figsize=(10, 2.6 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 3, place, xlabel="step", title=name.replace("_", " "))
        axes.spines[["top", "right"]].set_visible(False)
        for label, lines, marker in (("training", training, ""), ("held out", held_out, "o")):
            if lines and name in lines[0]:
                points = np.array([(line["step"], line[name]) for line in lines], float)
                axes.plot(*points.T, label=label, marker=marker, linewidth=1)
    figure.axes[0].legend(frameon=False)
    figure.savefig(image := io.BytesIO(), format="png", dpi=80)
    write_bytes(path, image.getvalue())
