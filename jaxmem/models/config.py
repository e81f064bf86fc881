"""The shape of a decoder, read from a Hugging Face `config.json`."""

from dataclasses import dataclass, fields
from typing import Any

from jaxmem.errors import InputError, require

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# Settings that change the computation, with the only values that the decoder implements.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1.0,),
    "quantization_config": (),
}


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's stretching of the slow rotary frequencies, under the checkpoint's own names."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    max_positions: int = 8192
    norm_epsilon: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: Llama3Scaling | None = None
    tied_head: bool = True
    qk_norm: bool = False
    biased: tuple[str, ...] = ()
    """The projections that have a bias."""


def decoder_config(hf: dict[str, Any]) -> DecoderConfig:
    """Translates a parsed `config.json`, and refuses by name whatever it cannot honour."""
    hf = {key: value for key, value in hf.items() if value is not None}
    family = hf.get("model_type", "")
    require(
        family in ARCHITECTURES,
        f"model_type {family!r} is not supported. Supported: {', '.join(ARCHITECTURES)}.",
    )
    for name in hf.get("architectures", []):
        require(name == ARCHITECTURES[family], f"The architecture {name!r} is not supported.")
    for kind in hf.get("layer_types", []):
        require(kind == "full_attention", f"layer_types holds {kind!r}, which is not supported.")

    # transformers 5 gathers under `rope_parameters` what older files keep at the top level.
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    settings = hf | rope
    for key, values in _SUPPORTED_VALUES.items():
        value = settings.get(key)
        require(value is None or value in values, f"{key} = {value!r} is not supported.")

    width, heads = _size(hf, "hidden_size"), _size(hf, "num_attention_heads")
    kv_heads = _size(hf, "num_key_value_heads", heads)
    require(heads % kv_heads == 0, "num_key_value_heads must divide num_attention_heads.")
    return DecoderConfig(
        vocab_size=_size(hf, "vocab_size"),
        width=width,
        mlp_width=_size(hf, "intermediate_size"),
        layers=_size(hf, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=_size(hf, "head_dim", 128 if family == "qwen3" else width // heads),
        max_positions=_size(hf, "max_position_embeddings", 2048 if family == "llama" else 32768),
        norm_epsilon=hf.get("rms_norm_eps", 1e-6),
        rope_theta=float(settings.get("rope_theta", 10_000)),
        rope_scaling=_rope_scaling(rope),
        tied_head=hf.get("tie_word_embeddings", False),
        qk_norm=family == "qwen3",
        biased=_biased_projections(family, hf),
    )


def _size(hf: dict[str, Any], key: str, default: int | None = None) -> int:
    value = hf.get(key, default)
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{key} must be a positive whole number, but is {value!r}.")
    return value


def _rope_scaling(rope: dict[str, Any]) -> Llama3Scaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    require(kind == "llama3", f"RoPE scaling of type {kind!r} is not supported, only 'llama3'.")
    names = [field.name for field in fields(Llama3Scaling)]
    for name in names:
        require(name in rope, f"RoPE scaling of type 'llama3' needs {name}.")
    return Llama3Scaling(*(rope[name] for name in names))


def _biased_projections(family: str, hf: dict[str, Any]) -> tuple[str, ...]:
    if family == "qwen2":
        return ("q", "k", "v")
    attention = ("q", "k", "v", "o") if hf.get("attention_bias") else ()
    mlp = ("gate", "up", "down") if family == "llama" and hf.get("mlp_bias") else ()
    return attention + mlp
