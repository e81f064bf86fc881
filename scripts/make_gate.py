"""Calibrates the gated rule on the default model, and writes the result into the package."""

import json

import jax
import numpy as np

import jaxmem
from jaxmem.data.arrays import save_arrays
from jaxmem.data.bundled import GATE
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.memory.gated import Gated
from jaxmem.models.signature import describe_model
from jaxmem.rollout.params import generic_lesson, prepare


def main() -> None:
    model = jaxmem.load_model(DEFAULT_MODEL, "float32")
    tokenizer = jaxmem.load_tokenizer(DEFAULT_MODEL)
    params = prepare(jaxmem.make_agent("none-chat"), model, tokenizer, jax.random.key(0))
    encoder = Gated().calibrate(model, generic_lesson(params.template, params.end, tokenizer))
    arrays = encoder._replace(whitenings=np.asarray(encoder.whitenings, np.float16))._asdict()
    save_arrays(GATE, arrays, {"jaxmem": json.dumps({"format": 1} | describe_model(model))})


if __name__ == "__main__":
    main()
