"""Checks a judge, and whether each benchmark ranks a good, a careless and a silent script so.

    python -m experiments.dialogues.rank

The scripts and the tasks in CL-bench's layout are model-written. Run it again to resume.
"""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro

import jaxmem
from experiments.paired import with_interval
from jaxmem.data.episodes import Episode
from jaxmem.data.files import digest, read_json, write_text
from jaxmem.data.json_records import read_records
from jaxmem.evaluation.benchmarks import Request, find_benchmark
from jaxmem.evaluation.judge import Judge
from jaxmem.evaluation.scoring import verdicts_on
from jaxmem.evaluation.settings import Settings
from jaxmem.users.evaluation import make_cast
from jaxmem.users.scene import Cast, perform

FOLDER = Path(__file__).parent
AGENTS = ("good", "careless", "silent")
_SHORT = ["dialogue.thought_tokens=16", "dialogue.reply_tokens=8", "user.temperature=0"]
_CALLEE = "Thought: -\nGoal: same\nAnger: 0\nTrust: 0\nPatience: 0\nSay: Yes, go on.\nContinue: yes"
Scorer = Callable[[Episode, str], dict]
"""From an episode and an agent's name, to a `score` and anything else worth keeping."""


def dialogue_scorer(benchmark: str, cast: Cast) -> Scorer:
    records = (x for _, x in read_records(FOLDER / "replies.jsonl"))
    scripts = {x["id"]: x for x in records if x["benchmark"] == benchmark}

    def scored(episode: Episode, agent: str) -> dict:
        replies = iter(scripts[episode.id.partition(":")[0]].get(agent, ()))
        played = perform(episode.scenario, lambda move: next(replies, ""), cast)
        return played.result._asdict() | {"transcript": played.scene.transcript}

    return scored


def rubric_scorer(judge: Judge) -> Scorer:
    tasks = {x["metadata"]["task_id"]: x for _, x in read_records(FOLDER / "rubric_tasks.jsonl")}

    def scored(episode: Episode, agent: str) -> dict:
        reply, [question] = tasks[episode.id].get(agent, ""), episode.questions
        verdicts = verdicts_on(reply, question, find_benchmark("clbench"), judge)
        return verdicts | {"score": verdicts["rubrics_met"]}

    return scored


def rank(name: str, settings: Settings, limit: int, out: Path) -> None:
    """`eibench` has one exchange. `outbound` has two, with a callee who only listens."""
    data = FOLDER / "rubric_tasks.jsonl" if name == "clbench" else None
    episodes = find_benchmark(name).episodes(Request(data, settings, 0, None))
    settings = jaxmem.override(settings, [f"dialogue.rounds={1 + (name == 'outbound')}"])
    cast = make_cast(settings, settings.judge.model, out / "verdicts")
    if name == "outbound":
        cast = Cast(lambda *_: _CALLEE, cast.judge, cast.settings)
        episodes = episodes[::-1]  # the last are all different calls
    scorer = (
        dialogue_scorer(name, cast)
        if data is None
        else rubric_scorer(Judge(settings.judge, out / "verdicts"))
    )

    def score(episode: Episode, agent: str) -> float:
        if not (path := out / name / f"{digest(episode.id)}-{agent}.json").exists():
            write_text(path, json.dumps(scorer(episode, agent)))
        return 100 * read_json(path)["score"]

    scores = np.array([[score(episode, agent) for agent in AGENTS] for episode in episodes[:limit]])
    print(
        f"{name}, n = {len(scores)}:",
        dict(zip(AGENTS, scores.mean(0).round(1).tolist(), strict=True)),
    )
    for n in range(2):
        gap = with_interval(scores[:, n] - scores[:, n + 1])
        print(f"  {AGENTS[n]} less {AGENTS[n + 1]}: {gap}", flush=True)


def main(
    parts: tuple[str, ...] = ("judge", "clbench", "outbound", "eibench"),
    model: str = "HuggingFaceTB/SmolLM3-3B",
    limit: int = 12,
    changes: tuple[str, ...] = (),
    out: Path = Path("runs/rank"),
) -> None:
    named = [f"judge.model={model}", "judge.least_agreement=0.01"]
    settings = jaxmem.override(Settings(), [*named, *_SHORT, *changes])
    for part in parts:
        if part != "judge":
            rank(part, settings, limit, out)
            continue
        for name in ("longmemeval", "clbench", "outbound"):
            print(
                f"{name}: agreement {find_benchmark(name).check_judge(settings):.0f}%", flush=True
            )


if __name__ == "__main__":
    tyro.cli(main)
