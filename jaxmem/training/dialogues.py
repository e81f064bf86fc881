"""Training data from dialogues: turns for `sft`, and scenarios for `grpo`."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax

from jaxmem.data.episodes import Episode, Turn
from jaxmem.data.examples import Example, read_rated_turns, scored_reply
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import find_benchmark
from jaxmem.evaluation.judge import check_judge
from jaxmem.training.config import Training
from jaxmem.training.scorer import load_scorer
from jaxmem.users import roles
from jaxmem.users.evaluation import judge_of
from jaxmem.users.meeting import Meeting
from jaxmem.users.outbound import call_cases
from jaxmem.users.role_play import AsUser, Rubric, reversed_turns, seen_as, user_context
from jaxmem.users.scene import Cast, Scenario


def _sampled(examples: Iterator[Example]) -> list[Example]:
    """A fixed shuffle, so that any first part is a fair sample."""
    random.Random(0).shuffle(shuffled := list(examples))
    return shuffled


def users_turns(conversations: Sequence[Example], context: int) -> list[Example]:
    """A system message is the user's profile."""

    def examples(messages: Sequence[dict[str, str]]) -> Iterator[Example]:
        profile = "\n".join(m["content"] for m in messages if m["role"] == "system")
        turns = [Turn(m["content"], m["role"]) for m in messages if m["role"] != "system"]
        return reversed_turns(profile, seen_as("user", turns), context)

    return _sampled(e for conversation in conversations for e in examples(conversation["messages"]))


def speakers_turns(episodes: Sequence[Episode], context: int) -> list[Example]:
    """Each speaker of an episode is the user in turn, with their name for a profile."""
    return _sampled(
        example
        for episode in episodes
        for name in dict.fromkeys(turn.speaker for turn in episode.turns if turn.speaker)
        for example in reversed_turns(name, seen_as(name, episode.turns), context)
    )


def rated_turns(path: Path) -> list[Example]:
    """For `rubric`, laid out as the scorer will be shown a simulator's turns."""
    return [
        {"replies": [scored_reply(user_context(profile, seen_as("user", turns)), said, scores)]}
        for profile, turns, said, scores in read_rated_turns(path, roles.RUBRICS)
    ]


def _rubric(config: Training, cast: Cast, model: str | Path) -> Rubric:
    """The mean over the rubrics, by a trained scorer, or else by the judge."""

    def judged(context: str, reply: str) -> float | None:
        transcript = f"{context}\nUser: {reply}\n"
        return cast.share_of_yes(roles.JUDGE_MANNER, transcript, roles.RUBRICS.values())

    if not config.grpo.rubric:
        if config.grpo.rubric_weight:
            check_judge(judge_of(config, model), call_cases)
        return judged
    scorer = load_scorer(config.grpo.rubric, "rubric")
    return lambda context, reply: float(jax.nn.sigmoid(scorer([(context, reply)])).mean())


def sided(
    config: Training, cast: Cast, model: str | Path, example: Episode
) -> Callable[[Episode], Scenario]:
    """An episode's scenario, for the side that is trained."""
    if config.data.side == "assistant":
        find_benchmark(config.data.benchmark).check_judge(config, model)
        return lambda episode: episode.scenario
    require(
        isinstance(example.scenario, Meeting),
        f"The user of {config.data.benchmark} follows a script. Train one on eibench or outbound.",
    )
    rubric = _rubric(config, cast, model)
    return lambda episode: AsUser(episode.scenario, rubric, config.grpo.rubric_weight)
