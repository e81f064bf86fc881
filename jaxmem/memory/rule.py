"""The write-rule protocol, and `write`, which rejects updates that are not finite."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import run_if, select
from jaxmem.data.arrays import named_leaves
from jaxmem.errors import require
from jaxmem.memory.bank import Bank, grown
from jaxmem.memory.rows import WriteBatch
from jaxmem.memory.unrolling import EXACT, Unrolling, escapes_inner
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import LowRank, Site
from jaxmem.models.parts import projection_shape, require_site

_NONE = cast(Array, np.int32(0))


class MemoryState(NamedTuple):
    """One episode's Δ, with any state that its write rule keeps."""

    fast_weights: Any
    """`FastWeights` or, under the gated rule, a `Bank`."""
    rule_state: Any = None
    """Any pytree of arrays that lasts from one write to the next."""

    def with_room(self, pairs: int, tokens: int) -> "MemoryState":
        """Grows a bank for so many more pairs and answer tokens. Any other Δ has a fixed size."""
        bank = self.fast_weights
        return (
            self._replace(fast_weights=grown(bank, pairs, tokens))
            if isinstance(bank, Bank)
            else self
        )


class WriteStats(NamedTuple):
    """What a rule measures during one write."""

    loss: Float[Array, ""]
    """Mean cross-entropy of the answers, each taken before the rule first trained on it."""
    slots: Int[Array, ""] = _NONE
    """Slots that the write filled. 0 for a rule of fixed rank."""
    evicted: Int[Array, ""] = _NONE
    """Slots that it had to clear first."""


class WriteReport(NamedTuple):
    """The number of rows in one write, whether it was rejected, and the rule's statistics."""

    rows: Int[Array, ""]
    rejected: Bool[Array, ""]
    """The write was not finite, or a bank had no room. The memory is as it was before."""
    stats: WriteStats


class WriteRule(Protocol):
    """A way to turn question-answer rows into fast weights.

    It is three pure functions on a hashable value, such as a frozen dataclass of settings.
    """

    def prepare(self, model: Decoder, generic: WriteBatch, key: Array) -> Any:
        """Computes the rule's parameters, once for a model.

        Args:
            model: θ₀.
            generic: ordinary pairs. Those with the same source are wordings of one question.
            key: a PRNG key.

        Returns:
            A pytree that all episodes share.
        """

    def init(self, model: Decoder, params: Any) -> MemoryState:
        """Makes an empty memory.

        Args:
            model: θ₀.
            params: the result of `prepare`.

        Returns:
            A state with Δ = 0, in the shapes that every write keeps.
        """

    def write(
        self,
        model: Decoder,
        params: Any,
        state: MemoryState,
        lesson: WriteBatch,
        unrolling: Unrolling,
    ) -> tuple[MemoryState, WriteStats]:
        """Writes one batch of rows.

        Args:
            model: θ₀.
            params: the result of `prepare`.
            state: the memory so far.
            lesson: the rows to write. Some may be padding.
            unrolling: run loops with its `scan`, and pass inner gradients through its `inner`.

        Returns:
            The next memory, in the shapes of `state`, and the write's statistics.
        """


@partial(jax.jit, static_argnames=("rule", "unrolling"))
def write(
    rule: WriteRule,
    model: Decoder,
    params: Any,
    state: MemoryState,
    lesson: WriteBatch,
    unrolling: Unrolling = EXACT,
) -> tuple[MemoryState, WriteReport]:
    """Applies Δ ← T(Δ, rows). A write with no rows, or one that is not finite, keeps the old Δ.

    Args:
        rule: the write rule T. It is static under `jit`.
        model: θ₀.
        params: the rule's parameters, from `rule.prepare`.
        state: the memory so far. A bank needs room for the rows: see `MemoryState.with_room`.
        lesson: the rows to write.
        unrolling: how an outer gradient passes through the write.

    Returns:
        The next memory, and a report of the real `rows`, whether the write was `rejected`, and the
            rule's `stats`.
    """
    rows = lesson.rows.real.sum(dtype=jnp.int32)

    def checked(lesson: WriteBatch) -> tuple[MemoryState, WriteStats]:
        return _checked(rule, state, rule.write(model, params, state, lesson, unrolling))

    if unrolling.mode == "first_order":
        require(
            not escapes_inner(lambda lesson: checked(lesson)[0], lesson),
            f"{type(rule).__name__}.write takes a gradient that does not pass through "
            "unrolling.inner, so first_order would be exact. Use unrolling.inner(gradient).",
        )
    written, stats = run_if(rows > 0, checked, lesson)
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((written, stats))]).all()
    return select(finite & (rows > 0), written, state), WriteReport(rows, ~finite, stats)


def _types(result: Any) -> str:
    if type(result) in (tuple, list):
        return f"({', '.join(map(_types, result))})"
    return "an array" if isinstance(result, jax.Array) else type(result).__name__


def _checked(rule: WriteRule, before: MemoryState, result: Any) -> tuple[MemoryState, WriteStats]:
    name, expected = f"{type(rule).__name__}.write", "(MemoryState, WriteStats)"
    require(_types(result) == expected, f"{name} must return {expected}, not {_types(result)}.")
    after, stats = result
    old, new = ({k: jnp.shape(x) for k, x in named_leaves(s).items()} for s in (before, after))
    for key in old | new:
        require(
            old.get(key) == new.get(key),
            f"{name} must return a memory of the shapes that init gives, but state{key} "
            f"was {old.get(key, 'absent')} and is now {new.get(key, 'absent')}.",
        )
    for field, x in stats._asdict().items():
        require(
            x is not None and jnp.shape(x) == (), f"{name} must give one number as its {field}."
        )
    return after, stats


def empty_memory(rule: WriteRule, model: Decoder, params: Any) -> MemoryState:
    """`rule.init`, with an error that says what is wrong with its result."""
    name, state = f"{type(rule).__name__}.init", rule.init(model, params)
    require(isinstance(state, MemoryState), f"{name} must return MemoryState, not {_types(state)}.")
    if isinstance(delta := state.fast_weights, Bank):
        return state
    require(
        isinstance(delta, dict)
        and all(isinstance(s, Site) and isinstance(x, LowRank) for s, x in delta.items()),
        f"{name} must give fast_weights as a dictionary from each Site to a LowRank.",
    )
    for site, (a, b) in delta.items():
        require_site(model.config, site)
        inputs, outputs = projection_shape(model.config, site.projection)
        require(
            (*a.shape, *b.shape) == (inputs, len(b), len(b), outputs),
            f"{name} must give {site} factors of ({inputs}, rank) and (rank, {outputs}), "
            f"not {a.shape} and {b.shape}.",
        )
    return state


def sites_of(
    config: DecoderConfig, layers: Sequence[int], projections: Sequence[str]
) -> list[Site]:
    """Negative layers count from the top and, as in a slice, may reach below a shallow model."""
    depth = config.layers
    indices = sorted({layer + depth * (layer < 0) for layer in layers if layer >= -depth})
    require(
        all(layer < depth for layer in layers),
        f"A write rule's layers are {list(layers)}, but this model's go from 0 to {depth - 1}.",
    )
    sites = [Site(layer, projection) for layer in indices for projection in projections]
    require(bool(sites), f"A write rule needs a projection, and a layer of this model's {depth}.")
    for site in sites:
        require_site(config, site)
    return sites
