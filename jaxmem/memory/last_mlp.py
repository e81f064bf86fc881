"""What the last MLP takes in and gives out on ordinary text."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmem.memory.calibration import probes
from jaxmem.memory.objective import run_prefix, run_tail, run_trunk, split_model
from jaxmem.memory.rows import Batch
from jaxmem.memory.rule import sites_of
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Site
from jaxmem.tokens import Tokens


class Mlp(NamedTuple):
    gate: Site
    up: Site
    down: Site


def last_mlp(model: Decoder) -> Mlp:
    return Mlp(*sites_of(model, [-1], Mlp._fields))


class Survey(NamedTuple):
    """Each array but the first has a row for each token, padding included."""

    importance: Float[Array, "neurons"]
    """The sum over tokens of the squared length of what a neuron adds to the residual stream."""
    inputs: Float[Array, "tokens width"]
    output_norms: Float[Array, "tokens"]
    """Of the residual stream after the MLP."""
    real: Bool[Array, "tokens"]
    answering: Bool[Array, "tokens"]
    """The next token is part of an answer."""
    opens: Int[Array, "tokens"]
    """The row whose answer starts with the next token, or -1."""


@jax.jit
def survey(model: Decoder, prefix: Tokens, lines: Batch) -> Survey:
    mlp = last_mlp(model)
    split, zero = split_model(model, mlp, prefix), probes(model, [mlp.gate, mlp.down])
    shared = run_prefix(split, zero).cache

    def measure(line: Batch) -> Survey:
        tail, [real] = run_tail(split, line, run_trunk(split, line), zero, shared), line.tokens.mask
        places = jnp.where(line.targets.mask, line.places, len(real))
        opened = jnp.where(line.opens_answer, line.rows, -1)
        return Survey(
            (tail.keys[mlp.down][0] ** 2).sum(0, where=real[:, None]),
            tail.keys[mlp.gate][0],
            jnp.linalg.norm(tail.hidden[0], axis=-1),
            real,
            jnp.zeros_like(real).at[places].set(True, mode="drop"),
            jnp.full(real.shape, -1).at[places].set(opened, mode="drop"),
        )

    activity, *by_token = jax.lax.map(measure, lines)
    outputs = (model.weight(mlp.down).astype(activity.dtype) ** 2).sum(1)
    return Survey(activity.sum(0) * outputs, *(x.reshape(-1, *x.shape[2:]) for x in by_token))
