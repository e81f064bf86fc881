"""The dialogue benchmarks, and the runner that plays them for `evaluate`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import jax

from jaxmem.data import bundled
from jaxmem.data.endpoint import Endpoint
from jaxmem.data.episodes import Episode
from jaxmem.data.files import checksum
from jaxmem.data.progress import Report
from jaxmem.evaluation.agent_specs import AgentSpec
from jaxmem.evaluation.benchmarks import Benchmark, Request
from jaxmem.evaluation.episode_runner import EpisodeRunner, write_costs
from jaxmem.evaluation.judge import Judge, require_usable
from jaxmem.evaluation.plan import Plan
from jaxmem.evaluation.scoring import Row, scored_row
from jaxmem.evaluation.settings import JudgeSettings, Settings
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.text_io import TextAgent
from jaxmem.users import chronos_data, eibench, outbound, returning
from jaxmem.users.conversing import Conversation, converse, in_dialogue
from jaxmem.users.profiles import read_profile
from jaxmem.users.scene import AGENT, Cast
from jaxmem.users.settings import Dialogue, User
from jaxmem.users.speakers import make_speaker


def _chronos(request: Request) -> list[Episode]:
    settings = request.settings.chronos
    if request.data:
        return chronos_data.read_chronos(request.data, settings)
    return chronos_data.generate_chronos(settings, request.seed, request.limit)


_NOT_PUBLISHED = (
    "The simulator's prompts are ours, and without --data so are the scenarios, which are "
    "model-written. This is not the published benchmark's score."
)
_dialogue = partial(Benchmark, f1=None, official="score", judge_cases=None)
BENCHMARKS = (
    _dialogue(
        "eibench",
        lambda r: eibench.read_eibench(r.data or bundled.scenarios("eibench")),
        lowest_score=-1.0,
        categories=eibench.SCENES,
        caveat=f"This score runs from -100 to 100. {_NOT_PUBLISHED}",
    ),
    _dialogue(
        "chronos",
        _chronos,
        categories=chronos_data.BRANCHES,
        caveat=_NOT_PUBLISHED,
    ),
    _dialogue(
        "outbound",
        lambda r: outbound.read_outbound(r.data or bundled.scenarios("outbound")),
        judge_cases=outbound.call_cases,
        caveat=_NOT_PUBLISHED,
    ),
    _dialogue(
        "returning",
        lambda r: returning.read_returning(r.data or bundled.scenarios("returning")),
        settings=Settings(context_budget=128, dialogue=Dialogue(recall=True)),
        caveat="The user is scripted. Without --data, the meetings are model-written.",
    ),
)


def _simulator_of(settings: Settings, model: str | Path) -> User:
    """The run's model, unless another is named."""
    return replace(settings.user, model=settings.user.model or str(model))


def judge_of(settings: Settings, model: str | Path) -> JudgeSettings:
    """The simulator, unless a judge is named."""
    if settings.judge.model:
        return settings.judge
    user = _simulator_of(settings, model)
    return replace(settings.judge, **{x.name: getattr(user, x.name) for x in fields(Endpoint)})


def make_cast(settings: Settings, model: str | Path, verdicts: Path) -> Cast:
    require_usable(settings.user, "simulator")
    user = _simulator_of(settings, model)
    judge = Judge(judge_of(settings, model), verdicts)
    return Cast(
        make_speaker(user, settings.dtype),
        lambda question: judge([question]),
        settings.dialogue,
        user.retries,
        read_profile(Path(user.profile)) if user.profile else "",
    )


def dialogue_row(
    benchmark: Benchmark, episode: Episode, label: str, conversation: Conversation
) -> Row:
    performance, lengths = conversation.performance, conversation.prompt_tokens
    (score, progress, details), transcript = performance.result, performance.scene.transcript
    last = next((line["text"] for line in transcript[::-1] if line["speaker"] == AGENT), "")
    if failure := details.get("simulator_failure"):
        logging.getLogger(__name__).warning("%s: the simulator failed. %s", episode.id, failure)
    return scored_row(benchmark, episode.questions[0], label, last) | {
        "score": score,
        "progress": list(progress),
        "prompt_tokens": fmean(lengths) if lengths else None,
        "transcript": transcript,
        **details,
    }


@dataclass
class DialogueRunner:
    """Plays `episode_batch` dialogues at a time, and hands them out one by one."""

    benchmark: Benchmark
    runner: EpisodeRunner
    cast: Cast
    _played: dict[tuple[str, str], Conversation] = field(default_factory=dict)

    def reader(self, agent: Agent, episode: Episode, report: Report) -> TextAgent:
        params, tokenizer = self.runner.text_agent(agent, report).params, self.runner.tokenizer
        form = episode.scenario.form(self.cast.settings)
        return TextAgent(*in_dialogue(agent, params, tokenizer, form), tokenizer)

    def run(
        self, spec: AgentSpec, episodes: Sequence[Episode], report: Report
    ) -> tuple[list[Row], dict[str, Any]]:
        """The row and the costs of the first of `episodes`."""
        first, agent, size = episodes[0], spec.agent, spec.agent.episode_batch
        if (agent.name, first.id) not in self._played:
            group, seed = episodes[:size], seed_key(self.runner.seed)
            keys = [jax.random.fold_in(seed, checksum(episode.id)) for episode in group]
            reader, scenarios = self.reader(agent, first, report), [e.scenario for e in group]
            played = converse(reader, scenarios, keys, self.cast, size, report)
            self._played |= {(agent.name, e.id): c for e, c in zip(group, played, strict=True)}
        conversation = self._played.pop((agent.name, first.id))
        known = conversation.recollection()
        costs = {"seconds": known.seconds} | write_costs(known)
        return [dialogue_row(self.benchmark, first, agent.name, conversation)], costs


def make_runner(plan: Plan, runner: EpisodeRunner, verdicts: Path) -> DialogueRunner:
    return DialogueRunner(plan.benchmark, runner, make_cast(plan.settings, plan.model, verdicts))
