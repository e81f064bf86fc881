"""Renders a run as one self-contained HTML page."""

from typing import Any

from jaxmem.evaluation.pages import as_image, render_page

METRIC_NAMES = {"f1": "F1", "judged": "Judged right", "score": "Score"}


def main_metric(results: dict[str, Any]) -> str:
    """The official one, if it was measured."""
    if results["official"] == "score":
        return "score"
    judged = any(agent["judged"] is not None for agent in results["agents"].values())
    return "judged" if results["official"] == "judged" and judged else "f1"


def _plot(agents: dict[str, Any], metric: str) -> str:
    """Scores with their intervals, beside what they cost, as an image that can run no script."""
    from matplotlib.figure import Figure

    scored = {label: agent for label, agent in agents.items() if agent[metric] is not None}
    if not scored:
        return ""
    figure = Figure(figsize=(10, 1 + 0.3 * len(scored)), layout="constrained")
    scores, tokens, seconds = figure.subplots(1, 3, sharey=True, width_ratios=[2, 1, 1])
    for place, agent in enumerate(scored.values()):
        scores.barh(place, agent[metric], color="#7aa6d6")
        if ends := agent[f"{metric}_interval"]:
            scores.plot(ends, [place, place], color="#1b2a3a", marker="|")
        tokens.barh(place, agent["prompt_tokens"] or 0, color="#b8c2cc")
        seconds.barh(place, agent["seconds"] or 0, color="#b8c2cc")
    scores.set_yticks(range(len(scored)), [label[:40] for label in scored], parse_math=False)
    scores.invert_yaxis()
    titles = f"{METRIC_NAMES[metric]}, with its 95% interval", "Prompt tokens", "Seconds"
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set(xlabel=title, xlim=(min(axes.dataLim.xmin * 1.05, 0), None))
        axes.spines[["top", "right"]].set_visible(False)
    return as_image(figure)


def render_report(results: dict[str, Any], predictions: list[dict[str, Any]]) -> str:
    questions: dict[str, list[dict[str, Any]]] = {}
    for row in predictions:
        questions.setdefault(row["id"], []).append(row)

    metric = main_metric(results)
    plot = _plot(results["agents"], metric)
    return render_page(
        "jaxmem.evaluation",
        run=results,
        metric=metric,
        title=METRIC_NAMES[metric],
        plot=plot,
        questions=questions.values(),
    )
