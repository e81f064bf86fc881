"""Plots a run's metrics by step."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxmem.data.files import write_bytes

Lines = Sequence[Mapping[str, Any]]
_SHOWN = (
    *("reward", "kl", "entropy", "clipped", "pairs_per_write"),
    *("loss", "recall", "accuracy", "gradient_norm"),
)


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
