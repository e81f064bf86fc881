"""Records what transformers computes, for the tests to compare with when it is not installed.

    python scripts/make_references.py [FOLDER] [--large]      # needs the `peers` extra

It writes one small random checkpoint of each family with its logits, and the logits and token ids
of the real SmolLM2-135M-Instruct, to tests/references. `--large` records the other real models.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from safetensors.numpy import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = {
    "granite-4.0-350m": "ibm-granite/granite-4.0-350m",
    "olmo-2-1b": "allenai/OLMo-2-0425-1B-Instruct",
    "smollm3-3b": "HuggingFaceTB/SmolLM3-3B",
}
SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e6}
HYBRID = {
    "head_dim": 16,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
    "mlp_only_layers": [3],
}
GRANITE = {
    "layer_types": ["attention"] * 3,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 40,
    "mamba_n_heads": 4,
    "position_embedding_type": "rope",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 7,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
SIGLIP = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
SIGLIP |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 2}
VISION = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 2}
VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE, "head_dim": 16},
    "qwen2": {"model_type": "qwen2", "rope_parameters": QWEN_ROPE, "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "rope_parameters": QWEN_ROPE, "head_dim": 16},
    "qwen3_5": {"model_type": "qwen3_5_text", **HYBRID},
    "qwen3_next": {"model_type": "qwen3_next", **HYBRID, **EXPERTS},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0},
    "granite4": {"model_type": "granitemoehybrid", **GRANITE},
    "olmo2": {"model_type": "olmo2"},
    "gemma3": {"model_type": "gemma3_text", **GEMMA},
}
CHAT = [
    {"role": "user", "content": "Łucja paid €12.50 for 3 pears 🍐.\n\nWhat did she buy?"},
    {"role": "assistant", "content": "Three pears."},
    {"role": "user", "content": "And the price?"},
]


@torch.no_grad()
def record(model: Any, tokens: np.ndarray, columns: np.ndarray, path: Path) -> None:
    """Keeps the first positions, the last, and a spread between."""
    length = len(tokens)
    spread = np.linspace(0, length - 1, 32, dtype=int)
    positions = np.unique(np.r_[:16, spread, length - 16 : length])
    logits = model(torch.tensor(tokens)[None], logits_to_keep=torch.tensor(positions)).logits[0]
    arrays = {"tokens": tokens, "positions": positions, "columns": columns}
    kept = np.ascontiguousarray(logits.numpy()[:, columns])
    save_file({name: x.astype(np.int32) for name, x in arrays.items()} | {"logits": kept}, path)


def small_checkpoint(name: str, folder: Path) -> None:
    rng = np.random.default_rng(0)
    config = AutoConfig.for_model(**SMALL | FAMILIES[name])
    # As they are published, with a model for images beside the one for text.
    if vision := {"qwen3_5": VISION, "gemma3": SIGLIP}.get(name):
        whole = AutoConfig.for_model(name, text_config=config.to_dict(), vision_config=vision)
        model = AutoModelForImageTextToText.from_config(whole).eval()
    else:
        model = AutoModelForCausalLM.from_config(config).eval()
    centred = name in ("qwen3_5", "qwen3_next", "gemma3")
    # The library starts biases at 0, norms at 1 and attention nearly flat, which would hide faults.
    for path, parameter in model.named_parameters():
        noise = torch.tensor(rng.normal(size=parameter.shape), dtype=torch.float32)
        gain = "norm" in path and ("linear_attn" in path or not centred)
        parameter.data = 0.25 * noise + gain - 4 * ("A_log" in path)  # states that last
    model.save_pretrained(folder, max_shard_size="50KB" if name == "qwen3" else "1GB")
    tokens = rng.integers(config.vocab_size, size=12_288)
    record(model, tokens, np.arange(config.vocab_size), folder / "expected.safetensors")


def real_checkpoint(name: str, folder: Path, length: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def encode(messages: list[dict[str, str]]) -> list[int]:
        template = tokenizer.chat_template.replace('strftime_now("%d %B %Y")', '"01 January 2026"')
        encoded = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, enable_thinking=False
        )
        return list(encoded["input_ids"])

    (folder / "chat.json").write_text(json.dumps({"messages": CHAT, "ids": encode(CHAT)}) + "\n")
    days = " ".join(f"On day {n} we walked {n * 7 % 23} miles." for n in range(200))
    tokens = np.array(encode([*CHAT[:2], {"role": "user", "content": days}]))[:length]
    columns = np.union1d(tokens, np.linspace(0, model.config.vocab_size, 384, False, dtype=int))
    record(model, tokens, columns, folder / "expected.safetensors")


def main(
    folder: Path = Path(__file__).parent.parent / "tests/references", /, large: bool = False
) -> None:
    # On an Intel CPU, threads that share the first call of cos can get a far coarser one, which
    # moves logits by 1e-3: github.com/pytorch/pytorch/issues/188792.
    torch.set_num_threads(1)
    if large:
        for short, name in LARGE.items():
            real_checkpoint(name, folder / short, 384)
        return
    for name in FAMILIES:
        small_checkpoint(name, folder / name)
    real_checkpoint(REAL, folder / "smollm2-135m", 2048)


if __name__ == "__main__":
    tyro.cli(main)
