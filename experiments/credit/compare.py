"""Each credit method, and GeoRA, against GRPO on the task that it was designed for.

    python -m experiments.credit.compare

Every arm gets the same search for its learning rate, on seeds that are not reported. Then each has
five seeds at equal steps, and each baseline five more with as many steps as fit the method's time.
That needs a quiet machine. Finished methods are not repeated.
"""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from experiments.credit.learner import Arm, held_out_score, partly_right_model, trained
from experiments.credit.tasks import TASKS
from experiments.paired import with_interval
from jaxmem.data.files import read_json, write_text
from jaxmem.models.adapter import Adapter
from jaxmem.training.credit.base import Credit, Group
from jaxmem.training.credit.settings import CreditSettings
from jaxmem.training.credit.shear import Shear
from jaxmem.training.policy_gradient import group_advantages

SEEDS, TUNING_SEEDS = (5, 6, 7, 8, 9), (100, 101, 102)
RATES = (2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2)
UPDATES = {"fine_mem": 20, "ctc": 30, "shear": 30, "latent": 400}
"""60 for the others. The first three would reach the ceiling, and agreement teaches slowly."""


def with_chunk_questions(group: Group, credit: Credit) -> Credit:
    """Fine-Mem's signals as one reward for the rollout."""
    assert group.memory is not None
    return credit.from_outcome(group_advantages(group.rewards + 0.5 * group.memory.chunks.sum(1)))


def with_rankers_score(group: Group, credit: Credit) -> Credit:
    assert group.ranking is not None
    return credit.from_outcome(group_advantages(group.rewards + 0.1 * group.ranking))


def with_likelihood(group: Group, credit: Credit) -> Credit:
    assert group.likelihood is not None
    return credit.from_outcome(group_advantages(group.likelihood))


_USUAL, _LOW_RANK = CreditSettings(), partial(Adapter, rank=2, alpha=4)
COMPARISONS: dict[str, tuple[str, Arm, dict[str, Arm]]] = {
    "fine_mem": ("long writes", Arm((_USUAL.fine_mem,)), {"summed": Arm((with_chunk_questions,))}),
    "ctc": ("turn-level progress", Arm((_USUAL.ctc,)), {}),
    "latent": ("no verifier", Arm((_USUAL.latent,)), {}),
    "shear": ("one wrong step", Arm((Shear(span=4, stride=2),)), {}),
    "rlrr": ("tied groups", Arm((_USUAL.rlrr,)), {"summed": Arm((with_rankers_score,))}),
    "cot_flow": ("rare success", Arm((_USUAL.cot_flow,)), {"dense": Arm((with_likelihood,))}),
    "geora": ("few parameters", Arm((), _LOW_RANK("geora")), {"lora": Arm((), _LOW_RANK("lora"))}),
}
"""For each method: its task, its arm, and any baseline that gets its advantage too."""


def compared(name: str) -> dict[str, Any]:
    title, method, others = COMPARISONS[name]
    task, arms = TASKS[title], {name: method, "grpo": Arm()} | others
    usual = UPDATES.get(name, 60)
    start = partly_right_model(task, jax.random.key(0))

    def run(arm: Arm, rate: float, seed: int, steps: int = usual) -> tuple[float, float]:
        """The score, and the seconds of training."""
        (for_training, for_scoring), began = (
            jax.random.split(jax.random.key(seed)),
            time.monotonic(),
        )
        model = jax.block_until_ready(trained(task, arm, start, rate, steps, for_training))
        seconds = time.monotonic() - began
        return float(held_out_score(task, model, for_scoring)), seconds

    found: dict[str, Any] = {}
    for label, arm in arms.items():
        tried = np.array([[run(arm, rate, seed) for seed in TUNING_SEEDS] for rate in RATES])
        tuning, seconds = tried[..., 0].mean(1).tolist(), float(np.median(tried[..., 1]))
        rate = RATES[np.argmax(tuning)]
        found[label] = {"tuning": tuning, "rate": rate, "seconds": seconds}
        steps = max(round(usual * found[name]["seconds"] / seconds), usual)
        scores = {n: [run(arm, rate, seed, n)[0] for seed in SEEDS] for n in {usual, steps}}
        found[label] |= {"steps": steps, "equal_steps": scores[usual], "equal_time": scores[steps]}
    return {"start": float(held_out_score(task, start, jax.random.key(0))), "arms": found}


def main(out: Path = Path("runs/credit"), methods: tuple[str, ...] = tuple(COMPARISONS)) -> None:
    for name in methods:
        if not (path := out / f"{name}.json").exists():
            write_text(path, json.dumps(compared(name)))
        result = read_json(path)
        own = np.array(result["arms"].pop(name)["equal_steps"])
        print(
            f"{name}: from {result['start']:.1f} to {own.mean():.1f}, at the least {own.min():.1f}"
        )
        for label, arm in result["arms"].items():
            for basis in ("equal_steps", "equal_time"):
                gain = with_interval(own - arm[basis])
                print(f"  {label}, {basis}: {np.mean(arm[basis]):.1f}, gain {gain}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
