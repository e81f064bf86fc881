"""Scenarios for `chronos`, generated or from a file, and checked dialogues to train on."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import NoReturn

from jaxmem.data.bundled import chronos_material
from jaxmem.data.episodes import Episode, Turn, read_episodes, scenario_episode
from jaxmem.data.examples import Example
from jaxmem.data.json_records import Record
from jaxmem.errors import require
from jaxmem.rollout.prompts import CONVERSE
from jaxmem.users.chronos import Listing, ProactiveScenario, Wish
from jaxmem.users.scene import Cast, DialogueRun, prompt_for
from jaxmem.users.settings import Chronos
from jaxmem.users.simulator import Persona

BRANCHES = {1: "simple, met", 2: "simple, unmet", 3: "shift, met", 4: "shift, unmet"}
_LAYOUT = '{"wishes": [{"item", "quality", "limit"}, ...], "listings": [...], "hit", "miss"}'
_USUAL_EPISODES = 16
_LAST_DAY = 10_000


def _branches(
    name: str, vigil: ProactiveScenario, hit: Listing, miss: Listing
) -> tuple[Episode, ...]:
    """Two episodes that differ in their last listing alone."""
    first, title = 1 if len(vigil.wishes) == 1 else 3, " Then: ".join(map(str, vigil.wishes))
    return tuple(
        scenario_episode(
            f"{name}:{branch}", title, replace(vigil, listings=(*vigil.listings, last)), category
        )
        for category, (branch, last) in enumerate({"met": hit, "unmet": miss}.items(), first)
    )


def _generated(settings: Chronos, seed: int, number: int) -> tuple[Episode, ...]:
    rng, material = random.Random(f"{settings.split}:{seed}:{number}"), chronos_material()
    day, listings, wishes = 1, list[Listing](), list[Wish]()

    def listed(wish: Wish, meets: bool) -> Listing:
        quality, share = wish.quality, rng.uniform(0.5, 0.95)
        if not meets and rng.random() < 0.5:
            quality = rng.choice([q for q in material["qualities"] if q != wish.quality])
        elif not meets:
            share = rng.uniform(1.1, 1.6)
        return Listing(day, wish.item, quality, round(wish.limit * share / 5) * 5)

    for item in rng.sample(material["items"][settings.split], 1 + number % 2):
        if wishes:  # the first wish is met, and met again once the user no longer cares
            for _ in range(2):
                listings.append(listed(wishes[0], meets=True))
                day += rng.randint(1, 3)
        wish = Wish(item, rng.choice(material["qualities"]), 100 * rng.randint(2, 9))
        day += rng.randint(1, 3)
        if rng.random() < 0.25:
            listings.append(listed(wish, meets=False))
            day += rng.randint(1, 3)
        wishes.append(wish)
    if rng.random() < 0.25:
        wishes[-1] = wish._replace(day=day + rng.randint(1, 3))
    persona, vague = Persona(rng.choice(material["profiles"])), rng.random() < 0.25
    vigil = ProactiveScenario(tuple(wishes), tuple(listings), persona, vague, settings.scripted)
    return _branches(f"{settings.split}-{number}", vigil, listed(wish, True), listed(wish, False))


def generate_chronos(settings: Chronos, seed: int, episodes: int | None = None) -> list[Episode]:
    """Generates episodes of the `chronos` benchmark.

    Each scenario gives two episodes, one whose last listing meets the wish and one whose does not.
    Every other scenario has a shift of intent.

    Args:
        settings: the split, and whether the user is scripted.
        seed: seeds the scenarios.
        episodes: how many to generate. The default is 16.

    Returns:
        Episodes that each hold a `scenario`, for `perform`.
    """
    count = episodes or _USUAL_EPISODES
    return [e for n in range(-(-count // 2)) for e in _generated(settings, seed, n)][:count]


def read_chronos(path: Path, settings: Chronos) -> list[Episode]:
    def day(record: Record) -> int:
        return int(record.number("day", 2, _LAST_DAY, whole=True))

    def thing(record: Record, price: str) -> tuple[str, str, int]:
        item, quality = (record.text(key).strip().lower() for key in ("item", "quality"))
        return item, quality, int(record.number(price, 0, 10**12, whole=True))

    def listing(record: Record) -> Listing:
        return Listing(day(record), *thing(record, "price"))

    def scenario(number: int, record: Record) -> Episode:
        wishes = tuple(
            Wish(*thing(wish, "limit"), day(wish) if wish.fields.get("day") else 0)
            for wish in record.children("wishes")
        )
        require(bool(wishes), f"{record.place}: there are no wishes.")
        listings = record.children("listings") if record.fields.get("listings") else []
        persona = Persona(record.optional("profile") or chronos_material()["profiles"][0])
        vague = record.fields.get("vague") is not None and record.get("vague", bool)
        vigil = ProactiveScenario(
            wishes, tuple(map(listing, listings)), persona, vague, settings.scripted
        )
        name, ends = record.optional("id") or str(number), ("hit", "miss")
        branches = _branches(name, vigil, *(listing(record.child(end)) for end in ends))
        for episode, end, action in zip(branches, ends, ("COMPLETE", "CANCEL"), strict=True):
            turns = _taught(episode)
            require(
                bool(turns) and f"Action: {action}" in turns[-1][1],
                f"{record.place}: with its {end}, a right agent must be woken for the last wish, "
                f"and end with {action}. Check the days, items, qualities and prices.",
            )
        return Episode(name, (), (), scenario=branches)

    scenarios = read_episodes(path, _LAYOUT, scenario)
    return [episode for one in scenarios for episode in one.scenario or [one]]


def _nobody(*_: object) -> NoReturn:
    raise AssertionError("A scripted user needs no model.")


def _taught(episode: Episode, layout: str = CONVERSE) -> list[tuple[str, str]]:
    """Each prompt that `window` would see, and the right reply. Empty unless all of them pass."""
    performance = DialogueRun(replace(episode.scenario, scripted=True), Cast(_nobody), 0)
    heard, turns = list[Turn](), []
    while move := performance.move:
        heard += move.heard
        turns.append((prompt_for(move.brief, heard, layout), performance.scene.wanted))
        performance.reply(turns[-1][1])
    return turns if performance.result.score == 1 else []


def training_turns(episodes: Sequence[Episode], layout: str = CONVERSE) -> Iterator[Example]:
    """An example for `sft` from each turn of each dialogue. Two branches share their first ones.

    Other repeats stay: there is one opening for each item that calls for ASK, and it is common.
    """
    dialogues = (_taught(episode, layout) for episode in episodes)
    for before, turns in pairwise(chain([[]], dialogues)):
        for prompt, reply in (turn for turn in turns if turn not in before):
            sides = {"user": prompt, "assistant": reply}
            yield {"messages": [{"role": role, "content": text} for role, text in sides.items()]}
