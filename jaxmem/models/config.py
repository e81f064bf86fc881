"""The shape of a decoder."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's stretching of the slow rotary frequencies, under the checkpoint's own names."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class LinearScaling:
    """Every rotary frequency is divided by `factor`."""

    factor: float


@dataclass(frozen=True)
class SlidingWindow:
    """Layers that attend to the last `size` tokens alone, with rotary frequencies of their own."""

    size: int
    rope_theta: float
    layers: tuple[int, ...]


@dataclass(frozen=True)
class DeltaNetConfig:
    """The shape of the Gated DeltaNet layers."""

    key_width: int
    value_width: int
    taps: int
    key_heads: tuple[tuple[int, ...], ...]
    """For each layer, the key head that each value head reads. A layer of attention has none."""
    fused: bool = False
    """The checkpoint stores the input projections as two matrices, as Qwen3-Next does."""
    pruned: bool = False

    def channels(self, key_heads: tuple[int, ...]) -> int:
        """Of a layer's queries, keys and values together."""
        return 2 * len(set(key_heads)) * self.key_width + len(key_heads) * self.value_width

    @property
    def state_bytes(self) -> int:
        """For one sequence, in float32: the heads' matrices and the convolutions' last inputs."""
        matrices = sum(map(len, self.key_heads)) * self.key_width * self.value_width
        return 4 * (matrices + (self.taps - 1) * sum(map(self.channels, self.key_heads)))


@dataclass(frozen=True)
class ExpertsConfig:
    """The shape of the mixture-of-experts layers."""

    count: int
    chosen: int
    """By each token."""
    width: int
    shared_width: int
    normalised: bool
    layers: tuple[int, ...]


@dataclass(frozen=True)
class DecoderConfig:
    """A decoder's sizes and architectural options."""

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
    rope_scaling: Llama3Scaling | LinearScaling | None = None
    tied_head: bool = True
    qk_norm: bool = False
    biased: tuple[str, ...] = ()
    """The projections that have a bias."""
    rotary_share: float = 1.0
    """Of a head's dimensions."""
    gated_attention: bool = False
    centred_norms: bool = False
    """A norm stores its gain less 1."""
    delta_net: DeltaNetConfig | None = None
    experts: ExpertsConfig | None = None
    activation: Literal["silu", "gelu"] = "silu"
    input_norms: bool = True
    """Normalise what goes into attention and the MLP."""
    output_norms: bool = False
    """Normalise what they add to the residual stream."""
    qk_norm_across_heads: bool = False
    """`qk_norm` takes all heads as one vector."""
    unrotated_layers: tuple[int, ...] = ()
    """Their attention has no rotary positions."""
    sliding: SlidingWindow | None = None
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    """Of the scores. None is 1 / √head_width."""
    residual_scale: float = 1.0
    """Of what attention and the MLP add."""
    logit_scale: float = 1.0
    fused_mlp: bool = False
    """The checkpoint stores `gate` and `up` as one matrix, as Granite 4 does."""

    @property
    def half(self) -> int:
        """The layers of the lower half."""
        return (self.layers + 1) // 2

    def key_heads(self, layer: int) -> tuple[int, ...]:
        """Empty unless the layer is a Gated DeltaNet."""
        return self.delta_net.key_heads[layer] if self.delta_net else ()

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def window(self, layer: int) -> int | None:
        """None if the layer attends to all earlier tokens."""
        return self.sliding.size if self.sliding and layer in self.sliding.layers else None

    def kind(self, layer: int) -> object:
        """Equal for layers that differ only in their weights."""
        rotated = layer not in self.unrotated_layers
        return self.key_heads(layer), self.has_experts(layer), self.window(layer), rotated
