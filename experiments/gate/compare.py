"""A learned gate against the calibrated one, on LoCoMo's questions as asked and reworded.

    python -m experiments.gate.compare --data locomo10.json --reworded FOLDER

It trains the recipe, or resumes. FOLDER has `conv-26.reworded.txt` and `conv-30.reworded.txt`, with
a line for each question of categories 1 to 4. The near misses are LoCoMo's adversarial questions.
Each conversation is read and written once, since a slot's values do not depend on the gate.
"""

import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxmem
from jaxmem.data.episodes import Episode
from jaxmem.data.locomo import ADVERSARIAL, read_locomo
from jaxmem.data.progress import show_progress, within
from jaxmem.evaluation.metrics import locomo_f1
from jaxmem.evaluation.scoring import bootstrap_interval
from jaxmem.memory.bank import Bank
from jaxmem.memory.gate import keys_of_views
from jaxmem.memory.gated import GatedParams
from jaxmem.rollout.params import prepare_writer
from jaxmem.rollout.text_io import ReadResult

KEY = jax.random.key(0)


def behind(known: ReadResult, gate: GatedParams) -> ReadResult:
    """The same slots behind another gate, whose key map is a linear map of this one's."""
    bank: Bank = known.state.memory.fast_weights
    (views, width), whitenings = bank.encoder.means.shape, bank.encoder.whitenings
    change = gate.encoder._replace(
        means=jnp.zeros((views, width)), whitenings=jnp.linalg.solve(whitenings, gate.whitenings)
    )
    keys = keys_of_views(change, bank.slots.keys.reshape(-1, views, width))
    settings = gate.encoder, gate.threshold, gate.sharpness, gate.overlap
    memory = jaxmem.MemoryState(Bank(bank.slots._replace(keys=keys), bank.entries, *settings))
    return replace(known, state=known.state._replace(memory=memory))


def scores(
    agent: jaxmem.TextAgent, known: ReadResult, episode: Episode, reworded: Path, kind: str
) -> list[float]:
    """Each question's F1 or, for a near miss, whether the gate opened."""
    near = kind == "near misses"
    questions = [q for q in episode.questions if (q.category == ADVERSARIAL) == near]
    texts = [q.text for q in questions]
    if kind == "reworded":
        texts = (reworded / f"{episode.id}.reworded.txt").read_text().splitlines()
    answers = zip(agent.ask(known, texts), questions, strict=True)
    return [float(not a.gate_shut) if near else locomo_f1(a.text, q) for a, q in answers]


def main(data: Path, reworded: Path, run: Path = Path("runs/gate")) -> None:
    recipe = jaxmem.override(jaxmem.Training(), [], Path(__file__).with_name("recipe.toml"))
    episodes = read_locomo(data)[:2]
    with show_progress() as report:
        jaxmem.train(recipe, run, report=report)
        model = jaxmem.load_model(recipe.model, "bfloat16")
        tokenizer = jaxmem.load_tokenizer(recipe.model)
        settings = jaxmem.override(jaxmem.Settings(), ["gated.learned="])
        agent = jaxmem.TextAgent.create(
            jaxmem.make_agent("weights", settings), model, tokenizer, KEY
        )
        memories = [
            agent.read(
                e.turns, KEY, snapshot=run / f"{e.id}.safetensors", report=within(e.id, report)
            )
            for e in episodes
        ]
    trained = jaxmem.override(settings, [f"gated.learned={run / 'rule.safetensors'}"])
    learned, start = prepare_writer(trained, model, tokenizer, KEY).rule, agent.params.rule
    every = "reworded", "near misses", "as asked"
    rows = {
        "learned": (learned, memories, every),
        "calibrated": (start, memories, every),
        "calibrated, with the same overlap": (
            start._replace(overlap=learned.overlap),
            memories,
            every[:2],
        ),
        "learned, with the other conversation": (learned, memories[::-1], every[:1]),
    }
    results = json.loads(path.read_text()) if (path := run / "scores.json").exists() else {}
    for name, (gate, some, kinds) in rows.items():
        for kind in kinds:
            if kind not in results.setdefault(name, {}):
                both = zip((behind(known, gate) for known in some), episodes, strict=True)
                results[name][kind] = [
                    x for m, e in both for x in scores(agent, m, e, reworded, kind)
                ]
                path.write_text(json.dumps(results))
            mine = np.array(results[name][kind])
            low, high = bootstrap_interval(list(results["learned"][kind] - mine))
            print(f"{name}, {kind} ({len(mine)}): {100 * mine.mean():.1f};", end=" ")
            print(f"learned minus this: {low:.1f} to {high:.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
