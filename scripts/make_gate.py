"""Calibrates and trains the default model's gate, and writes both into the package."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import jaxmem
from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.data.bundled import GATE, LEARNED_GATE
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.memory.gated import Gated
from jaxmem.models.decoder import Decoder
from jaxmem.models.signature import describe_model
from jaxmem.rollout.params import generic_lesson, prepare

RECIPE = Path(__file__).parents[1] / "experiments/gate/recipe.toml"


def bundle(path: Path, arrays: dict[str, Any], model: Decoder) -> None:
    arrays = arrays | {"whitenings": np.asarray(arrays["whitenings"], np.float16)}
    save_arrays(path, arrays, {"jaxmem": json.dumps({"format": 1} | describe_model(model))})


def main(run: Path = Path("runs/gate"), keep_calibration: bool = False) -> None:
    model = jaxmem.load_model(DEFAULT_MODEL, "float32")
    if not keep_calibration:
        tokenizer = jaxmem.load_tokenizer(DEFAULT_MODEL)
        params = prepare(jaxmem.make_agent("none-chat"), model, tokenizer, jax.random.key(0))
        generic = generic_lesson(params.template, params.end, tokenizer)
        bundle(GATE, Gated().calibrate(model, generic)._asdict(), model)
    jaxmem.train(jaxmem.override(jaxmem.Training(), [], RECIPE), run)
    learned, _ = load_arrays(run / "rule.safetensors")
    names = "whitenings", "threshold", "sharpness", "overlap"
    bundle(LEARNED_GATE, {name: learned[name] for name in names}, model)


if __name__ == "__main__":
    tyro.cli(main)
