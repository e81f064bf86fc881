"""Whether each credit method, with no tuning, keeps a partly right model's skill in `jaxmem train`.

    python -m experiments.credit.defaults

Plain GRPO trains the start on grpo.toml's task. Each method then goes on from there.
"""

from pathlib import Path

import tyro

import jaxmem

METHODS = ("grpo", "latent", "fine_mem", "cot_flow", "ctc", "shear", "rlrr")


def main(out: Path = Path("runs/credit_defaults"), methods: tuple[str, ...] = METHODS) -> None:
    def train(method: str, name: str, *changes: str) -> None:
        config = jaxmem.override(
            jaxmem.Training(), changes, Path(__file__).with_name(f"{method}.toml")
        )
        first, *_, last = jaxmem.train(config, out / name)["held_out"]
        print(f"{name}: {100 * first['reward']:.0f} to {100 * last['reward']:.0f}", flush=True)

    train("grpo", "start")
    for method in methods:
        train(method, method, f"model={out / 'start/model'}", "seed=1", "steps=30")


if __name__ == "__main__":
    tyro.cli(main)
