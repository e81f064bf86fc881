"""A free conversation between the agent and a simulated user, which the user may end."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from jaxmem.data.episodes import Turn
from jaxmem.sampling.form import Lines, Option
from jaxmem.users.scene import AGENT, USER, Move, Scene
from jaxmem.users.settings import Dialogue
from jaxmem.users.simulator import TO_SILENCE, Persona, UserState


def one_line(settings: Dialogue) -> Lines:
    """Without its own label to start from, a small model often speaks for the other side."""
    return [[Option(f"{AGENT}:", settings.reply_tokens)]]


def turn_progress(states: Sequence[UserState]) -> list[float]:
    """p = (Δtrust − Δanger) / 200"""
    return [(b.trust - a.trust - (b.anger - a.anger)) / 200 for a, b in pairwise(states)]


@dataclass(frozen=True)
class Meeting:
    """The agent's instructions and the user's persona for a free conversation."""

    brief: str
    persona: Persona
    opening: Turn | None
    """The first turn, if the agent does not write it. The user's may be left empty."""

    def form(self, settings: Dialogue) -> Lines:
        return one_line(settings)

    def talk(self, scene: Scene) -> Generator[Move, str, list[UserState]]:
        """Returns the user's state before the agent's first reply, and after each."""
        (profile, state), heard = self.persona, []
        if self.opening and self.opening.text:
            heard.append(scene.say(self.opening.speaker, self.opening.text))
        if self.opening and not (heard and heard[0].speaker == USER):
            # The agent has not acted yet, so this turn changes no emotion and cannot end the talk.
            heard.append(scene.show(scene.react(profile, state), state))
        states = [state]
        for _ in range(scene.cast.settings.rounds):
            said = scene.say(AGENT, (yield Move(self.brief, heard)))
            reaction = scene.react(profile, state) if said.text else TO_SILENCE
            states.append(state := state.after(reaction))
            heard = [said, scene.show(reaction, state)]
            if not (reaction.goes_on and state.patience):
                break
        return states
