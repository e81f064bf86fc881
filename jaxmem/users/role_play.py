"""Trains a simulator in the user's role: on real people's turns, or by rule and rubric."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from jaxmem.data.episodes import Turn
from jaxmem.data.examples import Example
from jaxmem.sampling.form import Lines
from jaxmem.users import roles
from jaxmem.users.meeting import Meeting, one_line
from jaxmem.users.scene import AGENT, USER, Move, Result, Scene, Script, prompt_for
from jaxmem.users.settings import Dialogue
from jaxmem.users.simulator import Reaction, parse_reaction, reaction_form, user_brief

Rubric = Callable[[str, str], float | None]
"""From what came before a user's turn, and the turn, to a score from 0 to 1."""

_LIKE_AN_ASSISTANT = re.compile(r"\b(an AI|language model|(help|assist) you)\b", re.IGNORECASE)


def seen_as(user: str, turns: Sequence[Turn]) -> list[Turn]:
    """With that speaker as the User, and all others as the Agent."""
    return [Turn(" ".join(t.text.split()), USER if t.speaker == user else AGENT) for t in turns]


def user_context(profile: str, turns: Sequence[Turn]) -> str:
    return prompt_for(roles.AS_USER.format(profile=profile), turns)


def reversed_turns(profile: str, turns: Sequence[Turn], context: int) -> Iterator[Example]:
    """An example for `sft` from each of the User's turns, after the `context` turns before it."""
    for number, turn in enumerate(turns):
        if turn.speaker == USER and turn.text:
            before = user_context(profile, turns[max(number - context, 0) : number])
            sides = {"user": before, "assistant": turn.text}
            yield {"messages": [{"role": role, "content": text} for role, text in sides.items()]}


def rule_reward(reaction: Reaction, earlier: Sequence[Turn]) -> float:
    """The share of five rules that a turn keeps."""
    said, thought = reaction.say.casefold(), reaction.thought.casefold()
    return fmean(
        [
            bool(re.search(r"""[.!?…。！？]["')”]*$""", said)),  # it was not cut off
            all(said != turn.text.casefold() for turn in earlier),
            bool(thought) and thought not in said,
            not _LIKE_AN_ASSISTANT.search(said),
            reaction.anger * reaction.trust <= 0,  # anger and trust do not move together
        ]
    )


@dataclass(frozen=True)
class AsUser:
    """A meeting with the roles swapped: the policy is the user, and the simulator the agent."""

    meeting: Meeting
    rubric: Rubric
    rubric_weight: float

    def form(self, settings: Dialogue) -> Lines:
        return reaction_form(settings)

    def script(self, scene: Scene) -> Script:
        meeting, settings, rewards = self.meeting, scene.cast.settings, list[float]()
        profile, state, heard = scene.profile(meeting.persona.profile), meeting.persona.state, []
        if meeting.opening and meeting.opening.text:
            heard.append(scene.say(meeting.opening.speaker, meeting.opening.text))
        for _ in range(settings.rounds):
            if not (heard and heard[-1].speaker == AGENT):
                heard.append(scene.say(AGENT, scene.speak(meeting.brief, one_line(settings))))
            reply = yield Move(user_brief(profile, state), heard)
            try:
                reaction = parse_reaction(reply)
            except ValueError as error:  # here it is the side under test that failed
                return Result(fmean([*rewards, 0]), [*rewards, 0], {"fault": str(error)})
            rated, weight = 0.0, self.rubric_weight
            if weight:
                if (found := self.rubric(user_context(profile, scene.turns), reaction.say)) is None:
                    return Result(None, details={"judged": None})
                rated = found
            rewards.append((1 - weight) * rule_reward(reaction, scene.turns) + weight * rated)
            state = state.after(reaction)
            heard = [scene.show(reaction, state)]
            if not (reaction.goes_on and state.patience):
                break
        return Result(fmean(rewards), rewards)
