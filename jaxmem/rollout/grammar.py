"""The pair format as a constraint on tokens, so that extraction needs no parser and cannot fail.

    - Tallinn|Where does Noor live?⏎- a glassblower|What is Noor's job?<stop>

The answer comes first, and is copied from the prompt. A small model can point at a fact and then
ask about it; if it asks first, it often asks what the text does not say. The dash keeps
the space before a number from joining the line break in one token, which no answer could start in.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxmem.errors import require
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.sampling.constraints import token_set
from jaxmem.tokens import Tokens

DASH, ANSWER, QUESTION, BETWEEN = range(4)
_UNSPACED_SCRIPTS = "\u0e00"  # from Thai on, a word may start at any token


class Copying(NamedTuple):
    """The state of the copy constraint: which spans of the prompt the answer can still match."""

    ids: Int[Array, "time"]
    copyable: Bool[Array, "time"]
    starts: Bool[Array, "time"]
    """A word starts here, and no earlier answer did."""
    ends: Bool[Array, "time"]
    """A word ends here."""
    matches: Bool[Array, "time"]
    """The answer so far is the text up to and including this token."""

    def candidates(self, length: Int[Array, ""]) -> Bool[Array, "time"]:
        return jnp.where(length == 0, self.starts, jnp.roll(self.matches, 1) & self.copyable)


class GrammarState(NamedTuple):
    """The position of the next token in the pair format."""

    pair: Int[Array, ""]
    part: Int[Array, ""]
    length: Int[Array, ""]
    """Tokens so far in this answer or question."""
    stopped: Bool[Array, ""]
    copying: Copying


class PairGrammar(struct.PyTreeNode):
    """The pair format's constraint: vocabulary masks, five single tokens, and length limits."""

    text: Array
    """Ordinary tokens without a line break or a bar."""
    spaced: Array
    blank: Array
    starts_word: Array
    inside_word: Array
    opens: Array
    """Brackets and the like, after which a word starts without a space."""
    has_mark: Array
    closes_question: Array
    closes_line: Array
    """Some tokenizers have one token for a question mark and its line break."""
    stops: Array
    space: Int[Array, ""]
    dash: Int[Array, ""]
    bar: Int[Array, ""]
    mark: Int[Array, ""]
    newline: Int[Array, ""]
    pairs: int = struct.field(pytree_node=False)
    question_tokens: int = struct.field(pytree_node=False)
    answer_tokens: int = struct.field(pytree_node=False)

    def start(self, prompt: Tokens) -> GrammarState:
        # The padding at the end keeps a match from rolling over to the start.
        ids, mask = (jnp.pad(x, (0, 1)) for x in prompt.pack())
        ids = jnp.where(self.opens[ids], self.space, ids)
        copyable, blank = mask & self.text[ids], self.blank[ids]
        continued = jnp.roll(copyable & self.inside_word[ids], -1)
        starts = copyable & self.starts_word[ids] & (~blank | continued)
        copying = Copying(ids, copyable, starts, ~blank & ~continued, jnp.zeros_like(mask))
        return GrammarState(jnp.int32(0), jnp.int32(DASH), jnp.int32(0), jnp.array(False), copying)

    def allowed(self, at: GrammarState) -> Bool[Array, "vocab"]:
        def only(token: Array) -> Array:
            return jnp.arange(len(self.text)) == token

        copying = at.copying
        candidates = copying.candidates(at.length) & (at.length < self.answer_tokens)
        copies = jnp.zeros_like(self.text).at[copying.ids].max(candidates)
        may_close = (copying.matches & copying.ends).any() | ~candidates.any()
        answer = copies | only(self.bar) & may_close

        # A question starts with no space and an answer with one, as when the question is asked.
        words = self.text & ~self.has_mark
        question = jnp.select(
            [at.length == 0, at.length == self.question_tokens - 1],
            [words & ~self.spaced & ~self.blank, only(self.mark)],
            words | self.closes_question | self.closes_line,
        )
        dash = only(self.dash) & copying.starts.any() | self.stops
        return jax.lax.select_n(at.part, dash, answer, question, only(self.newline) | self.stops)

    def advance(self, at: GrammarState, token: Int[Array, ""]) -> GrammarState:
        answered = (at.part == ANSWER) & (token == self.bar)
        next_pair = (at.part == BETWEEN) | self.closes_line[token]
        asked = (at.part == QUESTION) & self.closes_question[token]
        part = jnp.where(next_pair, DASH, at.part + ((at.part == DASH) | answered | asked))

        old = at.copying
        copying = old._replace(
            starts=old.starts & ~(answered & jnp.roll(old.matches, 1 - at.length)),
            matches=old.candidates(at.length) & (old.ids == token) & (at.part == ANSWER),
        )
        length = jnp.where(part == at.part, at.length + 1, 0)
        return GrammarState(
            at.pair + next_pair, part, length, at.stopped | self.stops[token], copying
        )

    def finished(self, at: GrammarState) -> Bool[Array, ""]:
        return at.stopped | (at.pair + (at.part == BETWEEN) >= self.pairs)

    def parse(self, tokens: Tokens) -> tuple[Tokens, Tokens]:
        """One row that followed the grammar, as questions and answers of shape [pairs, width].

        A pair that the row ends in the middle of is left empty.
        """
        first = self.start(Tokens.empty(0))
        _, at = jax.lax.scan(lambda at, t: (self.advance(at, t), at), first, tokens.ids)
        ids = jnp.where(self.closes_line[tokens.ids], self.mark, tokens.ids)
        content = tokens.mask & self.text[ids] & (at.pair == jnp.arange(self.pairs)[:, None])
        question, answer = content & (at.part == QUESTION), content & (at.part == ANSWER)
        whole = (question & self.closes_question[ids]).any(1)
        ids = jnp.broadcast_to(ids, content.shape)
        return (
            Tokens(ids, question).where(whole).pack(self.question_tokens),
            Tokens(ids, answer).where(whole).pack(self.answer_tokens),
        )


def pair_grammar(
    tokenizer: Tokenizer, vocab_size: int, *, pairs: int, question_tokens: int, answer_tokens: int
) -> PairGrammar:
    def spelled(test: Callable[[str], object]) -> Array:
        return token_set((t for t, text in tokenizer.spellings.items() if test(text)), vocab_size)

    def single(character: str) -> Array:
        ids = tokenizer.encode(character)
        require(
            len(ids) == 1 and tokenizer.spellings.get(ids[0]) == character,
            f"Extraction needs a tokenizer with a token for {character!r}.",
        )
        return jnp.int32(ids[0])

    text = spelled(lambda s: s and not set(s) & set("\n\r|"))
    return PairGrammar(
        text=text,
        spaced=spelled(lambda s: s.startswith(" ")),
        blank=spelled(str.isspace),
        starts_word=spelled(lambda s: s.startswith(" ") or s >= _UNSPACED_SCRIPTS),
        inside_word=spelled(lambda s: s[:1].isalnum() and s < _UNSPACED_SCRIPTS),
        opens=spelled(lambda s: s in ("[", " [", " (", ' "', " “")),
        has_mark=spelled(lambda s: "?" in s or "？" in s),
        closes_question=text & spelled(lambda s: s.endswith(("?", "？", '?"'))),
        closes_line=spelled(lambda s: s in ("?\n", "？\n")),
        stops=token_set(tokenizer.stop_tokens, vocab_size),
        space=single(" "),
        dash=single("-"),
        bar=single("|"),
        mark=single("?"),
        newline=single("\n"),
        pairs=pairs,
        question_tokens=question_tokens,
        answer_tokens=answer_tokens,
    )
