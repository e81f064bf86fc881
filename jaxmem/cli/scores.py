"""An evaluation's results as tables on stdout."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from jaxmem.cli.printing import print_table
from jaxmem.data.zsre import UNRELATED
from jaxmem.evaluation.report import METRIC_NAMES, main_metric

_SCORES = {
    "f1": "F1",
    "em": "EM",
    "contains": "Contains",
    "judged": "Judged",
    "rubrics_met": "Rubrics",
}
_SCORES |= {"score": "Score", "anger_score": "Anger", "trust_score": "Trust"}
_SCORES |= {"flow": "Flow", "interaction": "Interaction"}
_STAGES = {
    "coverage": "Answers whose words are in some pair",
    "evidence_recall": "Evidence that was retrieved",
    "gate_shut": "Questions for which the gate stayed shut",
    "declined": "Questions that the reader declined",
}
_SHOWN_FAILURES = 10


def _interval(scores: dict[str, Any], metric: str) -> str | None:
    ends = scores[f"{metric}_interval"]
    return ends and "{:.1f} to {:.1f}".format(*ends)


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _parts(scores: dict[str, Any]) -> dict[str, Any]:
    named = {f"{number} {part['name']}": part for number, part in scores["categories"].items()}
    return named or scores["groups"]


def print_results(results: dict[str, Any], out: Path) -> None:
    agents, metric = results["agents"], main_metric(results)
    others = [
        k for k in _SCORES if k != metric and any(a.get(k) is not None for a in agents.values())
    ]

    def row(a: dict[str, Any]) -> list[object]:
        costs = _whole(a["prompt_tokens"]), _whole(a["seconds"])
        return [a["n"], a[metric], _interval(a, metric), *map(a.get, others), *costs]

    print_table(
        ", ".join(filter(None, [results["benchmark"], results["data"], results["model"]])),
        [
            "Agent",
            "n",
            _SCORES[metric],
            "95% interval",
            *(_SCORES[key] for key in others),
            "Tokens",
            "Seconds",
        ],
        [[label, *row(a)] for label, a in agents.items()],
    )
    scored = {label: a for label, a in agents.items() if a[metric] is not None}
    if scored and (parts := _parts(next(iter(scored.values())))):
        print_table(
            f"{METRIC_NAMES[metric]} by category: {', '.join(parts)}",
            ["Agent", *(f"{name.split()[0]}\nn = {part['n']}" for name, part in parts.items())],
            [
                [label, *(part[metric] for part in _parts(a).values())]
                for label, a in scored.items()
            ],
        )
    ranked = sorted(scored, key=lambda label: -scored[label][metric])
    controlled = [(label, f"{label}-control") for label in scored if f"{label}-control" in scored]
    for label, other in dict.fromkeys([*controlled, *pairwise(ranked[:2])]):
        if (gain := agents[label]["over"][other])[metric] is not None:
            interval = _interval(gain, metric) or "too few questions for an interval"
            print(f"{label} over {other}: {gain[metric]:+.1f} ({interval}).")
    if results["benchmark"] == "locomo":
        published = (f"{n} {a['tmem_f1']:.1f}" for n, a in scored.items())
        print(f"F1 as the TMEM paper scores it: {', '.join(published)}.")
    if results["benchmark"] == "zsre" and "none" in agents:
        for label, over in agents["none"]["over"].items():
            if part := over["categories"].get(str(UNRELATED)):
                print(f"Unrelated answers that {label} leaves unchanged: {part['same']:.1f}%.")
    if sums := [f"{n} {a['f1_sum']:.2f}" for n, a in agents.items() if "f1_sum" in a]:
        print(f"F1 summed over a task's answers: {', '.join(sums)}.")
    for key, name in _STAGES.items():
        if found := [f"{n} {a[key]:.1f}%" for n, a in agents.items() if a.get(key) is not None]:
            print(f"{name}: {', '.join(found)}.")
    _print_trouble(results, metric)
    if peak := results.get("peak_memory_bytes"):
        print(f"Peak memory {peak / 1e9:.1f} GB.", end=" ")
    print(f"The results are in {out}.")


def _print_trouble(results: dict[str, Any], metric: str) -> None:
    if results["caveat"]:
        print(results["caveat"])
    if results["official"] != metric:
        print("The official score needs a judge: `jaxmem compare` with --set judge.model=MODEL.")
    for failure in results["failures"][:_SHOWN_FAILURES]:
        outcome = f"scores the least for {failure['agent']}" if failure["agent"] else "was left out"
        print(f"{failure['episode']} {outcome}: {failure['error']}")
    if (count := len(results["failures"])) > _SHOWN_FAILURES:
        print(f"results.json lists all {count} failures.")
    if (agreement := results.get("judge_agreement")) is not None:
        print(f"The judge was right on {agreement:.0f}% of the clear cases that check it.")
    _print_judge_failures(sum(agent["judge_failures"] for agent in results["agents"].values()))
    if count := sum(agent["simulator_failures"] for agent in results["agents"].values()):
        print(f"The simulator failed in {count} dialogues, left out here. Run this again to retry.")


def _print_judge_failures(count: int) -> None:
    if count:
        print(f"The judge failed on {count} answers, which are left out. Run this again to retry.")


def print_scores(scores: dict[str, Any]) -> None:
    parts = _parts(scores) | {"headline": scores}
    keys = [key for key in _SCORES if any(part.get(key) is not None for part in parts.values())]
    rows = [[name, part["n"], *map(part.get, keys)] for name, part in parts.items()]
    print_table("", ["Category", "n", *(_SCORES[key] for key in keys)], rows)
    if scores["unanswered"]:
        print(f"{scores['unanswered']} questions have no prediction, and are left out.")
    if scores["caveat"]:
        print(scores["caveat"])
    _print_judge_failures(scores["judge_failures"])


def print_estimate(plan: dict[str, Any]) -> None:
    print_table(
        "{benchmark}, {model}: {episodes} episodes, {questions} questions".format(**plan),
        ["Agent", "Minutes", "GB", "Episodes at once", "Spans at once", "Questions at once"],
        [
            (
                n,
                a["seconds"] / 60,
                a["peak_memory_bytes"] / 1e9,
                *a["batches"].values(),
            )
            for n, a in plan["agents"].items()
        ],
    )
    print(
        f"Roughly {plan['seconds'] / 60:,.0f} minutes in all on this {plan['device']}, with shared "
        "extraction counted once, and without compilation, calibration or judging."
    )
    fits = all(a["peak_memory_bytes"] <= plan["device_bytes"] for a in plan["agents"].values())
    verdict = "should be enough" if fits else "is too little: choose a smaller model or dtype"
    print(f"Its {plan['device_bytes'] / 1e9:.0f} GB of memory {verdict}.")
