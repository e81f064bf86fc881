"""What every write rule is, and the guard that every write passes through."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import run_if, select
from jaxmem.errors import require
from jaxmem.memory.rows import WriteBatch
from jaxmem.memory.unrolling import EXACT, Unrolling
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights, Site
from jaxmem.models.parts import require_site


class MemoryState(NamedTuple):
    """All that one episode has learned."""

    fast_weights: FastWeights
    rule_state: Any = None


class WriteStats(NamedTuple):
    loss: Float[Array, ""]
    """Mean cross-entropy of the answers, each taken before the rule first trained on it."""
    slots: Int[Array, ""]
    """Slots that the write filled. 0 for a rule of fixed rank."""
    evicted: Int[Array, ""]
    """Slots that it had to clear first."""


class WriteReport(NamedTuple):
    rows: Int[Array, ""]
    rejected: Bool[Array, ""]
    """The write was not finite, and the memory is as it was before."""
    stats: WriteStats


class WriteRule(Protocol):
    """Three pure functions on a hashable value, such as a frozen dataclass of settings."""

    def prepare(self, model: Decoder, generic: WriteBatch, key: Array) -> Any:
        """The rule's parameters: a pytree that all episodes share.

        `generic` is ordinary pairs. Those with the same source are wordings of one question.
        """

    def init(self, model: Decoder, params: Any) -> MemoryState:
        """An empty memory, Δ = 0."""

    def write(
        self,
        model: Decoder,
        params: Any,
        state: MemoryState,
        lesson: WriteBatch,
        unrolling: Unrolling,
    ) -> tuple[MemoryState, WriteStats]:
        """The next memory. `unrolling` is for its loops and for the gradients that it takes."""


@partial(jax.jit, static_argnames=("rule", "unrolling"))
def write(
    rule: WriteRule,
    model: Decoder,
    params: Any,
    state: MemoryState,
    lesson: WriteBatch,
    unrolling: Unrolling = EXACT,
) -> tuple[MemoryState, WriteReport]:
    """Δ ← T(Δ, pairs). A write with no rows, or one that is not finite, leaves the old Δ."""
    rows = lesson.rows.real.sum(dtype=jnp.int32)
    written, stats = run_if(
        rows > 0, lambda x: rule.write(model, params, state, x, unrolling), lesson
    )
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((written, stats))]).all()
    return select(finite & (rows > 0), written, state), WriteReport(rows, ~finite, stats)


def sites_of(model: Decoder, layers: Sequence[int], projections: Sequence[str]) -> list[Site]:
    """Negative layers count from the top and, as in a slice, may reach below a shallow model."""
    depth = model.config.layers
    indices = sorted({layer + depth * (layer < 0) for layer in layers if layer >= -depth})
    require(
        all(layer < depth for layer in layers),
        f"A write rule's layers are {list(layers)}, but this model's go from 0 to {depth - 1}.",
    )
    sites = [Site(layer, projection) for layer in indices for projection in projections]
    require(bool(sites), f"A write rule needs a projection, and a layer of this model's {depth}.")
    for site in sites:
        require_site(model.config, site)
    return sites


def memory_dtype(model: Decoder) -> jnp.dtype:
    """Δ is float32 even over a bfloat16 model, and float64 over a float64 one."""
    return jnp.promote_types(model.embedding[...].dtype, jnp.float32)
