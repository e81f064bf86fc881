"""A bank of slots, which is Δ under the gated rule: adding slots, removing them, and opening them.

A slot is one pair: the keys that open it, and a key and a value for each token of its answer. Zeros
are empty room, so a bank grows by padding.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmem.batching import take
from jaxmem.memory.factorisations import dot
from jaxmem.memory.gate import NEAREST, Encoder, gates, overlaps, question_keys, without_mark
from jaxmem.memory.rows import CONTEXT
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Delta
from jaxmem.models.slots import OpenSlots
from jaxmem.tokens import Tokens, join
from jaxmem_kernels import nearest_keys

LONGEST_ANSWER = 256  # tokens that a question can open
BAG = CONTEXT + 32
_GROWTH = 4
Table = TypeVar("Table", "Slots", "Entries")


class Slots(NamedTuple):
    """A row for each pair."""

    keys: Float[Array, "slots key"]
    bags: Int[Array, "slots BAG"]
    """The sparse keys: token ids plus 1, sorted."""
    question_hashes: UInt32[Array, "slots 2"]
    """They tell which slot a write replaces."""

    @property
    def used(self) -> Bool[Array, "slots"]:
        return self.question_hashes.any(-1)


class Entries(NamedTuple):
    """A row for each token of an answer: the two factors of its slot's change."""

    keys: Float[Array, "tokens width"]
    values: Float[Array, "tokens width"]
    owners: Int[Array, "tokens"]
    """The number of its slot, from 1."""

    @property
    def used(self) -> Bool[Array, "tokens"]:
        return self.owners > 0


class Bank(NamedTuple):
    """One episode's Δ under the gated rule, with all that `open_gate` needs."""

    slots: Slots
    entries: Entries
    encoder: Encoder
    threshold: Float[Array, ""]
    sharpness: Float[Array, ""]
    overlap: Float[Array, ""]


def bags(questions: Tokens, contexts: Tokens | None) -> Int[Array, "rows BAG"]:
    """The tokens of each row's question, and as many of its context's last as then fit."""
    newest_first = [] if contexts is None else [jax.tree.map(lambda x: x[:, ::-1], contexts)]
    ids, mask = join(questions, *newest_first, Tokens.empty(BAG)).pack(BAG)
    return jnp.sort((ids + 1) * mask)


def _hashed(tokens: Tokens) -> UInt32[Array, "rows 2"]:
    """64 bits of each row. Zeros for an empty one."""
    ids, mask = tokens.pack()
    # `RandomState` promises the same numbers in every release, and these hashes are stored.
    factors = np.random.RandomState(0).randint(2**32, size=(tokens.width, 2), dtype=np.uint32)
    return (((ids + 1) * mask).astype(jnp.uint32)[..., None] * factors).sum(1, jnp.uint32)


def question_hashes(encoder: Encoder, questions: Tokens) -> UInt32[Array, "rows 2"]:
    return _hashed(without_mark(questions, encoder.mark))


def _kept(table: Table, keep: Array) -> Table:
    return jax.tree.map(lambda x: jnp.where(keep.reshape(-1, *[1] * (x.ndim - 1)), x, 0), table)


@jax.jit
def remove(bank: Bank, gone: Bool[Array, "slots"]) -> Bank:
    """Clears some slots, and leaves every other as it is."""
    entries = _kept(bank.entries, ~gone[bank.entries.owners - 1])
    return bank._replace(slots=_kept(bank.slots, ~gone), entries=entries)


def _insert(table: Table, new: Table) -> tuple[Table, Int[Array, "new"], Bool[Array, ""]]:
    """Puts the used rows of `new` in the first empty ones. Gives their places, and if all fit."""
    size, used = len(table.used), new.used
    empty = jnp.flatnonzero(~table.used, size=len(used), fill_value=size)
    places = jnp.where(used, empty[used.cumsum() - 1], size).astype(jnp.int32)
    filled = jax.tree.map(lambda x, y: x.at[places].set(y.astype(x.dtype), mode="drop"), table, new)
    return filled, places, ~(used & (places == size)).any()


def add(bank: Bank, slots: Slots, entries: Entries) -> tuple[Bank, Bool[Array, ""]]:
    """Adds slots, each in place of any with its question, and says whether there was room."""
    asked_again = (bank.slots.question_hashes[:, None] == slots.question_hashes).all(-1).any(1)
    bank = remove(bank, asked_again)
    slots, places, slots_fit = _insert(bank.slots, slots)
    owners = jnp.where(entries.used, places[entries.owners - 1] + 1, 0)
    entries, _, entries_fit = _insert(bank.entries, entries._replace(owners=owners))
    return bank._replace(slots=slots, entries=entries), slots_fit & entries_fit


def grown(bank: Bank, pairs: int, tokens: int) -> Bank:
    """With room for so many more pairs and answer tokens. A bank that is traced counts as empty.

    Sizes go up by a factor of 4, so that few are ever compiled.
    """

    def with_room(table: Table, more: int) -> Table:
        size = old = len(table[0])
        needed = more + (0 if isinstance(used := table.used, jax.core.Tracer) else int(used.sum()))
        while size < needed:
            size *= _GROWTH

        def padded(x: Array) -> Array:
            return jnp.pad(x, [(0, size - old)] + [(0, 0)] * (x.ndim - 1))

        return table if size == old else jax.tree.map(padded, table)

    return bank._replace(
        slots=with_room(bank.slots, pairs), entries=with_room(bank.entries, tokens)
    )


def open_gate(model: Decoder, fast_weights: Bank | Delta, questions: Tokens | None) -> Delta:
    """Gives Δ as it applies to a batch of rows, from each row's question.

    Args:
        model: θ₀.
        fast_weights: Δ. Unless it is a bank of the gated rule, it is returned as it is.
        questions: each row's question with nothing around it, [rows, time]. The gate stays shut for
            an empty one and, with None, for all.

    Returns:
        The `fast_weights` for `logits` or `generate` on those rows.
    """
    if not isinstance(fast_weights, Bank):
        return fast_weights
    return {} if questions is None else _opened(model, fast_weights, questions)


@jax.jit
def _opened(model: Decoder, bank: Bank, questions: Tokens) -> OpenSlots:
    queries, bias = _score_terms(bank, questions, question_keys(model, bank.encoder, questions))
    return open_slots(bank, *nearest_keys(queries, bank.slots.keys, bias, NEAREST))


def _score_terms(
    bank: Bank, questions: Tokens, keys: Float[Array, "rows key"]
) -> tuple[Float[Array, "rows key"], Float[Array, "rows slots"]]:
    """A score is (1 − λ) q·key + λ overlap. An empty slot or question has a key of zeros."""
    shared = bank.overlap * overlaps(bank.encoder, questions, bank.slots.bags)
    real = bank.slots.used & (questions.length > 0)[:, None]
    return (1 - bank.overlap) * keys, jnp.where(real, shared, -1)


@jax.jit
def key_scores(
    bank: Bank, questions: Tokens, keys: Float[Array, "rows key"]
) -> Float[Array, "rows slots"]:
    """How near each slot is to each question, up to 1. It is −1 where either is empty."""
    queries, bias = _score_terms(bank, questions, keys)
    return jnp.where(bias == -1, -1, dot(queries, bank.slots.keys.T) + bias)


@jax.jit
def slot_scores(model: Decoder, bank: Bank, questions: Tokens) -> Float[Array, "rows slots"]:
    return key_scores(bank, questions, question_keys(model, bank.encoder, questions))


@jax.jit
def open_slots(
    bank: Bank, top: Float[Array, "rows NEAREST"], nearest: Int[Array, "rows NEAREST"]
) -> OpenSlots:
    """Gathers the tokens of the slots `nearest`, whose scores are `top`."""
    of_slots = gates(top, bank.threshold, bank.sharpness)
    of_entries = (of_slots[..., None] * (nearest[..., None] + 1 == bank.entries.owners)).sum(1)
    opened, places = jax.lax.top_k(of_entries, min(LONGEST_ANSWER, of_entries.shape[1]))
    keys, values, _ = take(bank.entries, places)
    centres = jnp.broadcast_to(bank.encoder.means[1], keys[:, 0].shape)
    return OpenSlots(keys, values, opened, of_slots.sum(1), top[:, 0], centres)
