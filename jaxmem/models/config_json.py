"""Reading a decoder's shape from a Hugging Face `config.json`."""

import operator
from dataclasses import fields
from typing import Any

from jaxmem.errors import InputError, require
from jaxmem.models.config import DecoderConfig, DeltaNetConfig, ExpertsConfig, Llama3Scaling

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
}
_PRUNED, _PRUNED_FORMAT = "jaxmem_pruned", 1

# Settings that change the computation, with the only values that the decoder implements.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "attn_output_gate": (True,),
    "quantization_config": (),
}


def text_settings(hf: dict[str, Any]) -> dict[str, Any]:
    """The `config.json` of Qwen3.5's text model alone. Any other is given back."""
    if hf.get("model_type") != "qwen3_5":
        return hf
    require(isinstance(hf.get("text_config"), dict), "model_type 'qwen3_5' needs a text_config.")
    outer = {key: hf[key] for key in hf.keys() & {"tie_word_embeddings", "quantization_config"}}
    names = {"model_type": "qwen3_5_text", "architectures": [ARCHITECTURES["qwen3_5"]]}
    return hf["text_config"] | outer | names


def pruned_heads(config: DecoderConfig) -> dict[str, Any]:
    """What `config.json` needs to say of the heads that are left."""
    if not (config.delta_net and config.delta_net.pruned):
        return {}
    return {_PRUNED: {"format": _PRUNED_FORMAT, "key_heads": config.delta_net.key_heads}}


def decoder_config(hf: dict[str, Any]) -> DecoderConfig:
    """Translates a Hugging Face configuration.

    Args:
        hf: a parsed `config.json` of Llama, Qwen2, Qwen3, Qwen3.5 or Qwen3-Next.

    Returns:
        The decoder's sizes and architectural options.

    Raises:
        InputError: naming the setting that is invalid or not supported.
    """
    hf = {key: value for key, value in text_settings(hf).items() if value is not None}
    family = hf.get("model_type", "")
    family = "qwen3_5" if family == "qwen3_5_text" else family
    hybrid = family in ("qwen3_5", "qwen3_next")
    require(
        family in ARCHITECTURES,
        f"model_type {family!r} is not supported. Supported: {', '.join(ARCHITECTURES)}.",
    )
    for name in hf.get("architectures", []):
        require(name == ARCHITECTURES[family], f"The architecture {name!r} is not supported.")
    for kind in hf.get("layer_types", []):
        known = kind == "full_attention" or (hybrid and kind == "linear_attention")
        require(known, f"layer_types holds {kind!r}, which is not supported.")

    # transformers 5 gathers under `rope_parameters` what older files keep at the top level.
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    settings = hf | rope
    for key, values in _SUPPORTED_VALUES.items():
        value = settings.get(key)
        require(value is None or value in values, f"{key} = {value!r} is not supported.")
    share = settings.get("partial_rotary_factor", 0.25 if hybrid else 1.0)
    require(
        share == 1 or (hybrid and isinstance(share, float) and 0 < share < 1),
        f"partial_rotary_factor = {share!r} is not supported.",
    )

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
        head_width=_size(
            hf, "head_dim", 256 if hybrid else 128 if family == "qwen3" else width // heads
        ),
        max_positions=_size(hf, "max_position_embeddings", 2048 if family == "llama" else 32768),
        norm_epsilon=hf.get("rms_norm_eps", 1e-6),
        rope_theta=float(settings.get("rope_theta", 10_000)),
        rope_scaling=_rope_scaling(rope),
        tied_head=hf.get("tie_word_embeddings", False),
        qk_norm=hybrid or family == "qwen3",
        biased=_biased_projections(family, hf),
        rotary_share=share,
        gated_attention=hybrid,
        centred_norms=hybrid,
        delta_net=_delta_net(hf, fused=family == "qwen3_next") if hybrid else None,
        experts=_experts(hf) if family == "qwen3_next" and hf.get("num_experts") != 0 else None,
    )


def _delta_net(hf: dict[str, Any], fused: bool) -> DeltaNetConfig:
    layers, every = _size(hf, "num_hidden_layers"), _size(hf, "full_attention_interval", 4)
    linear = [kind == "linear_attention" for kind in hf.get("layer_types", [])]
    linear = linear or [(layer + 1) % every > 0 for layer in range(layers)]
    require(len(linear) == layers, f"layer_types must name each of the {layers} layers.")
    keys, values = _size(hf, "linear_num_key_heads"), _size(hf, "linear_num_value_heads")
    require(values % keys == 0, "linear_num_key_heads must divide linear_num_value_heads.")
    whole = tuple(head * keys // values for head in range(values))
    return DeltaNetConfig(
        key_width=_size(hf, "linear_key_head_dim"),
        value_width=_size(hf, "linear_value_head_dim"),
        taps=_size(hf, "linear_conv_kernel_dim", 4),
        key_heads=_heads_left(hf[_PRUNED], linear)
        if _PRUNED in hf
        else tuple(whole * is_linear for is_linear in linear),
        fused=fused and _PRUNED not in hf,
        pruned=_PRUNED in hf,
    )


def _heads_left(pruned: Any, linear: list[bool]) -> tuple[tuple[int, ...], ...]:
    require(
        isinstance(pruned, dict) and pruned.get("format") == _PRUNED_FORMAT,
        f"{_PRUNED} is not of format {_PRUNED_FORMAT}. A later jaxmem may read it.",
    )
    try:
        left = tuple(tuple(map(operator.index, heads)) for heads in pruned["key_heads"])
    except (KeyError, TypeError):
        left = ()
    numbered = all(set(heads) == set(range(len(set(heads)))) for heads in left)
    require(numbered and list(map(bool, left)) == linear, f"{_PRUNED} does not fit layer_types.")
    return left


def _experts(hf: dict[str, Any]) -> ExpertsConfig:
    count, chosen = _size(hf, "num_experts"), _size(hf, "num_experts_per_tok")
    require(chosen <= count, "num_experts_per_tok must be at most num_experts.")
    step = _size(hf, "decoder_sparse_step", 1)
    sparse = range(step - 1, _size(hf, "num_hidden_layers"), step)
    return ExpertsConfig(
        count=count,
        chosen=chosen,
        width=_size(hf, "moe_intermediate_size"),
        shared_width=_size(hf, "shared_expert_intermediate_size"),
        normalised=hf.get("norm_topk_prob", True),
        layers=tuple(layer for layer in sparse if layer not in hf.get("mlp_only_layers", [])),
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
