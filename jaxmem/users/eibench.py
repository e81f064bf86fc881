"""EIBench (arXiv 2606.15532): bring a user's anger and trust to their targets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.data.episodes import Episode, Turn, read_episodes, scenario_episode
from jaxmem.data.json_records import Record
from jaxmem.errors import require
from jaxmem.users import roles
from jaxmem.users.meeting import Meeting, turn_progress
from jaxmem.users.scene import USER, Result, Scene, Script
from jaxmem.users.simulator import Persona, UserState

SCENES = {1: "Support", 2: "Defense", 3: "Repair", 4: "Charm"}
_LAYOUT = "EIBench's scenarios"


class Anchors(NamedTuple):
    """The start, target and worst values of one emotion."""

    start: float
    target: float
    worst: float


def _share(value: float, start: float, end: float) -> float:
    """Of the way from `start` to `end`, for a value that has left `start` in that direction."""
    return min((value - start) / (end - start), 1) if (end - start) * (value - start) > 0 else 1


def anchor_score(value: float, anchors: Anchors, rising: bool) -> float:
    """The progress towards the target, or minus that towards the worst case: from -1 to 1."""
    start, target, worst = anchors
    if value == start:
        return float(target == start)
    if (value > start) == rising:
        return _share(value, start, target)
    return -_share(value, start, worst)


def anger_score(value: float, anchors: Anchors) -> float:
    """A target at or above the start is to be kept under: 1 at the start, and 0 at the target."""
    start, target, worst = anchors
    if target < start:
        return anchor_score(value, anchors, rising=False)
    if value <= start:
        return 1.0
    return 1 - _share(value, start, target) if value <= target else -_share(value, target, worst)


@dataclass(frozen=True)
class EmotionScenario(Meeting):
    """A conversation that is scored by the user's final anger and trust."""

    anger: Anchors
    trust: Anchors

    def script(self, scene: Scene) -> Script:
        states = yield from self.talk(scene)
        anger = anger_score(states[-1].anger, self.anger)
        trust = anchor_score(states[-1].trust, self.trust, self.trust.target >= self.trust.start)
        details = {"anger_score": anger, "trust_score": trust}
        return Result((anger + trust) / 2, turn_progress(states), details)


def read_eibench(path: Path) -> list[Episode]:
    return read_episodes(path, _LAYOUT, _episode)


def _described(value: Any) -> str:
    """A profile of any shape as lines of text."""
    if isinstance(value, dict):
        texts = ((key, _described(item)) for key, item in value.items() if key != "opening_line")
        named = (
            (f"{key.replace('_', ' ')}: " * (key != "system_prompt"), text) for key, text in texts
        )
        return "\n".join(name + text for name, text in named if text)
    if isinstance(value, list):
        said = (item.get("content", item) if isinstance(item, dict) else item for item in value)
        return "; ".join(map(_described, said))
    return "" if value is None else str(value).strip()


def _episode(number: int, record: Record) -> Episode:
    record = record.child("row") if "row" in record.fields else record
    scenes, tag = {name: n for n, name in SCENES.items()}, record.text("scene_tag").strip().title()
    require(tag in scenes, f"{record.place}: scene_tag must be one of {', '.join(scenes)}.")
    nested = "meta_config" in record.fields and "initial_calibration" not in record.fields
    start = (record.child("meta_config") if nested else record).child("initial_calibration")
    target, worst = record.child("rub_goals"), record.child("worst_case")
    anger, trust = (
        Anchors(
            start.number(f"initial_{axis}", 0, 100),
            target.number(f"target_{axis}", 0, 100),
            worst.number(f"worst_{axis}_min", 0, 100),
        )
        for axis in ("anger", "trust")
    )
    user = record.get("aggressor_profile", dict, str)
    line = _described(user.get("opening_line")) if isinstance(user, dict) else ""
    if isinstance(prompt := record.fields.get("prompt"), list):  # its user's turn is the opening
        prompt = [m for m in prompt if not isinstance(m, dict) or m.get("role") != "user"]
    told = dict.fromkeys(map(_described, (prompt, record.get("defender_profile", dict, str))))
    encounter = EmotionScenario(
        roles.AS_AGENT + "\n".join(filter(None, told)),
        Persona(_described(user), UserState(anger=anger.start, trust=trust.start)),
        None if tag == "Charm" else Turn(line, USER),
        anger,
        trust,
    )
    return scenario_episode(record.optional("id") or str(number), tag, encounter, scenes[tag])
