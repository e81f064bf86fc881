"""The memory and the speed of answering in int8, beside float32. Each runs in its own process.

python -m experiments.int8_costs
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import tyro

import jaxmem
from jaxmem.sampling.stream import DecodeBatch, DecodeRequest

PROMPT, STEPS = 256, 12  # tokens


def costs(model: str, dtype: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        memory = jaxmem.Memory.open(folder, model, settings=[f"dtype={dtype}"])
        memory.observe("Ines Varga tunes pianos in Porto. Her van is a green Berlingo.")
        [reply] = memory.ask("What colour is Ines Varga's van?")
    for _ in range(2):  # the first compiles
        batch, began = DecodeBatch(memory.opened.base.model), time.perf_counter()
        batch.add(DecodeRequest(range(PROMPT), {}, STEPS + 1))
        read = time.perf_counter()
        for _ in range(STEPS):
            batch.step()
    return {
        "answer": reply.answer,
        "prompt tokens a second": round(PROMPT / (read - began), 1),
        "reply tokens a second": round(STEPS / (time.perf_counter() - read), 2),
        "peak GB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
    }


def main(model: str = "HuggingFaceTB/SmolLM3-3B") -> None:
    for dtype in ("int8", "float32"):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(dtype, process.submit(costs, model, dtype).result(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
