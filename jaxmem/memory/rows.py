"""Question-answer pairs, and the training rows that are assembled from them on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxmem.batching import bucket, take
from jaxmem.errors import require
from jaxmem.models.template import Template
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.tokens import Tokens, join

CONTEXT = 128  # tokens


class Pairs(NamedTuple):
    """Tokenised pairs. A question starts without a space and an answer with one."""

    questions: Tokens
    answers: Tokens
    sources: Int[Array, "*pairs"]
    """The number of the span that each pair came from."""
    contexts: Tokens | None = None
    """The last `CONTEXT` tokens of the text, up to the end of each pair's span."""

    @property
    def real(self) -> Bool[Array, "*pairs"]:
        return self.questions.mask.any(-1) & self.answers.mask.any(-1)

    def where(self, keep: Bool[Array, "*pairs"]) -> "Pairs":
        return self._replace(questions=self.questions.where(keep), answers=self.answers.where(keep))


class Rows(NamedTuple):
    """Sequences to learn from. Real tokens come first in a row; an empty row is padding."""

    tokens: Tokens
    targets: Bool[Array, "rows time"]
    """The tokens to learn: the answer, and the token that ends it."""
    sources: Int[Array, "rows"]
    weights: Float[Array, "rows"]
    """Each multiplies its row's loss."""
    asking: Bool[Array, "rows time"] | None = None
    """The question's own tokens, without the prompt's. None stands for all but the targets."""
    contexts: Tokens | None = None
    """As in `Pairs`. The model does not read them."""

    @property
    def questions(self) -> Tokens:
        asking = ~self.targets if self.asking is None else self.asking
        return Tokens(self.tokens.ids, self.tokens.mask & asking)

    @property
    def real(self) -> Bool[Array, "rows"]:
        return (self.targets & self.tokens.mask).any(-1)

    def where(self, keep: Bool[Array, "rows"]) -> "Rows":
        return self._replace(tokens=self.tokens.where(keep), targets=self.targets & keep[:, None])

    def real_first(self) -> "Rows":
        return take(self.where(self.real), jnp.argsort(~self.real, stable=True))


class WriteBatch(struct.PyTreeNode):
    """The training rows of one write, with their shared prefix."""

    prefix: Tokens
    """Comes before every row."""
    rows: Rows
    longest_answer: int = struct.field(pytree_node=False)
    """No row has more targets than this."""

    def weighted(self, weights: Float[ArrayLike, "rows"]) -> "WriteBatch":
        chex.assert_shape(weights := jnp.asarray(weights), self.rows.weights.shape)
        return self.replace(rows=self.rows._replace(weights=weights))


def encode_pairs(
    tokenizer: Tokenizer,
    pairs: Sequence[tuple[str, str]],
    spaced: bool = True,
    least: tuple[int, int] = (16, 16),
) -> Pairs:
    """(question, answer) strings as tokens.

    Args:
        spaced: start each answer with a space, as extraction does. A chat's reply has none.
        least: the smallest widths of the questions and of the answers.
    """
    for number, (question, answer) in enumerate(pairs, 1):
        require(bool(question.strip() and answer.strip()), f"Pair {number} has an empty half.")

    def padded(texts: list[str], width: int) -> Tokens:
        rows = [tokenizer.encode(text) for text in texts]
        return Tokens.batch(rows, bucket(max(map(len, rows), default=0), width))

    questions = padded([question.strip() for question, _ in pairs], least[0])
    answers = padded([" " * spaced + answer.strip() for _, answer in pairs], least[1])
    return Pairs(questions, answers, jnp.asarray(np.arange(len(pairs))))


def make_lesson(template: Template, end: Tokens, pairs: Pairs) -> WriteBatch:
    """Each row is its question exactly as it will be asked, then the answer, then `end`."""
    asked = template.fill(question=pairs.questions)
    tokens = join(asked, pairs.answers, end).pack()
    targets = tokens.mask & (jnp.arange(tokens.width) >= asked.length[:, None])
    places = jnp.arange(tokens.width) - template.tokens_before("question")
    asking = (places >= 0) & (places < pairs.questions.length[:, None])
    rows = Rows(tokens, targets, pairs.sources, jnp.ones(len(targets)), asking, pairs.contexts)
    return WriteBatch(template.head, rows.where(pairs.real), pairs.answers.width + end.width)


def text_lesson(prefix: Tokens, text: Tokens, width: int = 65) -> WriteBatch:
    """Plain next-token prediction, in rows that overlap by the one token that is not a target."""
    rows = -(-text.width // (width - 1))
    places = jnp.arange(rows)[:, None] * (width - 1) + jnp.arange(width)
    tokens = Tokens(text.pack().ids[jnp.minimum(places, text.width - 1)], places < text.length)
    targets = tokens.mask & (jnp.arange(width) > 0)
    return WriteBatch(prefix, Rows(tokens, targets, jnp.arange(rows), jnp.ones(rows)), width - 1)


def same_rows(tokens: Tokens) -> Bool[Array, "rows rows"]:
    """Which rows hold the same tokens, padding aside."""
    packed = tokens.pack()
    ids = jnp.where(packed.mask, packed.ids, -1)
    return (ids[:, None] == ids).all(-1)


def newest_answers(rows: Rows) -> Rows:
    """Of the rows that ask the same question, keeps the last."""
    asked = Tokens(rows.tokens.ids, rows.tokens.mask & ~rows.targets)
    return rows.where(~jnp.triu(same_rows(asked) & rows.real, 1).any(1))


class Batch(NamedTuple):
    """Rows as the decoder reads them, with the positions at which a loss is taken."""

    tokens: Tokens
    segments: Int[Array, "rows time"] | None
    places: Int[Array, "targets"]
    """Where each target is predicted, counted through the flattened rows."""
    targets: Tokens
    rows: Int[Array, "targets"]
    """The row that each target is from."""
    weights: Float[Array, "targets"]

    @property
    def opens_answer(self) -> Bool[Array, "targets"]:
        return self.targets.mask & (jnp.diff(self.rows, prepend=-1) != 0)

    def mean(self, losses: Float[Array, "targets"]) -> Float[Array, ""]:
        """The weighted sum over the number of targets, so that a weight of 1 changes nothing."""
        total = (losses * self.weights).sum(where=self.targets.mask).astype(losses.dtype)
        return total / jnp.maximum(self.targets.length, 1)


def as_batch(rows: Rows, max_targets: int, segments: Array | None = None) -> Batch:
    """With `segments`, `rows.weights` belongs to the rows that were packed."""
    is_target = (rows.targets & rows.tokens.mask).reshape(-1)
    places = Tokens(jnp.arange(is_target.size), is_target).pack(max_targets)
    targets = Tokens(rows.tokens.ids.reshape(-1)[places.ids], places.mask)
    row = places.ids // rows.tokens.width if segments is None else segments.reshape(-1)[places.ids]
    before = jnp.maximum(places.ids - 1, 0)
    return Batch(rows.tokens, segments, before, targets, row, rows.weights[row])


def pack_rows(lesson: WriteBatch, max_tokens: int, max_targets: int) -> Batch:
    """Lays the rows end to end, in order, in as few batches of one line as the limits allow.

    Most rows are far shorter than the longest, so this halves the work of a padded batch. Each
    row must fit both limits. The result has a leading axis of batches, the unused ones last.
    """
    rows = lesson.rows.where(lesson.rows.real)
    count, width = rows.targets.shape
    limits = jnp.array([max_tokens, max_targets])

    def place(carry: tuple[Array, Array], size: Array) -> tuple[tuple[Array, Array], Array]:
        batch, used = carry
        overflows = (used + size > limits).any()
        batch += overflows
        return (batch, jnp.where(overflows, 0, used) + size), batch

    sizes = jnp.stack([rows.tokens.length, rows.targets.sum(1, dtype=jnp.int32)], 1)
    _, batch_of_row = jax.lax.scan(place, (jnp.int32(0), jnp.zeros(2, jnp.int32)), sizes)

    def line(batch: Array) -> Batch:
        mine = rows.tokens.where(batch_of_row == batch).flatten()
        picked = take(Tokens(jnp.arange(count * width), mine.mask).pack(max_tokens), None)
        tokens = Tokens(mine.ids[picked.ids], picked.mask)
        joined = rows._replace(tokens=tokens, targets=rows.targets.reshape(-1)[picked.ids])
        return as_batch(joined, max_targets, picked.ids // width)

    fewest_rows = min(max_tokens // width, max_targets // lesson.longest_answer)
    return jax.lax.map(line, jnp.arange(-(-count // fewest_rows)))
