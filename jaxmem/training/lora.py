"""Fine-tunes a LoRA for one job, on lines of demonstrations that share a prefix."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmem.batching import take
from jaxmem.errors import require
from jaxmem.memory.objective import measure_fit, run_trunk, split_model
from jaxmem.memory.rows import Rows, as_batch
from jaxmem.models.adapter import Factors
from jaxmem.models.sharding import mesh_of
from jaxmem.rollout.adapters import Job, load_adapter, save_adapter
from jaxmem.tokens import Tokens
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.objective import Arrays, Metrics, Objective, supervised


class Demonstration(NamedTuple):
    """A prompt, and what the model should then write."""

    prompt: list[int]
    reply: list[int]


class Line(NamedTuple):
    """One example. Its demonstrations are laid end to end, and each sees the prefix and itself."""

    prefix: list[int]
    demonstrations: list[Demonstration]


class LineShape(NamedTuple):
    """The most tokens in a line."""

    prefix: int
    tokens: int
    targets: int


def shape_of(lines: Iterable[Line]) -> LineShape:
    """The least that holds each of them."""
    sizes = (
        (len(prefix), sum(len(p + reply) for p, reply in shown), sum(len(x.reply) for x in shown))
        for prefix, shown in lines
    )
    return LineShape(*map(max, zip(*sizes, strict=True)))


class PackedLine(NamedTuple):
    prefix: Tokens
    tokens: Tokens
    targets: Bool[Array, "*rows time"]
    segments: Int[Array, "*rows time"]


def _packed(lines: Sequence[Line], shape: LineShape) -> PackedLine:
    each = [
        [(t, i >= len(p), n) for n, (p, reply) in enumerate(line) for i, t in enumerate(p + reply)]
        for _, line in lines
    ]
    tokens, targets, segments = (
        Tokens.batch([[token[part] for token in line] for line in each], shape.tokens)
        for part in range(3)
    )
    prefixes = Tokens.batch([line.prefix for line in lines], shape.prefix)
    return PackedLine(prefixes, tokens, targets.ids > 0, segments.ids)


def _scaled(factors: Factors, scale: float) -> Factors:
    return {name: x._replace(b=scale * x.b) for name, x in factors.items()}


def _earlier(config: Training, base: BaseModel, job: Job) -> Factors:
    factors = load_adapter(Path(config.start_from).expanduser(), job, base.model)
    fresh = jax.eval_shape(config.adapter.init, base.model, jax.random.key(0))
    require(
        jax.tree.map(jnp.shape, factors) == jax.tree.map(jnp.shape, fresh),
        f"{config.start_from} has another rank, or other layers or projections, than `adapter`.",
    )
    return _scaled(factors, config.adapter.rank / config.adapter.alpha)


def lora_objective(
    config: Training,
    base: BaseModel,
    out: Path,
    job: Job,
    shape: LineShape,
    weights: dict[int, float],
) -> Objective:
    """The cross-entropy of the replies. A token counts as in `weights`, or else as 1."""

    def measure(arrays: Arrays, base: BaseModel, line: PackedLine, key: Array) -> Metrics:
        _, tokens, targets, segments = take(line, None)
        ones = jnp.ones(shape.tokens)
        batch = as_batch(Rows(tokens, targets, ones, ones), shape.targets, segments)
        special = [batch.targets.ids == token for token in weights]
        batch = batch._replace(weights=jnp.select(special, list(weights.values()), 1.0))
        lora = base.adapter.unmerged(base.model, arrays["adapter"])
        split = split_model(base.model, lora, line.prefix)
        fit = measure_fit(split, batch, run_trunk(split, batch), lora)
        return {
            "loss": batch.mean(fit.losses),
            "accuracy": fit.likeliest.mean(where=batch.targets.mask),
        }

    def export(arrays: Arrays) -> None:
        factors = _scaled(arrays["adapter"], config.adapter.alpha / config.adapter.rank)
        save_adapter(out / f"{job}.safetensors", job, jax.device_get(factors), base.model)

    objective = supervised(base, lambda x: _packed(x, shape), measure, mesh_of(base.model))
    start = {"adapter": _earlier(config, base, job)} if config.start_from else {}
    return objective._replace(export=export, trainable=start)
