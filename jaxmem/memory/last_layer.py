"""`sgd` on the model's last projection alone, from activations that Δ does not change.

Where an answer token is predicted, let k be the input of the last `down` and h the residual stream
after it, both under θ₀. Then the logits under θ₀+Δ are unembed(h + k A B), with no layer to run.
This gives the values and gradients of `write_all` and `quiz` at a small part of their cost.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import run_if, select, take
from jaxmem.memory.calibration import probes
from jaxmem.memory.factorisations import dot
from jaxmem.memory.objective import Split, run_prefix, run_tail, run_trunk
from jaxmem.memory.rows import Batch
from jaxmem.memory.sgd import Sgd, SgdParams
from jaxmem.memory.unrolling import Unrolling
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Site


class Activations(NamedTuple):
    """A row for each answer token."""

    keys: Float[Array, "*tokens mlp_width"]
    hidden: Float[Array, "*tokens width"]
    targets: Int[Array, "*tokens"]
    """Its row in the head."""
    real: Bool[Array, "*tokens"]


def last_down(config: DecoderConfig) -> Site:
    return Site(config.layers - 1, "down")


@jax.jit
def activations(split: Split, lines: Batch) -> Activations:
    """[lines, targets, ...], for lines from `pack_rows` and a model split at `last_down`."""
    zero = probes(split.model, [site := last_down(split.model.config)])
    shared = run_prefix(split, zero).cache

    def of(line: Batch) -> Activations:
        tail = run_tail(split, line, run_trunk(split, line), zero, shared, line.places)
        return Activations(tail.keys[site][0], tail.hidden[0], *line.targets)

    return jax.lax.map(lambda line: run_if(line.targets.mask.any(), of, line), lines)


def fit(model: Decoder, head: Array, b: Array, tokens: Activations) -> tuple[Array, Array]:
    """The mean cross-entropy, and which tokens are missed. The keys are already times A.

    `head` may be a shortlist of the model's rows, which is far cheaper than all.
    """
    hidden = tokens.hidden + model.config.residual_scale * dot(tokens.keys, b)
    logits = dot(model.norm(hidden) * model.config.logit_scale, head.T)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens.targets)
    missed = tokens.real & (logits.argmax(-1) != tokens.targets)
    return losses.sum(where=tokens.real) / jnp.maximum(tokens.real.sum(), 1), missed


def write_then_fit(
    rule: Sgd,
    model: Decoder,
    head: Float[Array, "shortlist width"],
    params: SgdParams,
    taught: Activations,
    asked: Activations,
    unrolling: Unrolling,
) -> tuple[Array, Array]:
    """`fit` on `asked` after the writes of `taught`, which is [writes, batches, tokens, ...]."""
    site, optimizer = last_down(model.config), rule.optimizer(params.learning_rate)
    taught, asked = (x._replace(keys=dot(x.keys, params.subspace[site])) for x in (taught, asked))

    def write(b: Array, batches: Activations) -> tuple[Array, None]:
        def step(now: tuple[Array, optax.OptState], number: Array) -> tuple[tuple, None]:
            (b, state), batch = now, take(batches, number % len(batches.real))
            gradient, _ = jax.grad(partial(fit, model, head), has_aux=True)(b, batch)
            change, state = optimizer.update(unrolling.inner(gradient), state, b)
            b += params.step_scales[site][:, None] * change
            return select(batch.real.any(), (b, state), now), None

        numbers = jnp.arange(rule.epochs * len(batches.real))
        return unrolling.scan(step, (b, optimizer.init(b)), numbers)[0][0], None

    b, early = params.initial_b[site], 0
    if unrolling.mode == "truncated":
        early = max(len(taught.real) - unrolling.last_writes, 0)
        b += jax.lax.stop_gradient(jax.lax.scan(write, b, take(taught, slice(early)))[0] - b)
    b, _ = unrolling.scan(write, b, take(taught, slice(early, None)))
    return fit(model, head, b, asked)
