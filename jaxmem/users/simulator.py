"""A user with a fixed profile, a changing state and hidden thoughts (after UserLM-R1)."""

import re
from typing import NamedTuple

from jaxmem.sampling.form import Lines, Option
from jaxmem.users import roles
from jaxmem.users.settings import Dialogue
from jaxmem.users.speakers import read_fields

LARGEST_CHANGE = 10
_AXES = ("anger", "trust", "patience")
_FIELDS = ("thought", "goal", *_AXES, "say", "continue")
_APPRAISALS = {
    f"What the Agent said makes me feel {x}": s for x, s in (("better", 1), ("worse", -1))
}
_ASIDE = re.compile(r"(?i)(?<=\s)[(\[*_]+(?:private )?thought[*_]*:")


class Reaction(NamedTuple):
    """A simulated user's turn. Only `say` is shown to the agent."""

    thought: str
    goal: str
    """A new one, if there is one."""
    anger: float
    trust: float
    patience: float
    """These three are changes."""
    say: str
    goes_on: bool


TO_SILENCE = Reaction("", "", LARGEST_CHANGE, -LARGEST_CHANGE, -LARGEST_CHANGE, "Hello?", True)
"""A simulator would be shown no turn to react to, and would go on as if it had been heard."""


class UserState(NamedTuple):
    """A simulated user's goal and emotions."""

    goal: str = "whatever this person would want here"
    anger: float = 20
    """Any bad feeling, from 0 to 100 like the next two."""
    trust: float = 50
    patience: float = 70

    def after(self, reaction: Reaction) -> "UserState":
        moved = (getattr(self, axis) + getattr(reaction, axis) for axis in _AXES)
        return UserState(reaction.goal or self.goal, *(min(max(x, 0), 100) for x in moved))


class Persona(NamedTuple):
    """A simulated user's profile and initial state."""

    profile: str
    state: UserState = UserState()
    """As it starts."""


def user_brief(profile: str, state: UserState) -> str:
    numbers = {axis: round(getattr(state, axis)) for axis in _AXES}
    about = roles.AS_USER.format(profile=profile)
    return about + roles.USER_STATE.format(goal=state.goal, **numbers)


def reaction_form(settings: Dialogue, appraises: bool = False) -> Lines:
    """With `appraises`, the thought opens by saying whether the agent's turn helped."""
    openings = [f"Thought: {words}" for words in _APPRAISALS] if appraises else ["Thought:"]
    changes = [f"{n:+d}" if n else "0" for n in range(-LARGEST_CHANGE, LARGEST_CHANGE + 1)]
    return [
        [Option(words, settings.thought_tokens) for words in openings],
        [Option("Goal: same"), Option("Goal: now", settings.thought_tokens // 2 + 1)],
        *([Option(f"{axis.title()}: {change}") for change in changes] for axis in _AXES),
        [Option("Say:", settings.reply_tokens)],
        [Option("Continue: yes"), Option("Continue: no")],
    ]


def parse_reaction(reply: str) -> Reaction:
    """Raises `ValueError`, in words that the model is then shown."""
    fields = read_fields(reply, *_FIELDS)

    def found(name: str, pattern: str) -> str:
        if not (match := re.match(pattern, fields.get(name, ""), re.IGNORECASE)):
            raise ValueError(f"the line {name.title()} is missing or is not as described.")
        return match[1]

    def change(axis: str) -> float:
        # With a second number, or as a large one with no sign, it is a level.
        written = found(axis, r"[*_\"]*([-+−–]?\d+(?:\.\d+)?)\D*$")
        number = float(re.sub("[−–]", "-", written))
        if written[0].isdigit() and number > LARGEST_CHANGE:
            raise ValueError(f"the line {axis.title()} must hold the change, and not the level.")
        return min(max(number, -LARGEST_CHANGE), LARGEST_CHANGE)

    new = re.match(r"(?i)\W*now\b\W*(.*)", fields.get("goal", ""))
    anger, trust, patience = map(change, _AXES)
    for words, sign in _APPRAISALS.items():  # a small model takes minus for bad, in anger too
        if fields.get("thought", "").startswith(words):
            anger, trust = -sign * abs(anger), sign * abs(trust)
    goes_on = found("continue", r"\W*(yes|no)\b").lower() == "yes"
    fields["say"] = _ASIDE.split(fields.get("say", ""))[0].strip()
    say, goal = found("say", "(.+)" if goes_on else "(.*)"), new[1] if new else ""
    return Reaction(fields.get("thought", ""), goal, anger, trust, patience, say, goes_on)
