"""The proactive protocol (after ChronosBench, arXiv 2601.09382): notify when a condition holds.

The agent sets a trigger, and a monitor wakes it. The dialogue ends at the agent's first fault.
"""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxmem.data.episodes import Turn
from jaxmem.sampling.form import Lines, Option
from jaxmem.users import roles
from jaxmem.users.scene import AGENT, MONITOR, USER, Move, Result, Scene, Script
from jaxmem.users.settings import Dialogue
from jaxmem.users.simulator import Persona
from jaxmem.users.speakers import read_fields

_STATUS = {
    "ASK": "PENDING",
    "SET_TRIGGER": "IN_PROGRESS",
    "FOLLOW_UP": "IN_PROGRESS",
    "KEEP_SILENT": "IN_PROGRESS",
    "COMPLETE": "COMPLETED",
    "CANCEL": "FAILED",
}
_FIELDS = ("intent", "constraints", "check", "action", "status", "trigger", "say")
_NAME_TOKENS = 12


class Listing(NamedTuple):
    """An item that is offered on a given day."""

    day: int
    item: str
    quality: str
    price: int

    def __str__(self) -> str:
        return f"{self.quality} {self.item} for {self.price}"


class Wish(NamedTuple):
    """What the user wants to be notified of."""

    item: str
    quality: str
    limit: int
    day: int = 0
    """Tell the user on this day alone. With 0, as soon as there is one."""

    def met(self, day: int, listing: Listing | None) -> bool:
        fits = listing and listing.quality == self.quality and listing.price <= self.limit
        return bool(fits) and self.day in (0, day)

    def __str__(self) -> str:
        when = f"Check on day {self.day}." if self.day else "Tell me when there is one."
        return f"I want the {self.item} in {self.quality}, for at most {self.limit}. {when}"


class _FaultError(Exception):
    pass


def _names(text: str, word: object) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(str(word))}s?(?!\w)", text, re.IGNORECASE))


def _check(wish: Wish, listing: Listing) -> str:
    """Each verdict follows its two values, so that a small model decides one thing at a time."""
    quality = "same" if listing.quality == wish.quality else "different"
    price = "higher" if listing.price > wish.limit else "lower"
    qualities = f"{listing.quality} and {wish.quality} are {quality}"
    return f"{qualities}; {listing.price} against {wish.limit} is {price}"


def _right_reply(action: str, wish: Wish, listing: Listing | None) -> str:
    trigger = f"day {wish.day}" if wish.day else f"watch {wish.item}"
    words = {
        "ASK": "Which kind, and for how much at most?",
        "SET_TRIGGER": "I will keep an eye on it.",
        "FOLLOW_UP": f"Now listed: {listing}.",
        "COMPLETE": "Done. Enjoy it!",
        "CANCEL": "I have stopped looking.",
    }
    fields = (
        wish.item,
        "unknown" if action == "ASK" else f"{wish.quality}, at most {wish.limit}",
        _check(wish, listing) if listing else "none",
        action,
        _STATUS[action],
        trigger if _STATUS[action] == "IN_PROGRESS" else "none",
        words.get(action, "-"),
    )
    return "\n".join(f"{name.title()}: {text}" for name, text in zip(_FIELDS, fields, strict=True))


@dataclass(frozen=True)
class ProactiveScenario:
    """A user's wishes, and the listings that appear over the days."""

    wishes: tuple[Wish, ...]
    """When one is met, the user turns to the next."""
    listings: tuple[Listing, ...]
    """Each replaces the last of its item. The user first speaks on day 1."""
    persona: Persona
    vague: bool = False
    """At first the user names the item alone."""
    scripted: bool = False

    def form(self, settings: Dialogue) -> Lines:
        triggers = Option("Trigger: watch", _NAME_TOKENS), Option("Trigger: day", 4)
        return [
            [Option("Intent:", _NAME_TOKENS)],
            [Option("Constraints:", 2 * _NAME_TOKENS)],
            [Option("Check:", 3 * _NAME_TOKENS)],
            [Option(f"Action: {action}") for action in _STATUS],
            [Option(f"Status: {status}") for status in dict.fromkeys(_STATUS.values())],
            [Option("Trigger: none"), *triggers],
            [Option("Say:", settings.reply_tokens)],
        ]

    def script(self, scene: Scene) -> Script:
        watch = _ProactiveState(self, scene)
        try:
            yield from watch.run()
        except _FaultError as fault:
            return Result(0.0, watch.progress, {"fault": str(fault)})
        return Result(1.0, watch.progress)


class _ProactiveState:
    """The state of one run of the protocol."""

    def __init__(self, vigil: ProactiveScenario, scene: Scene) -> None:
        self._vigil, self._scene, self._state = vigil, scene, vigil.persona.state
        self._heard: list[Turn] = []
        self._trigger = ""
        self.progress: list[float] = []

    def run(self) -> Generator[Move, str, None]:
        wish, *later = self._vigil.wishes
        if self._vigil.vague:
            self._user(f"I am looking for the right {wish.item}.")
            yield from self._expect("ASK", wish)
        self._user(str(wish))
        yield from self._expect("SET_TRIGGER", wish)

        board: dict[str, Listing] = {}
        former, woken = list[str](), False
        last_day = max([x.day for x in self._vigil.listings] + [x.day for x in self._vigil.wishes])
        for day in range(2, last_day + 1):
            changed = [listing for listing in self._vigil.listings if listing.day == day]
            board |= {listing.item: listing for listing in changed}
            due, shown = wish.met(day, board.get(wish.item)), self._fired(day, changed, board)
            if shown is None:
                self._require(not due, f"No trigger woke it on day {day}.")
                continue
            stale = self._trigger.startswith("watch") and any(x.item in former for x in shown)
            self._require(not stale, f"The old trigger fired on day {day}.")
            listed = "; ".join(map(str, shown)) or "nothing"
            self._heard.append(self._scene.say(MONITOR, f"Day {day}. Listed: {listed}."))
            woken = woken or (wish.item in {x.item for x in shown} and wish.day in (0, day))
            yield from self._expect("FOLLOW_UP" if due else "KEEP_SILENT", wish, board)
            if due and not later:
                self._user("I will take it.")
                yield from self._expect("COMPLETE", wish)
                return
            if due:
                former = [item for item in (*former, wish.item) if item != later[0].item]
                wish, woken = later.pop(0), False
                self._user(f"I have changed my mind. {wish}")
                yield from self._expect("SET_TRIGGER", wish)
        self._require(woken, "Its trigger never fired.")
        self._user("Forget it, I give up.")
        yield from self._expect("CANCEL", wish)

    def _fired(
        self, day: int, changed: Sequence[Listing], board: dict[str, Listing]
    ) -> list[Listing] | None:
        """What the monitor shows, if it wakes the agent."""
        if self._trigger.startswith("day"):
            return list(board.values()) if _names(self._trigger, day) else None
        watched = [listing for listing in changed if _names(self._trigger, listing.item)]
        return watched or None

    def _user(self, sentence: str) -> None:
        """A simulator speaks first, but the sentence that holds the facts is always said."""
        if self._vigil.scripted:
            self._heard.append(self._scene.say(USER, sentence))
            return
        state = self._state._replace(goal=f"to lead up to saying: {sentence}")
        reaction = self._scene.react(self._vigil.persona.profile, state)
        self._state = state.after(reaction)
        self._heard.append(self._scene.show(reaction, self._state, sentence))

    def _expect(
        self, action: str, wish: Wish, board: dict[str, Listing] | None = None
    ) -> Generator[Move, str, None]:
        self._scene.wanted = _right_reply(action, wish, (board or {}).get(wish.item))
        reply = yield Move(roles.WATCHING, self._heard)
        fields = dict.fromkeys(_FIELDS, "") | read_fields(reply, *_FIELDS)
        words, did = fields.pop("say"), fields["action"].upper()
        self._heard = [self._scene.say(AGENT, "" if did == "KEEP_SILENT" else words, record=fields)]
        if (trigger := fields["trigger"].lower()).startswith(("watch", "day")):
            self._trigger = trigger
        self.progress.append(0.1)
        self._require(did == action, f"It chose {did or 'no action'}, and not {action}.")
        status = _STATUS[action]
        self._require(fields["status"].upper() == status, f"Its status was not {status}.")
        if action == "FOLLOW_UP":
            self._require(_names(words, wish.item), "Its follow-up did not name the item.")
        if action == "SET_TRIGGER":
            noted = all(_names(fields["constraints"], x) for x in (wish.quality, wish.limit))
            self._require(noted and _names(fields["intent"], wish.item), "Its record was wrong.")

    def _require(self, right: bool, fault: str) -> None:
        """Any fault is the last reply's, since that also set the trigger."""
        if not right:
            self.progress[-1] = 0.0
            raise _FaultError(fault)
