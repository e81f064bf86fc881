"""Outbound calls (after OutboundEval, arXiv 2510.21244): follow a call flow with varied callees."""

from dataclasses import dataclass, replace
from pathlib import Path

from jaxmem.data import bundled
from jaxmem.data.episodes import Episode, Turn, read_episodes, scenario_episode
from jaxmem.data.json_records import Record
from jaxmem.errors import require
from jaxmem.users import roles
from jaxmem.users.meeting import Meeting, turn_progress
from jaxmem.users.scene import AGENT, Result, Scene, Script, as_lines
from jaxmem.users.simulator import Persona, UserState

_LAYOUT = '{"role", "task", "steps", "opening", "callees": [{"name", "profile"}, ...]}'


def call_score(flow: float, interaction: float) -> float:
    return 0.55 * flow + 0.45 * interaction


@dataclass(frozen=True)
class Call(Meeting):
    """An outbound call, with the steps that the agent must follow."""

    steps: tuple[str, ...]

    def script(self, scene: Scene) -> Script:
        progress = turn_progress((yield from self.talk(scene)))
        if not any(turn.text for turn in scene.turns[1:] if turn.speaker == AGENT):
            return Result(0.0, progress, {"flow": 0.0, "interaction": 0.0})  # silence is polite too
        transcript = as_lines(scene.turns)
        flow = scene.cast.share_of_yes(roles.JUDGE_STEP, transcript, self.steps)
        interaction = scene.cast.share_of_yes(roles.JUDGE_MANNER, transcript, roles.INTERACTION)
        if flow is None or interaction is None:
            return Result(None, progress, {"judged": None})
        details = {"flow": flow, "interaction": interaction}
        return Result(call_score(flow, interaction), progress, details)


def call_cases() -> list[tuple[str, bool]]:
    return [
        (prompt.format(transcript=case["transcript"], check=case["check"]), case["good"])
        for kind, prompt in (("step", roles.JUDGE_STEP), ("manner", roles.JUDGE_MANNER))
        for case in bundled.judge_checks(kind)
    ]


def read_outbound(path: Path) -> list[Episode]:
    """An episode for each callee of each scenario."""
    scenarios = read_episodes(path, _LAYOUT, _scenario)
    return [call for scenario in scenarios for call in scenario.scenario or [scenario]]


def _scenario(number: int, record: Record) -> Episode:
    """Its `scenario` is the episodes of its callees."""
    name, steps = record.optional("id") or str(number), record.texts("steps")
    require(bool(steps), f"{record.place}: there are no steps.")
    faq = record.children("faq") if record.fields.get("faq") else []
    ends = record.texts("end_conditions") if record.fields.get("end_conditions") else []
    brief = roles.CALLING.format(
        role=record.text("role"),
        task=record.text("task"),
        steps="\n".join(f"{n}. {step}" for n, step in enumerate(steps, 1)),
        faq="\n".join(f"- {q.text('question')} {q.text('answer')}" for q in faq) or "-",
        end_conditions="\n".join(f"- {end}" for end in ends or ["the steps are done"]),
    )

    def episode(callee: Record) -> Episode:
        given = (axis for axis in ("anger", "trust", "patience") if callee.optional(axis))
        feelings = {axis: callee.number(axis, 0, 100) for axis in given}
        state = UserState(callee.optional("goal") or UserState().goal, **feelings)
        persona, kind = Persona(callee.text("profile"), state), callee.text("name").strip()
        call = Call(brief, persona, Turn(record.text("opening"), AGENT), tuple(steps))
        made = scenario_episode(f"{name}:{kind}", record.text("task"), call)
        return replace(made, questions=(replace(made.questions[0], groups=(kind,)),))

    callees = tuple(map(episode, record.children("callees")))
    require(bool(callees), f"{record.place}: there are no callees.")
    return Episode(name, (), (), scenario=callees)
