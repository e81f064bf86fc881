"""How likely a simulator finds people's real turns, before and after it is fitted to people.

    python -m experiments.users.likeness --locomo FILE

The first three conversations are measured, on each speaker's last turns. A profile evolves from the
start of the same conversation, and role reversal trains on the others. Run it again to resume.
"""

import json
from pathlib import Path
from statistics import fmean

import tyro

import jaxmem
from experiments.paired import with_interval
from jaxmem.data.episodes import Turn
from jaxmem.data.files import read_json, write_text
from jaxmem.data.locomo import read_locomo
from jaxmem.evaluation.exports import json_lines
from jaxmem.sampling.sampler import GREEDY
from jaxmem.users.role_play import seen_as, user_context
from jaxmem.users.scene import USER
from jaxmem.users.speakers import LocalSpeaker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS, SHOWN, MEASURED, CONTEXT = 3, 96, 12, 2


def loss(speaker: LocalSpeaker, profile: str, turns: list[Turn]) -> float:
    """In nats a token, over the last turns of the User."""
    places = [n for n, turn in enumerate(turns) if turn.speaker == USER][-MEASURED:]
    prompts = (user_context(profile, turns[n - CONTEXT : n]) for n in places)
    each = map(speaker.log_likelihood, prompts, (turns[n].text for n in places))
    return -fmean(each)


def main(locomo: Path, out: Path = Path("runs/likeness")) -> None:
    people, profiles = {}, {}
    settings = jaxmem.Profiling(
        turns=2, context_turns=CONTEXT, drafting_turns=12, profile_tokens=48
    )
    for episode in read_locomo(locomo)[:CONVERSATIONS]:
        shown = [
            {"role": "user", "name": t.speaker, "content": t.text} for t in episode.turns[:SHOWN]
        ]
        write_text(chat := out / f"{episode.id}.jsonl", json_lines(shown))
        for name in dict.fromkeys(turn.speaker for turn in episode.turns):
            people[key := f"{episode.id}-{name}"] = name, seen_as(name, episode.turns)
            profiles[key] = jaxmem.evolve_profile(
                chat, out / f"{key}.json", speaker=name, model=MODEL, settings=settings
            )

    write_text(others := out / "others.json", json.dumps(read_json(locomo)[CONVERSATIONS:]))
    recipe = Path(__file__).with_name("reversal.toml")
    jaxmem.train(jaxmem.override(jaxmem.Training(), [f"data.train={others}"], recipe), out / "run")
    start, tuned = (LocalSpeaker(str(name), GREEDY, "auto") for name in (MODEL, out / "run/model"))

    rows, keys = [], list(people)
    for number, (key, (name, turns)) in enumerate(people.items()):
        cases = {
            "name": (start, name),
            "draft": (start, profiles[key]["versions"][0]["profile"]),
            "evolved": (start, profiles[key]["profile"]),
            "stranger's": (start, profiles[keys[number - 2]]["profile"]),
            "tuned": (tuned, name),
        }
        rows.append({label: loss(*case, turns) for label, case in cases.items()})
        print(key, {label: round(x, 3) for label, x in rows[-1].items()}, flush=True)
    print({label: round(fmean(row[label] for row in rows), 2) for label in rows[0]})
    for after, before in [
        *(("evolved", x) for x in ("draft", "name", "stranger's")),
        ("tuned", "name"),
    ]:
        print(f"{after} less {before}:", with_interval([x[after] - x[before] for x in rows], 2))


if __name__ == "__main__":
    tyro.cli(main)
