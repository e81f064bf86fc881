"""The benchmarks of `make gpu-check`, as one JSON file. It needs no network.

python -m experiments.gpu_check --shape qwen3-4b --out runs/gpu-check.json
"""

import json
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import tyro

import jaxmem
from experiments.peft_baseline import compared
from jaxmem.data.files import write_text


def main(
    shape: str = "qwen3-4b", out: Path = Path("runs/gpu-check.json"), repeats: int = 3
) -> None:
    """The kernels beside XLA, and then writes, decoding and episodes beside PEFT.

    The file is written again after each row, so a run that is stopped leaves what it measured.
    """
    bench = partial(jaxmem.bench, shape=shape, repeats=repeats, tune=True)
    parts: dict[str, Callable[[], Iterable[dict[str, Any]]]] = {
        "kernels": partial(bench, "kernels"),
        "read": partial(bench, "read"),
        "delta": partial(bench, "delta"),
        "beside_peft": partial(compared, shape, ("rollout", "decode", "write"), "auto", repeats),
    }
    about = {"format": 1, "device": jax.devices()[0].device_kind, "jax": jax.__version__}
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in parts}
    began = time.monotonic()
    for name, measure in parts.items():
        for row in measure():
            rows[name].append(row)
            seconds = time.monotonic() - began
            write_text(out, json.dumps(about | {"seconds": seconds} | rows, indent=1) + "\n")
            what = f"{row['case']} ({row.get('implementation', 'auto')})"
            print(f"[{seconds:3.0f} s] {what}: {row.get('failure') or row['seconds']}", flush=True)
    if any(row.get("failure") for some in rows.values() for row in some):
        raise SystemExit(f"Some cases failed: see {out}.")


if __name__ == "__main__":
    tyro.cli(main)
