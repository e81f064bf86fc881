"""The pair format as a constraint on tokens, so that extraction needs no parser and cannot fail.

    - Tallinn|Where does Noor live?⏎- a glassblower|What is Noor's job?<stop>

The answer comes first, and is copied from the prompt. A small model can point at a fact and then
ask about it; if it asks first, it often asks what the text does not say. The dash keeps
the space before a number from joining the line break in one token, which no answer could start in.
"""

import re
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxmem.errors import require
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.copying import Copying, WordBounds
from jaxmem.sampling.constraints import spelled_like, token_set
from jaxmem.tokens import Tokens

DASH, ANSWER, QUESTION, BETWEEN = range(4)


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
    bounds: WordBounds
    has_mark: Array
    closes_question: Array
    closes_line: Array
    """Some tokenizers have one token for a question mark and its line break."""
    stops: Array
    example_names: Int[Array, "names 2"]
    """The first token of each name in the prompt's examples, with a space and without."""
    space: Int[Array, ""]
    dash: Int[Array, ""]
    bar: Int[Array, ""]
    mark: Int[Array, ""]
    newline: Int[Array, ""]
    pairs: int = struct.field(pytree_node=False)
    question_tokens: int = struct.field(pytree_node=False)
    answer_tokens: int = struct.field(pytree_node=False)

    def start(self, prompt: Tokens) -> GrammarState:
        copying = Copying.start(self.bounds, self.text, prompt, self.answer_tokens)
        return GrammarState(jnp.int32(0), jnp.int32(DASH), jnp.int32(0), jnp.array(False), copying)

    def allowed(self, at: GrammarState) -> Bool[Array, "vocab"]:
        def only(token: Array) -> Array:
            return jnp.arange(len(self.text)) == token

        copying = at.copying
        candidates = copying.candidates(at.length, self.answer_tokens)
        copies = jnp.zeros_like(self.text).at[copying.ids].max(candidates)
        copies |= only(self.space) & (at.length == 0) & copying.opens.any()
        answer = copies | only(self.bar) & (copying.at_word_end | ~copies.any())

        # A small model takes its examples' people for those of the text.
        absent = ~(self.example_names[..., None] == copying.ids).any((1, 2))
        borrowed = jnp.zeros_like(self.text).at[self.example_names[:, 0]].max(absent)
        # A question starts with no space and an answer with one, as when the question is asked.
        words = self.text & ~self.has_mark & ~borrowed
        question = jnp.select(
            [at.length == 0, at.length == self.question_tokens - 1],
            [words & ~self.spaced & ~self.bounds.blank, only(self.mark)],
            words | self.closes_question | self.closes_line,
        )
        dash = only(self.dash) & ~copying.exhausted | self.stops
        return jax.lax.select_n(at.part, dash, answer, question, only(self.newline) | self.stops)

    def advance(self, at: GrammarState, token: Int[Array, ""]) -> GrammarState:
        answered = (at.part == ANSWER) & (token == self.bar)
        next_pair = (at.part == BETWEEN) | self.closes_line[token]
        asked = (at.part == QUESTION) & self.closes_question[token]
        part = jnp.where(next_pair, DASH, at.part + ((at.part == DASH) | answered | asked))

        old = at.copying
        unused = ~(answered & jnp.roll(old.matches, 1 - at.length))
        matches = old.candidates(at.length, self.answer_tokens) & (old.ids == token)
        matches |= old.opens & (at.length == 0) & (token == self.space)
        copying = old._replace(
            starts=old.starts & unused,
            opens=old.opens & unused,
            matches=matches & (at.part == ANSWER),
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
    tokenizer: Tokenizer,
    vocab_size: int,
    *,
    pairs: int,
    question_tokens: int,
    answer_tokens: int,
    examples: Iterable[str] = (),
) -> PairGrammar:
    """`examples` are the prompt's worked replies, whose names a question must not borrow."""
    spelled = partial(spelled_like, tokenizer, vocab_size)

    def single(character: str) -> Array:
        ids = tokenizer.encode(character)
        require(
            len(ids) == 1 and tokenizer.spellings.get(ids[0]) == character,
            f"Extraction needs a tokenizer with a token for {character!r}.",
        )
        return jnp.int32(ids[0])

    text = spelled(lambda s: s and not set(s) & set("\n\r|"))
    questions = " ".join(re.findall(r"\|\S*(.*)", "\n".join(examples)))
    names = sorted(set(re.findall(r" ([A-Z][a-z]+)", questions)))
    firsts = [[tokenizer.encode(space + name)[0] for space in (" ", "")] for name in names]
    # Where a name has no token of its own, its first would stand for many other words.
    firsts = [pair for pair in firsts if len(tokenizer.spellings.get(pair[0], "")) > 2]
    return PairGrammar(
        text=text,
        spaced=spelled(lambda s: s.startswith(" ")),
        bounds=WordBounds.of(tokenizer, vocab_size),
        has_mark=spelled(lambda s: "?" in s or "？" in s),
        closes_question=text & spelled(lambda s: s.endswith(("?", "？", '?"'))),
        closes_line=spelled(lambda s: s in ("?\n", "？\n")),
        stops=token_set(tokenizer.stop_tokens, vocab_size),
        example_names=jnp.array(firsts, jnp.int32).reshape(-1, 2),
        space=single(" "),
        dash=single("-"),
        bar=single("|"),
        mark=single("?"),
        newline=single("\n"),
        pairs=pairs,
        question_tokens=question_tokens,
        answer_tokens=answer_tokens,
    )
