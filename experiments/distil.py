"""Distils some of a Llama model's attention layers into Gated DeltaNet layers.

Each new layer learns alone, by least squares, to give what its attention gave on the same input.
So the teacher runs once, and no gradient passes through the rest of the model.
"""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxmem.data.files import read_json_object, write_text
from jaxmem.models.attention import make_layout
from jaxmem.models.config import DecoderConfig
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import Decoder, random_model
from jaxmem.models.delta_net import DeltaNet
from jaxmem.models.export import export_model
from jaxmem.models.fast_weights import LowRank, Site
from jaxmem.models.forward import forward
from jaxmem.tokens import Tokens

LAYERS = (4, 8, 12, 16, 20, 24)
_LEARNING_RATE = 2e-3
Activations = Float[Array, "input_and_output time width"]


def hybrid_settings(base: Path) -> dict[str, Any]:
    settings = read_json_object(base / "config.json")
    config, kinds = decoder_config(settings), ("full_attention", "linear_attention")
    return settings | {
        "model_type": "llama_delta_net_1",
        "architectures": ["LlamaDeltaNet"],
        "layer_types": [kinds[layer in LAYERS] for layer in range(config.layers)],
        "linear_num_key_heads": config.heads,
        "linear_num_value_heads": config.heads,
        "linear_key_head_dim": config.head_width,
        "linear_value_head_dim": config.head_width,
    }


@jax.jit
def attention_activations(teacher: Decoder, ids: Int[Array, "time"]) -> list[Activations]:
    """A Δ of zero changes nothing, and makes the pass keep what went into its projection."""
    width = teacher.config.width
    zero = LowRank(jnp.zeros((width, 1)), jnp.zeros((1, width)))
    taps = {Site(layer, name): zero for layer in LAYERS for name in "qo"}
    keys = forward(teacher, Tokens(ids[None], jnp.ones((1, len(ids)), bool)), taps).keys
    outputs = {n: keys[Site(n, "o")] @ teacher.weight(Site(n, "o")) for n in LAYERS}
    return [jnp.concatenate([keys[Site(n, "q")], outputs[n]]) for n in LAYERS]


def untrained_twin(teacher: Decoder, config: DecoderConfig, key: Array) -> Decoder:
    """The teacher with random Gated DeltaNet layers, whose outputs start small."""
    own, random = dict(teacher.tensors()), dict(random_model(config, key).tensors())

    def source(name: str, shape: tuple[int, ...]) -> Array:
        return own[name] if name in own else random[name] * (0.1 if "out_proj" in name else 1)

    return Decoder(config, source, scan_layers=False)


def relative_error(net: DeltaNet, example: Activations, config: DecoderConfig) -> Float[Array, ""]:
    """A window's first token is left out: its activations are far larger than any other's."""
    x, y = example
    layout = make_layout(config, jnp.ones((1, len(x)), bool), 0, len(x), None, None)
    return ((net(x[None], layout, None)[0][0] - y)[1:] ** 2).sum() / (y[1:] ** 2).sum()


def distilled(twin: Decoder, activations: np.ndarray, steps: int, seed: int) -> Decoder:
    """`activations` are [windows, layers, ...]. Each step fits one window."""
    schedule = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, 10, steps)
    optimizer, tensors = optax.adam(schedule, b2=0.95), dict(twin.tensors())

    @jax.jit
    def step(net: DeltaNet, state: Any, example: Activations) -> tuple[DeltaNet, Any, Array]:
        error, gradient = jax.value_and_grad(relative_error)(net, example, twin.config)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(net, updates), state, error

    order = np.random.default_rng(seed).permutation(len(activations))
    for number, layer in enumerate(LAYERS):
        net: Any = twin.layer(layer).delta_net
        state, errors = optimizer.init(net), []
        for window in np.resize(order, steps):
            net, state, error = step(net, state, activations[window, number])
            errors.append(error)
        print(f"layer {layer}: relative error {np.mean(errors[-20:]):.2f}", flush=True)
        tensors |= {f"model.layers.{layer}.{name}": x for name, x in net.tensors()}
    return Decoder(twin.config, lambda name, shape: tensors[name], scan_layers=False)


def save(model: Decoder, base: Path, folder: Path) -> None:
    export_model(model, base, folder)
    write_text(folder / "config.json", json.dumps(hybrid_settings(base), indent=2))
