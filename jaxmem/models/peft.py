"""Δ as a LoRA adapter in the format of Hugging Face's PEFT."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from jaxmem.data.arrays import save_arrays
from jaxmem.data.files import read_json_object, write_text
from jaxmem.models.config import DecoderConfig
from jaxmem.models.config_json import decoder_config, has_vision
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.parts import PROJECTIONS
from jaxmem.models.stored import fusion_of

LARGEST_RANK = 512  # that vLLM takes


def _by_module(delta: FastWeights, config: DecoderConfig) -> dict[str, tuple[np.ndarray, ...]]:
    """PEFT's A [rank, inputs] and B [outputs, rank] for each stored matrix, without empty slots.

    The ranks of projections that are stored as one matrix add up.
    """
    parts = defaultdict(list)
    for site, change in delta.items():
        a, b = (np.asarray(x, np.float32).T for x in change)
        used = a.any(1) & b.any(0)
        a, b = a[used], b[:, used]
        name = f"model.layers.{site.layer}.{PROJECTIONS[site.projection].checkpoint_name}.weight"
        if fusion := fusion_of(config, name):
            name, whole = fusion.name, np.zeros((fusion.all_rows, len(a)), np.float32)
            whole[fusion.rows] = b
            b = whole
        parts[name.removesuffix(".weight")].append((a, b))
    return {
        name: (np.vstack([a for a, _ in some]), np.hstack([b for _, b in some]))
        for name, some in parts.items()
    }


def write_adapter(
    delta: FastWeights, folder: Path, checkpoint: Path, model: str, revision: str | None
) -> int:
    """Uses the module names of `checkpoint`, whose id is `model`. Gives the rank."""
    settings = read_json_object(checkpoint / "config.json")
    layers = "model.language_model.layers" if has_vision(settings) else "model.layers"
    modules = _by_module(delta, decoder_config(settings))
    modules = {name.replace("model.layers", layers): x for name, x in modules.items()}
    rank = max(1, *(len(a) for a, _ in modules.values()))

    tensors = {}
    for name, (a, b) in modules.items():
        padding = 0, rank - len(a)  # servers want one rank throughout
        tensors[f"base_model.model.{name}.lora_A.weight"] = np.pad(a, (padding, (0, 0)))
        tensors[f"base_model.model.{name}.lora_B.weight"] = np.pad(b, ((0, 0), padding))
    save_arrays(folder / "adapter_model.safetensors", tensors, {"format": "pt"})

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "revision": revision,
        "r": rank,
        "lora_alpha": rank,  # PEFT scales Δ by alpha / r
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(modules),
    }
    write_text(folder / "adapter_config.json", json.dumps(config, indent=2) + "\n")
    return rank
