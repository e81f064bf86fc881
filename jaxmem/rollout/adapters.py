"""The file of a LoRA that was trained for one job: `extractor` or `reader`."""

import json
from pathlib import Path
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.errors import require
from jaxmem.models.adapter import Factors
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import LowRank
from jaxmem.models.signature import describe_model, is_for

FORMAT = 1
Job = Literal["extractor", "reader"]


def save_adapter(path: Path, job: Job, factors: Factors, model: Decoder) -> None:
    """In float16, with any scale already in B."""
    arrays = {
        f"{name}/{part}": np.asarray(x, np.float16)
        for name, change in factors.items()
        for part, x in change._asdict().items()
    }
    about = {"format": FORMAT, job: True} | describe_model(model)
    save_arrays(path, arrays, {"jaxmem": json.dumps(about)})


def load_adapter(path: Path, job: Job, model: Decoder) -> Factors:
    arrays, metadata = load_arrays(path)
    about = json.loads(metadata.get("jaxmem", "{}"))
    require(job in about, f"{path} is not the {job}.safetensors of a `jaxmem train`.")
    require(about["format"] <= FORMAT, f"{path} is from a newer jaxmem. Upgrade to read it.")
    require(is_for(path, model), f"{path} was trained for another model.")
    return {
        name: LowRank(*(jnp.asarray(arrays[f"{name}/{part}"], jnp.float32) for part in "ab"))
        for name in {key.partition("/")[0] for key in arrays}
    }
