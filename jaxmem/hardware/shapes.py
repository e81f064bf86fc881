"""The sizes of some models, so that they can be timed with random weights and no download."""

from dataclasses import replace

from jaxmem.errors import unknown
from jaxmem.models.config import DecoderConfig

_QWEN3_4B = DecoderConfig(151_936, 2560, 9728, 36, 32, 8, 128, rope_theta=1e6, qk_norm=True)
SHAPES = {
    # vocabulary, width, MLP width, layers, heads, key-value heads, head width
    "tiny": DecoderConfig(1024, 64, 128, 2, 4, 2, 16),
    "smollm2-135m": DecoderConfig(49_152, 576, 1536, 30, 9, 3, 64),
    "smollm2-360m": DecoderConfig(49_152, 960, 2560, 32, 15, 5, 64),
    "smollm2-1.7b": DecoderConfig(49_152, 2048, 8192, 24, 32, 32, 64),
    "qwen3-4b": _QWEN3_4B,
    "qwen3-8b": replace(_QWEN3_4B, width=4096, mlp_width=12_288, tied_head=False),
}


def named_shape(name: str) -> DecoderConfig:
    if name.lower() not in SHAPES:
        raise unknown("shape", name, SHAPES)
    return SHAPES[name.lower()]
