"""The methods of credit against plain GRPO, over three seeds. Finished runs are not repeated.

    python -m experiments.compare_credit --out runs/credit

With `--time`, it also times some steps of each in a fresh run. That needs a quiet machine.
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

import jaxmem

FOLDER = Path(__file__).parent / "credit"
METHODS = (
    "grpo",
    "fine_mem",
    "fine_mem_uncompressed",
    "ctc",
    "latent",
    "shear",
    "rlrr",
    "cot_flow",
)
_WARM_UP, _TIMED = 4, 16  # steps


def configuration(method: str, *changes: str) -> jaxmem.Training:
    return jaxmem.override(jaxmem.Training(), changes, FOLDER / f"{method}.toml")


def held_out(method: str, seed: int, out: Path) -> tuple[float, float]:
    """The reward before and after, in percent."""
    run = out / f"{method}-{seed}"
    if not (run / "model/config.json").exists():
        jaxmem.train(configuration(method, f"seed={seed}"), run)
    first, *_, last = map(json.loads, (run / "held_out.jsonl").read_text().splitlines())
    return 100 * first["reward"], 100 * last["reward"]


def step_seconds(method: str) -> float:
    """The median, which leaves out the steps that compile."""
    began = []

    def note(stage: str, done: int, total: int) -> None:
        if stage.startswith("training"):
            began.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        config = configuration(method, "data.held_out=''")
        jaxmem.train(config, folder, steps=_WARM_UP + _TIMED + 1, report=note)
    return float(np.median(np.diff(began[_WARM_UP:])))


def main(out: Path = Path("runs/credit"), seeds: int = 3, time: bool = False) -> None:
    print("| Method | Before | After, by seed | Mean | Seconds a step | Times GRPO's |")
    print("|---|---|---|---|---|---|")
    seconds: dict[str, float] = {}
    for method in METHODS:
        before, after = np.transpose([held_out(method, seed, out) for seed in range(seeds)])
        seconds[method] = step_seconds(method) if time else np.nan
        each, ratio = ", ".join(f"{x:.0f}" for x in after), seconds[method] / seconds["grpo"]
        print(
            f"| `{method}` | {before.mean():.0f} | {each} | {after.mean():.0f} "
            f"| {seconds[method]:.2f} | {ratio:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
