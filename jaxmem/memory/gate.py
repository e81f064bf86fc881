"""The gate of a bank of slots: a question's key, its calibration, and which slots it opens.

A key joins three views of the question, which the model reads with nothing around it: its tokens'
embeddings, weighted towards rare ones; its mean state in the middle of the model; and its last
state there. Each is whitened against the ways in which wordings of one question differ.

A slot also has a sparse key: the tokens of its question and of the text around its source. It finds
a pair whose own question is vague, and tells rare names apart.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int

from jaxmem.batching import in_batches, run_if, take
from jaxmem.memory.calibration import moments, scatter, whitening
from jaxmem.memory.rows import Batch, Rows, WriteBatch, pack_rows
from jaxmem.models.decoder import Decoder
from jaxmem.models.forward import run_layers
from jaxmem.models.slots import unit
from jaxmem.tokens import Tokens, join

VIEW_SHARES = (0.25, 0.5, 0.25)  # of a cosine
NEAREST = 4  # no more slots than this open
_RARE = 0.003  # a token in this share of all questions has half the weight of an unseen one
_PRIOR = (
    32  # imagined slots of ordinary questions, so that a small bank knows which tokens are rare
)
_LINE = 128  # tokens that go through the model at once
_BATCH = 100  # questions that are packed together, at a cost that grows with their square


class Encoder(NamedTuple):
    """The calibration of the question's key."""

    token_weights: Float[Array, "vocab"]
    mark: Float[Array, ""]
    """The id of the token that ends most questions."""
    means: Float[Array, "views width"]
    whitenings: Float[Array, "views width width"]


def without_mark(questions: Tokens, mark: Array) -> Tokens:
    """So that a question is the same with its question mark and without."""
    last = questions.mask.cumsum(-1) == questions.length[:, None]
    closes = last & (questions.ids == mark.astype(jnp.int32)) & (questions.length[:, None] > 1)
    return Tokens(questions.ids, questions.mask & ~closes)


@jax.jit
def question_views(
    model: Decoder, questions: Tokens, token_weights: Array, mark: Array
) -> Float[Array, "rows views width"]:
    """The question goes between two marks: a model's first state is unlike all others."""
    rows, marks = len(questions.ids), Tokens(mark.astype(jnp.int32)[None], jnp.ones(1, bool))
    words = without_mark(questions, mark)
    text = join(marks, words, marks).where(words.length > 0).pack()
    size = min(max(_LINE, text.width), text.ids.size)
    everything = Rows(text, text.mask, jnp.arange(rows), jnp.ones(rows))
    lines = pack_rows(WriteBatch(Tokens.empty(0), everything, text.width), size, size)

    def pooled(line: Batch) -> Array:
        assert line.segments is not None
        (ids, mask), [row] = line.tokens, line.segments
        embedded = model.embed(ids)
        [middle] = run_layers(
            model, model.lower_half(), embedded, mask, {}, segments=line.segments
        ).hidden
        owner = jnp.where(mask[0], row, -1)
        inner = mask[0] & (jnp.diff(owner, prepend=-1) == 0)
        last = mask[0] & (jnp.diff(owner, append=-1) != 0)
        weights = jnp.stack([(inner & ~last) * token_weights[ids[0]], inner, last], 1)
        totals = jax.ops.segment_sum(weights, row, rows)[row]
        states = jnp.stack([embedded[0], unit(middle), unit(middle)], 1)
        return states * (weights / jnp.where(totals > 0, totals, 1))[..., None]

    def add(sums: Array, line: Batch) -> tuple[Array, None]:
        assert line.segments is not None
        parts = run_if(line.tokens.mask.any(), pooled, line)
        return sums.at[line.segments[0]].add(parts.astype(sums.dtype)), None

    zeros = jnp.zeros((rows, len(VIEW_SHARES), model.config.width), token_weights.dtype)
    return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, lines)[0]


def keys_of_views(
    encoder: Encoder, views: Float[Array, "rows views d"]
) -> Float[Array, "rows key"]:
    """Of length 1, so that a product of two is the weighted mean of the views' cosines."""
    centred = views - encoder.means
    white = jnp.einsum("rvd,vde->rve", centred, encoder.whitenings, precision="highest")
    shares = jnp.sqrt(jnp.array(VIEW_SHARES, white.dtype))[:, None]
    return rearrange(unit(white) * shares, "r v e -> r (v e)")


def question_keys(model: Decoder, encoder: Encoder, questions: Tokens) -> Float[Array, "rows key"]:
    """Zeros for an empty question."""
    views = question_views(model, questions, encoder.token_weights, encoder.mark)
    return keys_of_views(encoder, views) * (questions.length > 0)[:, None]


def fit_encoder(
    model: Decoder,
    questions: Tokens,
    groups: Int[Array, "rows"],
    rewording: float,
    damping: float,
    dtype: jnp.dtype,
) -> Encoder:
    """Whitens C + γ S: C is the views' covariance, and S that within `groups` of wordings."""
    with jax.ensure_compile_time_eval():  # so that `jax.eval_shape` can calibrate
        rows = questions.to_lists()
        counts = np.bincount([t for row in rows for t in set(row)], None, model.config.vocab_size)
        weights = jnp.asarray(_RARE / (_RARE + counts / len(rows)), dtype)
        mark = jnp.asarray(np.bincount([row[-1] for row in rows]).argmax(), dtype)
        questions = Tokens.batch(rows)
    batches = in_batches(questions, _BATCH)
    views = [
        question_views(model, take(batches, n), weights, mark) for n in range(len(batches.ids))
    ]
    fitted = _whitened(jnp.concatenate(views)[: len(rows)], groups, rewording, damping)
    return Encoder(weights, mark, *fitted)


@jax.jit
def _whitened(views: Array, groups: Array, rewording: float, damping: float) -> tuple[Array, Array]:
    def fit(view: Float[Array, "rows width"]) -> tuple[Array, Array]:
        mean, covariance = moments(view, jnp.ones(len(view), view.dtype))
        return mean, whitening(covariance + rewording * scatter(view, groups), damping)

    return jax.lax.map(fit, rearrange(views, "rows views d -> views rows d"))


def overlaps(
    encoder: Encoder, questions: Tokens, bags: Int[Array, "slots size"]
) -> Float[Array, "rows slots"]:
    """The share of a question's tokens that are in each bag, by their inverse frequency in bags."""
    count = bags.any(1).sum()

    def of(question: Tokens) -> Float[Array, "slots"]:
        found = (question.ids[:, None, None] + 1 == bags).any(-1)
        usual = _RARE / encoder.token_weights[question.ids] - _RARE
        frequencies = (found.sum(1) + _PRIOR * usual + 0.5) / (count + _PRIOR + 1)
        weights = -jnp.log(frequencies) * question.mask
        return (weights[:, None] * found).sum(0) / jnp.maximum(weights.sum(), 1e-6)

    return jax.lax.map(of, without_mark(questions, encoder.mark))


def gates(
    top: Float[Array, "rows NEAREST"], threshold: Array, sharpness: Array
) -> Float[Array, "rows NEAREST"]:
    """gᵢ = wᵢ / (1 + Σ w), where wᵢ = exp(β max(sᵢ − θ, 0)) − 1 for the best scores, largest first.

    It is a softmax with an entry for "no slot", made exactly 0 at the threshold and below.
    """
    excess = sharpness * jax.nn.relu(top - threshold)
    largest = jax.lax.stop_gradient(excess[:, :1])
    none = jnp.exp(-largest)
    weights = jnp.where(excess > 0, jnp.exp(excess - largest) - none, 0)
    return weights / (none + weights.sum(1, keepdims=True))
