"""Tells whether a file of trained parameters was made for a loaded model."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmem.data.arrays import load_metadata
from jaxmem.models.decoder import Decoder


def signature(model: Decoder) -> int | None:
    """A checksum of the last norm's gains, which an adapter or another dtype leaves as they are.

    A model that is only being traced has none.
    """
    gains = model.norm.scale[...]
    if isinstance(gains, jax.core.Tracer | jax.ShapeDtypeStruct):
        return None
    return zlib.crc32(np.asarray(gains).astype(jax.numpy.bfloat16).tobytes())


def describe_model(model: Decoder) -> dict[str, Any]:
    """What a file's metadata must hold for `is_for`."""
    return {"model": asdict(model.config), "signature": signature(model)}


def is_for(path: Path, model: Decoder) -> bool:
    about = json.loads(load_metadata(path)["jaxmem"])
    config = json.loads(json.dumps(asdict(model.config)))
    alike = all(config.get(key) == value for key, value in about["model"].items())
    return alike and signature(model) in (None, about["signature"])
