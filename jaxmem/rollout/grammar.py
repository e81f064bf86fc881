"""The pair format as a constraint on tokens, so that extraction needs no parser and cannot fail.

    Where does Noor live? Tallinn⏎What is Noor's job? glassblower<stop>

A question runs to its question mark, and an answer to a line break (more) or a stop token.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxmem.errors import require
from jaxmem.sampling.constraints import token_set
from jaxmem.text.tokenizer import Tokenizer
from jaxmem.tokens import Tokens


class Place(NamedTuple):
    """Where the next token goes."""

    pair: Int[Array, ""]
    in_answer: Bool[Array, ""]
    length: Int[Array, ""]
    """Tokens so far in this question or answer."""
    blank: Bool[Array, ""]
    """They are all white space."""
    stopped: Bool[Array, ""]


class PairGrammar(struct.PyTreeNode):
    """Sets of tokens, each a mask over the vocabulary, and the limits of the format."""

    text: Array
    """Ordinary tokens without a line break."""
    spaced: Array
    blank: Array
    has_mark: Array
    closes_question: Array
    breaks_line: Array
    stops: Array
    mark: Array
    """The plain question mark, which is forced at the length limit; likewise the next two."""
    newline: Array
    end: Array
    pairs: int = struct.field(pytree_node=False)
    question_tokens: int = struct.field(pytree_node=False)
    answer_tokens: int = struct.field(pytree_node=False)

    @property
    def max_tokens(self) -> int:
        return self.pairs * (self.question_tokens + self.answer_tokens + 1)

    def start(self) -> Place:
        zero = jnp.int32(0)
        return Place(zero, jnp.array(False), zero, jnp.array(True), jnp.array(False))

    def allowed(self, at: Place) -> Bool[Array, "vocab"]:
        # A question starts with no space and an answer with one, as when the question is asked.
        words = self.text & ~self.has_mark
        question = jnp.select(
            [at.length == 0, at.length == self.question_tokens - 1],
            [words & ~self.spaced & ~self.blank | self.stops, self.mark],
            words | self.closes_question,
        )
        last = at.pair == self.pairs - 1
        answer = jnp.select(
            [at.length == 0, at.blank, at.length == self.answer_tokens],
            [
                self.text & self.spaced,
                self.text & ~self.blank,
                jnp.where(last, self.end, self.newline),
            ],
            self.text | self.breaks_line | self.stops,
        )
        return jnp.where(at.in_answer, answer, question)

    def advance(self, at: Place, token: Int[Array, ""]) -> Place:
        next_pair = at.in_answer & self.breaks_line[token]
        switch = next_pair | ~at.in_answer & self.closes_question[token]
        return Place(
            pair=at.pair + next_pair,
            in_answer=at.in_answer ^ switch,
            length=jnp.where(switch, 0, at.length + 1),
            blank=switch | at.blank & self.blank[token],
            stopped=at.stopped | self.stops[token],
        )

    def finished(self, at: Place) -> Bool[Array, ""]:
        return at.stopped | (at.pair >= self.pairs)

    def parse(self, tokens: Tokens) -> tuple[Tokens, Tokens]:
        """One row that followed the grammar, as questions and answers of shape [pairs, width]."""
        _, at = jax.lax.scan(lambda at, t: (self.advance(at, t), at), self.start(), tokens.ids)
        content = tokens.mask & self.text[tokens.ids] & (at.pair == jnp.arange(self.pairs)[:, None])
        ids = jnp.broadcast_to(tokens.ids, content.shape)
        return (
            Tokens(ids, content & ~at.in_answer).pack(self.question_tokens),
            Tokens(ids, content & at.in_answer).pack(self.answer_tokens),
        )


def pair_grammar(
    tokenizer: Tokenizer, vocab_size: int, *, pairs: int, question_tokens: int, answer_tokens: int
) -> PairGrammar:
    def spelled(test: Callable[[str], object]) -> Array:
        return token_set((t for t, text in tokenizer.spellings.items() if test(text)), vocab_size)

    def only(character: str) -> Array:
        ids = tokenizer.encode(character)
        require(
            len(ids) == 1 and tokenizer.spellings.get(ids[0], "").strip(" ") == character,
            f"Extraction needs a tokenizer with a token for {character!r}.",
        )
        return token_set(ids, vocab_size)

    text = spelled(lambda s: s and "\n" not in s and "\r" not in s)
    return PairGrammar(
        text=text,
        spaced=spelled(lambda s: s.startswith(" ")),
        blank=spelled(str.isspace),
        has_mark=spelled(lambda s: "?" in s or "？" in s),
        closes_question=text & spelled(lambda s: s.endswith(("?", "？", '?"'))),
        breaks_line=spelled(lambda s: "\n" in s),
        stops=token_set(tokenizer.stop_tokens, vocab_size),
        mark=only("?"),
        newline=only("\n"),
        end=token_set([tokenizer.end_of_turn], vocab_size),
        pairs=pairs,
        question_tokens=question_tokens,
        answer_tokens=answer_tokens,
    )
