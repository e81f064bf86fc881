"""Times prefill and decoding beside llama.cpp, on the same random weights.

    python -m experiments.llama_baseline --program PREFIX/bin/llama-batched-bench

llama.cpp gets the fastest of its settings for attention, and neither samples nor has a Δ.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import jax
import numpy as np
import tyro

from jaxmem.hardware import model_cases
from jaxmem.hardware.bench import word_tokenizer
from jaxmem.hardware.ceilings import measure_ceilings
from jaxmem.hardware.model_cases import BENCH_SETTINGS, DECODED
from jaxmem.hardware.shapes import named_shape
from jaxmem.hardware.timing import Case, clocked, compiled
from jaxmem.models.checkpoint import in_int8
from jaxmem.models.decoder import Decoder, random_model

KEY = jax.random.key(0)
SETTINGS = (["-fa", "on"], ["-fa", "off"], ["-fa", "on", "-kvu"])


def write_gguf(model: Decoder, path: Path, kind: str) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, x in model.tensors():
        stored = gguf.GGMLQuantizationType[kind if x.ndim == 2 else "F32"]
        values = gguf.quantize(np.asarray(x), stored)
        writer.add_tensor(names.get_name(name, [".weight"]), values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_seconds(program: Path, weights: Path, case: Case, settings: list[str]) -> float:
    """By its own clock, after its own warm-up."""
    rows, prompt = case.arguments["prompts"].ids.shape
    steps = 1 if case.name == "prefill" else DECODED - 1  # the prompt's pass gives the first token
    options = {"-m": weights, "-t": len(os.sched_getaffinity(0)), "-c": 1024, "-npl": rows}
    options |= {"-npp": prompt, "-ntg": steps, "--output-format": "jsonl"}
    command = [program, *settings, *(str(x) for option in options.items() for x in option)]
    done = subprocess.run(command, check=True, text=True, capture_output=True)
    [row] = (json.loads(x) for x in (done.stdout + done.stderr).splitlines() if x.startswith("{"))
    return row["t_pp" if case.name == "prefill" else "t"]


def compared(
    model: Decoder, program: Path, weights: Path, repeats: int
) -> Iterator[dict[str, Any]]:
    """The sides take turns, so that a change in the machine's load reaches both."""
    tokenizer, ceilings = word_tokenizer(BENCH_SETTINGS), measure_ceilings("float32")
    for cases in (model_cases.prefill_cases, model_cases.decode_cases):
        for case in cases(model, tokenizer, BENCH_SETTINGS, KEY):
            ours, theirs = compiled(case)[0], partial(their_seconds, program, weights, case)
            if not case.error(ours()) <= case.tolerance:
                raise SystemExit(f"{case.name}: our result is wrong.")
            best = min(SETTINGS, key=theirs)
            times = np.array([[clocked(ours)[1], theirs(best)] for _ in range(repeats)])
            (seconds, peer), ratios = np.median(times, 0), times[:, 1] / times[:, 0]
            row = {"case": case.name, "dtype": model.dtype_name, "seconds": seconds}
            row |= {"peer_seconds": peer, "peer_settings": best, "times_faster": peer / seconds}
            row |= {"times_faster_range": [ratios.min(), ratios.max()]}
            yield row | ceilings.against(row | {"flops": case.flops, "bytes": case.bytes})


def main(
    program: Path = Path("llama-batched-bench"), shape: str = "smollm2-135m", repeats: int = 3
) -> None:
    """Prints a line of JSON for each case: float32 beside F32, and then int8 beside Q8_0."""
    floats = random_model(named_shape(shape), KEY, scan_layers=False)
    tensors = dict(floats.tensors())
    quantised = Decoder(floats.config, in_int8(lambda name, _: tensors[name]), scan_layers=False)
    with tempfile.TemporaryDirectory() as scratch:
        for model, kind in ((floats, "F32"), (quantised, "Q8_0")):
            write_gguf(floats, weights := Path(scratch, "model.gguf"), kind)
            for row in compared(model, program, weights, repeats):
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
