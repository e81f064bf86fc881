"""Δ as a LoRA adapter in the format of Hugging Face's PEFT."""

import json
from pathlib import Path

import numpy as np

from jaxmem.data.arrays import save_arrays
from jaxmem.data.files import write_text
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.parts import PROJECTIONS


def write_adapter(delta: FastWeights, folder: Path, model: str, revision: str | None) -> int:
    """Leaves out the empty slots, and returns the rank that remains."""
    factors = {site: (np.asarray(a), np.asarray(b)) for site, (a, b) in delta.items()}
    used = {site: a.any(0) & b.any(1) for site, (a, b) in factors.items()}
    rank = max(1, *(int(mask.sum()) for mask in used.values()))

    tensors = {}
    for site, (a, b) in factors.items():
        name = f"model.layers.{site.layer}.{PROJECTIONS[site.projection].checkpoint_name}"
        padding = ((0, rank - int(used[site].sum())), (0, 0))  # servers want one rank throughout
        tensors[f"base_model.model.{name}.lora_A.weight"] = np.pad(a.T[used[site]], padding)
        tensors[f"base_model.model.{name}.lora_B.weight"] = np.pad(b[used[site]], padding).T
    arrays = {name: x.astype(np.float32) for name, x in tensors.items()}
    save_arrays(folder / "adapter_model.safetensors", arrays, {"format": "pt"})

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
        "target_modules": sorted({f"{site.projection}_proj" for site in delta}),
        "layers_to_transform": sorted({site.layer for site in delta}),
        "layers_pattern": "layers",
    }
    write_text(folder / "adapter_config.json", json.dumps(config, indent=2) + "\n")
    return rank
