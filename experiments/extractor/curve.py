"""The score of an extractor against the passages that it was trained on.

    python -m experiments.extractor.curve --data conv-41-to-44.json

It trains the recipe, and keeps the LoRA at a few steps. Each then reads the evidence turns of a
sample of LoCoMo questions, and no other turn, which is far cheaper than whole conversations.
"""

import json
import random
import shutil
from collections.abc import Sequence
from pathlib import Path

import tyro
from matplotlib.figure import Figure

import jaxmem
from jaxmem.data.locomo import read_locomo
from jaxmem.training.extractor import extractor_lines

HERE = Path(__file__).parent
STEPS = (10, 40, 400)
_ADVERSARIAL = 5


def evidence_episode(file: Path, count: int) -> dict[str, object]:
    questions = [q for e in read_locomo(file) for q in e.questions if q.category != _ADVERSARIAL]
    chosen = random.Random(0).sample([q for q in questions if len(q.evidence) == 1], count)
    turns = dict.fromkeys(turn for question in chosen for turn in question.evidence)
    return {
        "turns": [{"text": t.text, "speaker": t.speaker, "time": t.time} for t in turns],
        "questions": [{"question": q.text, "answer": q.answer} for q in chosen],
    }


def plot(points: Sequence[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes, (prompt, *trained) = figure.subplots(), points
    passages, f1, low, high = ([p[k] for p in trained] for k in ("passages", "f1", "low", "high"))
    axes.plot(passages, f1, marker="o", label="trained")
    axes.fill_between(passages, low, high, alpha=0.15)
    axes.axhline(prompt["f1"], color="grey", linestyle="--", label="prompt with examples")
    axes.set(xscale="log", xlabel="passages trained on", ylabel="F1 from weights", ylim=(0, None))
    axes.set_xticks(passages, map(str, passages))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=130)


def main(data: Path, run: Path = Path("runs/curve"), questions: int = 48) -> None:
    """Run it again to resume."""
    recipe = jaxmem.override(jaxmem.Training(), [], HERE / "recipe.toml")
    run.mkdir(parents=True, exist_ok=True)
    (episode := run / "episode.jsonl").write_text(json.dumps(evidence_episode(data, questions)))
    lines, points = extractor_lines(HERE / "corpus", recipe), []
    for step in (0, *STEPS):
        adapter = run / f"{step}.safetensors"
        if step and not adapter.exists():
            jaxmem.train(recipe, run / "training", steps=step)
            shutil.copy(run / "training/extractor.safetensors", adapter)
        results = jaxmem.evaluate(
            "episodes",
            run / f"eval-{step}",
            data=episode,
            agents=["weights"],
            settings=[f'extraction.adapter="{adapter if step else ""}"'],
        )
        scores = results["agents"]["weights"]
        low, high = scores["f1_interval"]
        passages = round(step * sum(len(x.demonstrations) for x in lines) / len(lines))
        points.append({"passages": passages, "f1": scores["f1"], "low": low, "high": high})
        print(points[-1], flush=True)
    plot(points, HERE.parents[1] / "docs/extractor_curve.png")


if __name__ == "__main__":
    tyro.cli(main)
