"""Extraction: the agent turns spans of its context into question-answer pairs."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmem.batching import map_batches, take
from jaxmem.envs.base import Spans
from jaxmem.errors import require, require_positive
from jaxmem.memory.rows import Pairs, same_rows
from jaxmem.models.adapter import Factors, with_factors
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Delta
from jaxmem.models.template import Template
from jaxmem.rollout.grammar import PairGrammar
from jaxmem.sampling.decode import Generation, generate, prefill
from jaxmem.sampling.sampler import GREEDY, Sampler
from jaxmem.settings import AUTO, Location
from jaxmem.tokens import Tokens, join


@dataclass(frozen=True)
class Extraction:
    """The settings of extraction."""

    pairs: int = 6
    """The most pairs from one span."""
    tokens: int = 112
    """The most that they take together. A pair that is cut off is dropped."""
    question_tokens: int = 24
    answer_tokens: int = 24
    """At these limits the decoder must close the question, or the answer after a whole word."""
    adapter: Location = AUTO
    """A LoRA for extraction, from `jaxmem train`. `auto` is the bundled one, where it applies."""
    batch: int = 32
    """Spans that are decoded together."""
    sampler: Sampler = GREEDY
    question_aware: bool = False
    """Show the task question, as the paper does. Then each question is its own episode."""
    under_fast_weights: bool = False
    """Sample from θ₀+Δ, as the paper does, and not from θ₀."""
    earlier_tokens: int = 0
    """Show the newest pairs of earlier steps, up to this many tokens."""

    def __post_init__(self) -> None:
        require_positive(self, "pairs", "tokens", "batch")
        require(self.earlier_tokens >= 0, "earlier_tokens must be 0 or more.")
        shortest = min(self.question_tokens, self.answer_tokens)
        require(shortest >= 2, "question_tokens and answer_tokens must be 2 or more.")

    @property
    def independent(self) -> bool:
        """Whether a span's pairs depend on that span alone, so that agents can share them."""
        return not (self.question_aware or self.under_fast_weights or self.earlier_tokens)


class Extractor(NamedTuple):
    """The compiled prompt and the grammar of extraction, with any LoRA that was trained for it."""

    template: Template
    grammar: PairGrammar
    adapter: Factors
    stamp: Bool[Array, "3 vocab"]
    """The tokens that open a span's date, that close it, and that end a line."""

    def undated(self, spans: Tokens) -> Tokens:
        """Without their first line, if it is a date: when a thing was said is not when it was."""
        opens, closes, breaks = self.stamp[:, spans.ids] & spans.mask
        first_line = (breaks.cumsum(-1) - breaks) == 0
        closed = (first_line & breaks & (closes | jnp.roll(closes, 1, -1))).any(-1)
        return Tokens(spans.ids, spans.mask & ~(first_line & (opens[:, 0] & closed)[:, None]))


class Action(NamedTuple):
    """What the model was shown after its template's head, and what it then sampled."""

    prompts: Tokens
    generation: Generation


def extract(
    settings: Extraction,
    extractor: Extractor,
    model: Decoder,
    fast_weights: Delta,
    spans: Spans,
    *,
    task: Tokens,
    earlier: Tokens,
    key: Array,
) -> tuple[Pairs, Action]:
    """Pairs of shape [spans, settings.pairs]. A span's number seeds its sample."""
    template, grammar = extractor.template, extractor.grammar
    model = with_factors(model, extractor.adapter)
    delta = fast_weights if settings.under_fast_weights else {}
    decode = partial(
        generate,
        model,
        max_tokens=settings.tokens,
        constraint=grammar,
        sampler=settings.sampler,
        fast_weights=delta,
        prefix=prefill(model, template.head, delta),
    )

    def decode_batch(batch: tuple[Tokens, Array]) -> Generation:
        prompts, numbers = batch
        return decode(prompts, jax.vmap(partial(jax.random.fold_in, key))(numbers))

    shown = task if settings.question_aware else None
    text = extractor.undated(spans.tokens)
    prompts = template.fill(task=shown, earlier=earlier, span=text).where(spans.real)
    # A batch runs until its last row ends, so spans of like length go together.
    order = jnp.argsort(-prompts.length)
    rows = take((prompts, spans.numbers), order)
    generation = map_batches(decode_batch, rows, spans.real[order], settings.batch)
    generation = take(generation, jnp.argsort(order))
    questions, answers = jax.vmap(grammar.parse)(generation.tokens)
    pairs = Pairs(questions, answers, jnp.repeat(spans.numbers[:, None], grammar.pairs, 1))
    # A small model that runs out of facts asks again, and its first answer is its best.
    repeated = jnp.tril(jax.vmap(same_rows)(questions), -1).any(-1)
    return pairs.where(~repeated), Action(prompts, generation)


def with_newest(earlier: Tokens, pairs: Pairs, grammar: PairGrammar) -> Tokens:
    """Adds pairs to the text memory, a line each, and keeps the newest whole lines that fit."""
    newline = Tokens(grammar.newline[None], jnp.ones(1, bool))
    text = join(earlier, join(pairs.questions, pairs.answers, newline).where(pairs.real).flatten())
    # A line is kept if it and all later ones fit, so cut at the first line start that does.
    from_here = text.length - text.mask.cumsum() + text.mask
    ends_line = text.mask & (text.ids == grammar.newline)
    starts = jnp.where(ends_line, from_here - 1, 0)
    kept = jnp.append(starts, text.length)
    kept = jnp.where(kept <= earlier.width, kept, 0).max()
    return Tokens(text.ids, text.mask & (from_here <= kept)).pack(earlier.width)
