"""Plots a probe, and renders it as one self-contained HTML page."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxmem.evaluation.pages import as_image, render_page

_COLOURS = {"low": "#3b76af", "high": "#d9782d", None: "#888888"}


def plot_states(result: dict[str, Any]) -> Figure:
    """Plots the effective rank and nuclear norm of each head's state.

    Args:
        result: what `probe` returns for texts.

    Returns:
        A 2 × 2 figure, with both measures against tokens read, and by layer and head at the end.
    """
    heads, times = result["heads"], result["times"]
    figure = Figure(figsize=(11, 7), layout="constrained")
    over_time, by_head = figure.subplots(2, 2)
    layers = sorted({head["layer"] for head in heads})
    titles = {"rank": "Effective rank", "nuclear_norm": "Nuclear norm"}
    for (name, title), lines, cells in zip(titles.items(), over_time, by_head, strict=True):
        grid = np.full((len(layers), 1 + max(head["head"] for head in heads)), np.nan)
        for head in heads:
            lines.plot(times, head[name], ".-", color=_COLOURS[head["stratum"]], alpha=0.5, lw=1)
            grid[layers.index(head["layer"]), head["head"]] = head[name][-1]
        lines.set_xscale("log", base=2)
        lines.set(xlabel="Tokens", title=f"{title}: low stratum blue, high orange")
        figure.colorbar(cells.imshow(grid, aspect="auto"))
        cells.set(xlabel="Head", ylabel="Layer", title=f"{title} after {times[-1]:,} tokens")
        step = 1 + len(layers) // 16
        cells.set_yticks(range(0, len(layers), step), layers[::step])
    over_time[1].set_yscale("log")
    return figure


def plot_changes(result: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes, threshold = figure.subplots(), result["threshold"]
    for change in result["changes"]:
        shown = np.array(change["spectrum"][: 2 * change["rank"] + 1])
        label = "layer {layer}, {projection}".format(**change)
        axes.plot(1 + np.arange(len(shown)), shown / (shown[0] or 1), ".-", label=label)
    axes.axhline(threshold, color="#888888", ls="--", label="threshold")
    axes.set(xlabel="i", ylabel="σ_i / σ₁", yscale="log", ylim=(threshold / 100, 2))
    figure.legend(loc="outside right upper", fontsize="small")
    return figure


def render_report(result: dict[str, Any]) -> str:
    plot = plot_states if result["kind"] == "states" else plot_changes
    return render_page("jaxmem.probes", probe=result, plot=as_image(plot(result)))
