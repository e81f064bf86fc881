"""The copy constraint: an answer is whole words of the prompt, and a number is one word."""

import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmem.models.tokenizer import Tokenizer
from jaxmem.sampling.constraints import spelled_like
from jaxmem.tokens import Tokens

_UNSPACED_SCRIPTS = "\u0e00"  # from Thai on, a word may start at any token
_JOINERS = "-–./:,@_+#!&"
_OPENERS = tuple('([="“*`\n')
Vocabulary = Bool[Array, "vocab"]


class WordBounds(NamedTuple):
    """The kinds of token that tell where a word starts and ends."""

    blank: Vocabulary
    starts_word: Vocabulary
    inside_word: Vocabulary
    joiner: Vocabulary
    """Punctuation that is part of a word if letters or digits follow, as in EL-558 and 1,370."""
    opens: Vocabulary
    """Brackets, line breaks and the like, after which a word starts without a space."""
    starts_number: Vocabulary
    ends_number: Vocabulary
    trimmed: Int[Array, "vocab"]
    """What is copied for each token: `%` for `%,`, and for most the token itself."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int) -> "WordBounds":
        spelled = partial(spelled_like, tokenizer, vocab_size)
        trimmed = np.arange(vocab_size, dtype=np.int32)
        for token, text in tokenizer.spellings.items():
            if found := re.fullmatch(r"([%)])[,.;:]+", text):
                trimmed[token] = tokenizer.encode(found[1])[0]
        joined = re.compile(f"[{_JOINERS}]*[^\\W_]")
        return cls(
            blank=spelled(str.isspace),
            starts_word=spelled(lambda s: s.startswith(" ") or s >= _UNSPACED_SCRIPTS),
            inside_word=spelled(
                lambda s: joined.match(s) and s.lstrip(_JOINERS) < _UNSPACED_SCRIPTS
            ),
            joiner=spelled(lambda s: s and not s.strip(_JOINERS)),
            opens=spelled(lambda s: s.endswith(_OPENERS)),
            starts_number=spelled(lambda s: s.removeprefix(" ")[:1].isdecimal()),
            ends_number=spelled(lambda s: s[-1:].isdecimal()),
            trimmed=jnp.asarray(trimmed),
        )


class Copying(NamedTuple):
    """The state of the constraint: which spans of the prompt the answer can still match."""

    ids: Int[Array, "time"]
    copyable: Bool[Array, "time"]
    starts: Bool[Array, "time"]
    """A word starts with this token, and no earlier answer did."""
    opens: Bool[Array, "time"]
    """The same, for a word that starts after it. The answer has a space in its place."""
    to_end: Int[Array, "time"]
    """The tokens from here to the end of the word, this one included."""
    matches: Bool[Array, "time"]
    """The answer so far is the text up to and including this token."""

    @classmethod
    def start(cls, bounds: WordBounds, text: Vocabulary, prompt: Tokens, limit: int) -> "Copying":
        """Only tokens of `text` can be copied, and only words of up to `limit` tokens."""
        # The padding at the end keeps a match from rolling over to the start.
        ids, mask = (jnp.pad(x, (0, 2)) for x in prompt.pack())
        copyable, places = mask & text[ids], jnp.arange(len(ids))

        def ahead(kind: Vocabulary, by: int = 1) -> Bool[Array, "time"]:
            return jnp.roll(copyable & kind[ids], -by)

        blank, inside = bounds.blank[ids], ahead(bounds.inside_word)
        joined = ahead(bounds.joiner) & ahead(bounds.inside_word, 2)
        group = ahead(bounds.starts_number) | ahead(bounds.blank) & ahead(bounds.starts_number, 2)
        continued = inside | joined | bounds.ends_number[ids] & group
        opens = mask & bounds.opens[ids] & inside
        ends = copyable & ~blank & ~continued
        to_end = (
            jax.lax.cummin(jnp.where(ends, places, len(ids) + limit), reverse=True) - places + 1
        )
        starts = copyable & bounds.starts_word[ids] & (~blank | inside) & ~jnp.roll(continued, 1)
        fits = to_end <= limit
        copied = bounds.trimmed[ids]
        return cls(copied, copyable, starts & fits, opens & fits, to_end, jnp.zeros_like(mask))

    def candidates(self, length: Int[Array, ""], limit: int) -> Bool[Array, "time"]:
        """The places whose token may come after `length` tokens. No word is cut by the limit."""
        following = jnp.roll(self.matches, 1) & self.copyable & (length + self.to_end <= limit)
        return jnp.where(length == 0, self.starts, following)

    @property
    def at_word_end(self) -> Bool[Array, ""]:
        return (self.matches & (self.to_end == 1)).any()

    @property
    def exhausted(self) -> Bool[Array, ""]:
        return ~(self.starts | self.opens).any()
