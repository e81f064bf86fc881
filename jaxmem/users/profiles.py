"""A simulator's profile that evolves from a person's own chat (after MUSE, arXiv 2604.13828)."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from jaxmem.data.endpoint import CONNECTION_KEYS, EndpointError
from jaxmem.data.episodes import Question, Turn
from jaxmem.data.files import checksum, digest, read_json_object, write_text
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.data.progress import Report, silent
from jaxmem.data.records import Message
from jaxmem.data.user_files import read_file
from jaxmem.errors import InputError, require, require_positive, unknown
from jaxmem.evaluation.judge import require_usable
from jaxmem.evaluation.metrics import tmem_f1
from jaxmem.sampling.form import Option
from jaxmem.settings import flatten
from jaxmem.users import roles
from jaxmem.users.role_play import seen_as, user_context
from jaxmem.users.scene import USER, Cast, Scene, SimulatorError, as_lines
from jaxmem.users.settings import Dialogue, User
from jaxmem.users.simulator import UserState
from jaxmem.users.speakers import LocalSpeaker, make_speaker

FORMAT = 1
_MAY_CHANGE = ("revisions", *(f"user.{key}" for key in CONNECTION_KEYS))


@dataclass(frozen=True)
class Profiling:
    """The settings of `evolve_profile`."""

    revisions: int = 3
    turns: int = 4
    """The person's turns that are played to explain a profile's faults, and to score it."""
    context_turns: int = 6
    """The earlier turns that the simulator is shown before each of those."""
    drafting_turns: int = 24
    profile_tokens: int = 96
    """The longest profile, from a local model."""
    user: User = field(default_factory=User)
    dialogue: Dialogue = field(default_factory=Dialogue)

    def __post_init__(self) -> None:
        require_positive(self, "turns", "context_turns", "drafting_turns", "profile_tokens")
        require(self.revisions >= 0, "revisions must be 0 or more.")


def _stored(path: Path) -> dict[str, Any]:
    stored = read_json_object(path)
    require(
        stored.get("format") == FORMAT and isinstance(stored.get("profile"), str),
        f"{path} is not a profile of format {FORMAT}, as `jaxmem profile` writes them.",
    )
    return stored


def read_profile(path: Path) -> str:
    return _stored(path)["profile"]


def _chat(path: Path, speaker: str) -> list[Turn]:
    """`speaker` is a name or a role."""
    messages = [m for m in read_file(path) if isinstance(m, Message) and m.content.strip()]
    messages = [m for m in messages if m.role in ("user", "assistant")]
    require(bool(messages), f"{path} holds no chat.")
    known = dict.fromkeys(name for m in messages for name in (m.role, m.name) if name)
    if speaker not in known:
        raise unknown("speaker", speaker, known)
    turns = [Turn(m.content, speaker if speaker in (m.name, m.role) else "") for m in messages]
    return seen_as(speaker, turns)


@dataclass(frozen=True)
class _Evolution:
    cast: Cast
    settings: Profiling
    turns: Sequence[Turn]
    seed: int

    def write(self, prompt: str) -> str:
        form = [[Option("", self.settings.profile_tokens)]]
        for attempt in range(self.cast.retries + 1):
            if text := self.cast.speaker(prompt, form, checksum(f"{self.seed}:{attempt}:{prompt}")):
                return text
        raise SimulatorError("It wrote nothing. A model that thinks may need more user.max_tokens.")

    def sample(self, places: Sequence[int], most: int) -> Iterator[tuple[list[Turn], str]]:
        """At evenly spread `places`: the turns before, and what the person then said."""
        count = min(most, len(places))
        for place in (places[n * len(places) // count] for n in range(count)):
            heard = self.turns[max(place - self.settings.context_turns, 0) : place]
            yield list(heard), self.turns[place].text

    def played(self, profile: str, places: Sequence[int]) -> list[tuple[str, str]]:
        """What the person said, and what the simulator says there, at some of `places`."""
        return [
            (real, Scene(self.cast, self.seed, heard).react(profile, UserState()).say)
            for heard, real in self.sample(places, self.settings.turns)
        ]

    def revised(self, profile: str, places: Sequence[int], attempt: int) -> dict[str, Any]:
        again = replace(self, seed=self.seed + attempt)
        pairs = (
            roles.SAID_AND_PLAYED.format(real=r, played=p) for r, p in again.played(profile, places)
        )
        differences = again.write(
            roles.EXPLAIN_DIFFERENCES.format(profile=profile, pairs="\n".join(pairs))
        )
        prompt = roles.REVISE_PROFILE.format(profile=profile, differences=differences)
        return {"differences": differences, "profile": again.write(prompt)}

    def likeness(self, profile: str, places: Sequence[int], measure: str) -> float:
        """A likelihood needs no sampling, so it has less noise and can afford more turns."""
        if measure == "likelihood" and isinstance(speaker := self.cast.speaker, LocalSpeaker):
            turns = self.sample(places, 4 * self.settings.turns)
            each = (speaker.log_likelihood(user_context(profile, x), real) for x, real in turns)
            return math.exp(fmean(each))
        pairs = self.played(profile, places)
        return fmean(tmem_f1(played, Question("", "", real)) for real, played in pairs)


def evolve_profile(
    chat: str | Path,
    out: str | Path,
    *,
    speaker: str = "user",
    model: str | Path = DEFAULT_MODEL,
    settings: Profiling | None = None,
    seed: int = 0,
    report: Report = silent,
) -> dict[str, Any]:
    """Fits a simulated user's profile to a real chat: drafts it, simulates turns, and revises it.

    The last third of the person's turns is held out to score the profiles, and the best is kept.

    Args:
        chat: a file of messages, in any layout that `read_file` reads.
        out: the JSON file for the profile. If it exists, the call resumes from it.
        speaker: the name or role of the person to describe.
        model: the simulator's Hugging Face id or folder, unless `settings.user.model` is set.
        settings: None uses the defaults.
        seed: seeds all sampling.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        The contents of `out`, with the keys `format`, `source` (a hash of the inputs), `profile`,
            `measure` and `versions`. Each version has its `profile` and its `likeness` to the real
            turns, from 0 to 1: their probability per token, or for a server a token F1.
    """
    settings, out = settings or Profiling(), Path(out).expanduser()
    turns = _chat(Path(chat), speaker)
    places = [number for number, turn in enumerate(turns) if turn.speaker == USER]
    require(len(places) >= 2, f"{chat} has one turn of {speaker}, and a profile needs two.")
    shown, scoring = places[: 2 * len(places) // 3], places[2 * len(places) // 3 :]
    user = replace(settings.user, model=settings.user.model or str(model))
    fixed = {
        key: x for key, x in flatten(replace(settings, user=user)).items() if key not in _MAY_CHANGE
    }
    source = digest(as_lines(turns), fixed, seed)
    result: dict[str, Any] = {"format": FORMAT, "source": source}
    result["measure"] = "f1" if user.url else "likelihood"
    result = _stored(out) if out.exists() else result
    require(
        result.get("source") == source,
        f"{out} is from another chat or other settings. Choose another --out.",
    )
    versions = result.get("versions", [])
    require_usable(user, "simulator")
    cast = Cast(make_speaker(user), settings=settings.dialogue, retries=user.retries)
    evolution = _Evolution(cast, settings, turns, seed)

    def add(version: dict[str, Any]) -> None:
        likeness = evolution.likeness(version["profile"], scoring, result.get("measure", "f1"))
        versions.append(version | {"likeness": likeness})
        since = max((n for n, one in enumerate(versions) if one.get("edited")), default=0)
        best = max(versions[since:], key=lambda one: one["likeness"])
        result.update(profile=best["profile"], versions=versions)
        write_text(out, json.dumps(result, indent=2, ensure_ascii=False) + "\n")

    try:
        if "profile" in result and all(result["profile"] != one["profile"] for one in versions):
            add({"profile": result["profile"], "edited": True})
        for number in range(sum("edited" not in one for one in versions), settings.revisions + 1):
            report("revising" if number else "drafting", number, settings.revisions + 1)
            if number:
                add(evolution.revised(result["profile"], shown, number))
            else:
                read = as_lines(turns[: scoring[0]][-settings.drafting_turns :])
                add({"profile": evolution.write(roles.DRAFT_PROFILE.format(transcript=read))})
    except (SimulatorError, EndpointError) as error:
        raise InputError(f"The simulator failed. {error} Run this again to resume.") from error
    return result
