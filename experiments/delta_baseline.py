"""Times the chunked gated delta rule beside our recurrence and transformers' two forms.

    python -m experiments.delta_baseline      # needs the `peers` extra

All get the same operands in the same layout, and must agree with float64.
"""

import json
from functools import partial

import numpy as np
import torch
import tyro
from transformers.models.qwen3_next import modeling_qwen3_next as peer

from jaxmem.hardware.delta_cases import delta_cases
from jaxmem.hardware.timing import clocked, compiled


@torch.no_grad()
def main(heads: int = 32, width: int = 128, repeats: int = 7) -> None:
    _, chunked, naive, _ = delta_cases(heads, width, seed=0)
    steps = map(np.array, chunked.arguments["steps"])
    q, k, v, log_decays, strengths = (torch.tensor(x)[None] for x in steps)
    operands = q * width**0.5, k, v, log_decays[..., 0], strengths[..., 0]  # it scales the queries
    ours = {"chunked": compiled(chunked)[0], "recurrence": compiled(naive)[0]}
    theirs = {
        f"transformers {name}": partial(
            getattr(peer, f"torch_{name}_gated_delta_rule"), *operands, output_final_state=True
        )
        for name in ("chunk", "recurrent")
    }
    sides = ours | theirs
    for name, run in sides.items():
        outputs, state = run()
        result = (outputs, state) if name in ours else (outputs[0], state[0])
        if not chunked.error(result) <= chunked.tolerance:
            raise SystemExit(f"{name} gives a wrong result.")
    # The sides take turns, so that a change in the machine's load reaches all.
    times = np.array([[clocked(run)[1] for run in sides.values()] for _ in range(repeats)])
    for name, own in zip(sides, times.T, strict=True):
        ratios = np.quantile(own / times[:, 0], [0, 0.5, 1]).round(2).tolist()
        print(json.dumps({"side": name, "seconds": np.median(own), "times_slower": ratios}))


if __name__ == "__main__":
    tyro.cli(main)
