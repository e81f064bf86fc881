"""Reading a decoder's shape from a Hugging Face `config.json`."""

import operator
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

from jaxmem.errors import InputError, require
from jaxmem.models.config import (
    DecoderConfig,
    DeltaNetConfig,
    ExpertsConfig,
    LinearScaling,
    Llama3Scaling,
    SlidingWindow,
)

Json = dict[str, Any]
_PRUNED, _PRUNED_FORMAT = "jaxmem_pruned", 1

# Settings that change the computation, with the only values that the decoder implements.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_sliding_window": (False,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "attn_output_gate": (True,),
    "num_local_experts": (0,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "quantization_config": (),
}


def _llama(hf: Json) -> Json:
    mlp = ("gate", "up", "down") if hf.get("mlp_bias") else ()
    return {"biased": _attention_biases(hf) + mlp}


def _llama_delta_net(hf: Json) -> Json:
    """Ours: Llama with Qwen3.5's Gated DeltaNet in some layers. The 1 in its name is its format."""
    return _llama(hf) | {"delta_net": _delta_net(hf, fused=False)}


def _smollm3(hf: Json) -> Json:
    layers, every = _size(hf, "num_hidden_layers"), _size(hf, "no_rope_layer_interval", 4)
    rotated = hf.get("no_rope_layers", [(layer + 1) % every for layer in range(layers)])
    require(len(rotated) >= layers, f"no_rope_layers must name each of the {layers} layers.")
    return _llama(hf) | {"unrotated_layers": tuple(n for n in range(layers) if not rotated[n])}


def _granite4(hf: Json) -> Json:
    require("layer_types" in hf, "With no layer_types every layer is Mamba: not supported.")
    rotated = hf.get("position_embedding_type") == "rope"
    return {
        "mlp_width": _size(hf, "shared_intermediate_size"),
        "fused_mlp": True,
        "unrotated_layers": () if rotated else tuple(range(_size(hf, "num_hidden_layers"))),
        "embedding_scale": float(hf.get("embedding_multiplier", 1)),
        "attention_scale": float(hf.get("attention_multiplier", 1)),
        "residual_scale": float(hf.get("residual_multiplier", 1)),
        "logit_scale": 1 / hf.get("logits_scaling", 1),
    }


def _olmo2(hf: Json) -> Json:
    norms = {"input_norms": False, "output_norms": True}
    return norms | {"qk_norm": True, "qk_norm_across_heads": True}


def _gemma3(hf: Json) -> Json:
    local = hf.get("rope_parameters", {}).get("sliding_attention", {})
    require(_rope_scaling(local) is None, "RoPE scaling of sliding_attention is not supported.")
    theta = float(local.get("rope_theta", hf.get("rope_local_base_freq", 10_000)))
    slides = _layers_of_kind(hf, "sliding_attention", _size(hf, "sliding_window_pattern", 6))
    layers = tuple(layer for layer, is_sliding in enumerate(slides) if is_sliding)
    return {
        "sliding": SlidingWindow(_size(hf, "sliding_window", 4096), theta, layers),
        "activation": "gelu",
        "qk_norm": True,
        "centred_norms": True,
        "output_norms": True,
        "embedding_scale": _size(hf, "hidden_size") ** 0.5,
        "attention_scale": hf.get("query_pre_attn_scalar", 256) ** -0.5,
    }


def _qwen3_5(hf: Json, fused: bool = False) -> Json:
    options = {"qk_norm": True, "gated_attention": True, "centred_norms": True}
    return options | {"delta_net": _delta_net(hf, fused)}


def _qwen3_next(hf: Json) -> Json:
    experts = _experts(hf) if hf.get("num_experts") != 0 else None
    return _qwen3_5(hf, fused=True) | {"experts": experts}


class Family(NamedTuple):
    """How one `model_type` differs from a plain Llama."""

    architecture: str
    options: Callable[[Json], Json]
    """From its `config.json` to fields of `DecoderConfig`."""
    defaults: Json
    """What transformers takes for the keys that a file leaves out."""
    other_layers: str = ""
    """What `layer_types` may hold beside `full_attention`."""


_QWEN = {"max_position_embeddings": 32768}
_HYBRID = _QWEN | {"head_dim": 256, "partial_rotary_factor": 0.25}
_SMOLLM3 = {"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
_GEMMA3 = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, {}),
    "llama_delta_net_1": Family("LlamaDeltaNet", _llama_delta_net, {}, "linear_attention"),
    "smollm3": Family("SmolLM3ForCausalLM", _smollm3, _SMOLLM3),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", _granite4, {}, "attention"),
    "olmo2": Family("Olmo2ForCausalLM", _olmo2, {"rms_norm_eps": 1e-5}),
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma3, _GEMMA3, "sliding_attention"),
    "qwen2": Family("Qwen2ForCausalLM", lambda _: {"biased": ("q", "k", "v")}, _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", lambda _: {"qk_norm": True}, _QWEN | {"head_dim": 128}),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _qwen3_5, _HYBRID, "linear_attention"),
    "qwen3_next": Family("Qwen3NextForCausalLM", _qwen3_next, _HYBRID, "linear_attention"),
}


def has_vision(hf: Json) -> bool:
    """Whether the text model is stored as `language_model`, beside one for images."""
    return f"{hf.get('model_type')}_text" in FAMILIES


def text_settings(hf: Json) -> Json:
    """The `config.json` of the text model alone."""
    if not has_vision(hf):
        return hf
    name = hf["model_type"]
    require(isinstance(hf.get("text_config"), dict), f"model_type {name!r} needs a text_config.")
    outer = {key: hf[key] for key in hf.keys() & {"tie_word_embeddings", "quantization_config"}}
    names = {"model_type": f"{name}_text", "architectures": [FAMILIES[f"{name}_text"].architecture]}
    return hf["text_config"] | outer | names


def pruned_heads(config: DecoderConfig) -> Json:
    """What `config.json` needs to say of the heads that are left."""
    if not (config.delta_net and config.delta_net.pruned):
        return {}
    return {_PRUNED: {"format": _PRUNED_FORMAT, "key_heads": config.delta_net.key_heads}}


def decoder_config(hf: Json) -> DecoderConfig:
    """Translates a Hugging Face configuration.

    Args:
        hf: a parsed `config.json` of Llama, SmolLM3, Granite 4, OLMo 2, Gemma 3 or Qwen.

    Returns:
        The decoder's sizes and architectural options.

    Raises:
        InputError: naming the setting that is invalid or not supported.
    """
    hf = {key: value for key, value in text_settings(hf).items() if value is not None}
    name = hf.get("model_type", "")
    require(
        name in FAMILIES, f"model_type {name!r} is not supported. Supported: {', '.join(FAMILIES)}."
    )
    family = FAMILIES[name]
    hf = family.defaults | hf
    for name in hf.get("architectures", []):
        require(name == family.architecture, f"The architecture {name!r} is not supported.")
    for kind in hf.get("layer_types", []):
        known = kind in ("full_attention", family.other_layers)
        require(known, f"layer_types holds {kind!r}, which is not supported.")

    # transformers 5 gathers under `rope_parameters` what older files keep at the top level.
    rope: Json = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    settings = hf | rope
    for key, values in _SUPPORTED_VALUES.items():
        value = settings.get(key)
        require(value is None or value in values, f"{key} = {value!r} is not supported.")
    share = settings.get("partial_rotary_factor", 1.0)
    may_be_partial = "partial_rotary_factor" in family.defaults
    require(
        share == 1 or (may_be_partial and isinstance(share, float) and 0 < share < 1),
        f"partial_rotary_factor = {share!r} is not supported.",
    )

    width, heads = _size(hf, "hidden_size"), _size(hf, "num_attention_heads")
    kv_heads = _size(hf, "num_key_value_heads", heads)
    require(heads % kv_heads == 0, "num_key_value_heads must divide num_attention_heads.")
    plain = DecoderConfig(
        vocab_size=_size(hf, "vocab_size"),
        width=width,
        mlp_width=_size(hf, "intermediate_size"),
        layers=_size(hf, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=_size(hf, "head_dim", width // heads),
        max_positions=_size(hf, "max_position_embeddings", 2048),
        norm_epsilon=hf.get("rms_norm_eps", 1e-6),
        rope_theta=float(settings.get("rope_theta", 10_000)),
        rope_scaling=_rope_scaling(rope),
        tied_head=hf.get("tie_word_embeddings", False),
        biased=_attention_biases(hf),
        rotary_share=share,
    )
    return replace(plain, **family.options(hf))


def _layers_of_kind(hf: Json, kind: str, every: int) -> list[bool]:
    """By `layer_types`. Without that, all layers but the last of `every`."""
    layers, found = _size(hf, "num_hidden_layers"), [x == kind for x in hf.get("layer_types", [])]
    found = found or [(layer + 1) % every > 0 for layer in range(layers)]
    require(len(found) == layers, f"layer_types must name each of the {layers} layers.")
    return found


def _delta_net(hf: Json, fused: bool) -> DeltaNetConfig:
    linear = _layers_of_kind(hf, "linear_attention", _size(hf, "full_attention_interval", 4))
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


def _experts(hf: Json) -> ExpertsConfig:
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


def _size(hf: Json, key: str, default: int | None = None) -> int:
    value = hf.get(key, default)
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{key} must be a positive whole number, but is {value!r}.")
    return value


def _rope_scaling(rope: Json) -> Llama3Scaling | LinearScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    require(kind in ("llama3", "linear"), f"RoPE scaling of type {kind!r} is not supported.")
    scaling = Llama3Scaling if kind == "llama3" else LinearScaling
    names = [field.name for field in fields(scaling)]
    for name in names:
        require(name in rope, f"RoPE scaling of type {kind!r} needs {name}.")
    return scaling(*(rope[name] for name in names))


def _attention_biases(hf: Json) -> tuple[str, ...]:
    return ("q", "k", "v", "o") if hf.get("attention_bias") else ()
