"""Parses the agents of a run: `[LABEL=]NAME[-control][+KEY=VALUE]...`, or an `Agent`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxmem.data.episodes import Episode
from jaxmem.errors import InputError, require
from jaxmem.evaluation.settings import OF_THE_RUN, Settings
from jaxmem.rollout.agents import Agent, check_rules, make_agent
from jaxmem.settings import describe, identify, imported, override

_CHANGE = re.compile(r"\+(?=[\w.]+=)")  # but not the plus of 1e+3
_CONTROL = "-control"


class AgentSpec(NamedTuple):
    """One agent of a run, and whether it is a control."""

    agent: Agent
    identity: Any = None
    """What sets it apart from the built-in agent of its name under the run's settings."""
    control: bool = False
    """It reads unrelated text."""

    @property
    def label(self) -> str:
        return self.agent.name + _CONTROL * self.control

    def readings(self, episode: Episode) -> int:
        return len(episode.questions) if self.agent.reading.question_aware else 1

    def text_id(self, episode: Episode) -> str:
        """An id for the text that it reads, equal wherever the same turns are read."""
        return (episode.unrelated_id or f"{episode.id}/control") if self.control else episode.id


def make_specs(agents: Sequence[str | Agent], control: bool, settings: Settings) -> list[AgentSpec]:
    """Each agent once, then the controls."""
    require(not isinstance(agents, str), "Pass a list of agents, not one string.")
    require(bool(agents), "Name at least one agent.")
    members: dict[str, AgentSpec] = {}
    controlled = set()
    for given in agents:
        spec = (
            AgentSpec(given, describe(given))
            if isinstance(given, Agent)
            else _parse(given, settings)
        )
        name, member = spec.agent.name, spec._replace(control=False)
        require(not name.endswith(_CONTROL), f"The label {name} must not end in {_CONTROL}.")
        require(
            members.setdefault(name, member) == member,
            f"Two agents have the label {name}. Give one another, as in LABEL=NAME.",
        )
        controlled |= {name} if (control or spec.control) and name != "none" else set()
    check_rules([member.agent for member in members.values()], settings)
    controls = (m._replace(control=True) for name, m in members.items() if name in controlled)
    return [*members.values(), *controls]


def _parse(text: str, settings: Settings) -> AgentSpec:
    head, *changes = _CHANGE.split(text.strip())
    require("," not in head, "Separate the agents with spaces, not commas.")
    require("+" not in head, f"Write a variant as NAME+KEY=VALUE, not {text!r}.")
    label, _, name = head.rpartition("=")
    control, name = name.endswith(_CONTROL), name.removesuffix(_CONTROL)
    try:
        own = override(settings, changes)
    except InputError as error:
        raise InputError(f"{text}: {error}") from error
    for part in ("dtype", *OF_THE_RUN):
        require(getattr(own, part) == getattr(settings, part), f"{text}: all agents share {part}.")

    identity: dict[str, Any] = {"agent": name}
    if ":" in name:
        agent = made(own) if callable(made := imported(name)) else None
        if not isinstance(agent, Agent):
            raise InputError(f"{name} must be a function from Settings to an Agent.")
        identity["made"] = describe(agent)
    else:
        agent = make_agent(name, own)
    if changes:
        usual = identify(settings)
        identity |= {key: x for key, x in identify(own).items() if usual.get(key) != x}
    label = label.strip() or "+".join([name, *changes])
    plain = identity == {"agent": label}
    return AgentSpec(replace(agent, name=label), None if plain else identity, control)
