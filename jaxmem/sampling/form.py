"""A form: lines that each start with one of some fixed words, and may go on with free text.

It is an automaton over tokens, with a tree of the options for each line.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxmem.errors import require
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.sampling.constraints import token_set
from jaxmem.tokens import Tokens

_END, _START = 0, 1


class Option(NamedTuple):
    """One way to start a line of a form."""

    words: str
    text: int = 0
    """The most tokens of free text after them. If there may be any, it must not be blank."""
    last: bool = False
    """No line follows it."""


Lines = Sequence[Sequence[Option]]


class _FormState(NamedTuple):
    node: Int[Array, ""]
    length: Int[Array, ""]
    """Of the free text so far."""
    begun: Bool[Array, ""]
    """That text is not blank."""


class Form(struct.PyTreeNode):
    """A compiled form: a decoding constraint, as the tables of an automaton."""

    edges: Int[Array, "nodes edges"]
    """The tokens that lead on from each node. Padding is past the vocabulary."""
    targets: Int[Array, "nodes edges"]
    room: Int[Array, "nodes"]
    line: Int[Array, "nodes"]
    option: Int[Array, "nodes"]
    """The one whose words end here, or -1."""
    text: Bool[Array, "vocab"]
    blank: Bool[Array, "vocab"]
    stops: Bool[Array, "vocab"]
    lines: int = struct.field(pytree_node=False)
    longest: int = struct.field(pytree_node=False)
    """With so many tokens, no form is ever cut off."""

    def start(self, prompt: Tokens) -> _FormState:
        return _FormState(jnp.int32(_START), jnp.int32(0), jnp.bool_(False))

    def allowed(self, at: _FormState) -> Bool[Array, "vocab"]:
        room = self.room[at.node]
        onward = jnp.zeros_like(self.text).at[self.edges[at.node]].set(True, mode="drop")
        # Most tokenizers spell the space before a number as a token of its own.
        may_be_blank = at.begun | (at.length == 0) & (room > 1)
        free = self.text & (at.length < room) & (may_be_blank | ~self.blank)
        return free | onward & (at.begun | (room == 0))

    def advance(self, at: _FormState, token: Int[Array, ""]) -> _FormState:
        taken = self.edges[at.node] == token
        node = jnp.where(taken.any(), self.targets[at.node, taken.argmax()], at.node)
        begun = ~taken.any() & (at.begun | ~self.blank[token])
        return _FormState(node, jnp.where(taken.any(), 0, at.length + 1), begun)

    def finished(self, at: _FormState) -> Bool[Array, ""]:
        return at.node == _END

    def parse(self, tokens: Tokens) -> tuple[Int[Array, "lines"], Tokens]:
        """Each line's option, or -1 if it was left out, and its free text."""
        first = self.start(tokens)
        _, at = jax.lax.scan(lambda at, t: (self.advance(at, t), at), first, tokens.ids)
        inside = tokens.mask & (self.line[at.node] == jnp.arange(self.lines)[:, None])
        closing = inside & ~self.text[tokens.ids]
        options = jnp.where(closing, self.option[at.node], -1).max(1)
        free = inside & ~closing & (self.room[at.node] > 0)
        return options, Tokens(jnp.broadcast_to(tokens.ids, free.shape), free)


@dataclass
class _Node:
    line: int
    option: int = -1
    room: int = 0
    edges: dict[int, int] = field(default_factory=dict)


def make_form(
    lines: Lines, tokenizer: Tokenizer, vocab_size: int, *, may_stop: bool = False
) -> Form:
    """With `may_stop`, a stop token ends it after any line."""
    require(len(breaks := tokenizer.encode("\n")) == 1, "The tokenizer has no token for '\\n'.")
    stops = dict.fromkeys(tokenizer.stop_tokens, _END)
    nodes, longest = [_Node(-1, edges=stops), *map(_Node, range(len(lines)))], 0
    for line, options in enumerate(lines):
        spelled = [tokenizer.encode(option.words) for option in options]
        longest += 1 + max(len(ids) + o.text for ids, o in zip(spelled, options, strict=True))
        for number, (ids, option) in enumerate(zip(spelled, options, strict=True)):
            node = nodes[_START + line]
            for token in ids:
                if node.edges.setdefault(token, len(nodes)) == len(nodes):
                    nodes.append(_Node(line))
                node = nodes[node.edges[token]]
            last = option.last or line == len(lines) - 1
            node.option, node.room = number, option.text
            node.edges |= {breaks[0]: _END if last else _START + line + 1}
            node.edges |= stops if last or may_stop else {}

    edges, targets = np.full((2, len(nodes), max(len(n.edges) for n in nodes)), vocab_size)
    for row, node in enumerate(nodes):
        used = row, slice(len(node.edges))
        edges[used], targets[used] = list(node.edges), list(node.edges.values())
    spellings = tokenizer.spellings.items()
    return Form(
        edges=jnp.asarray(edges, jnp.int32),
        targets=jnp.asarray(targets, jnp.int32),
        room=jnp.array([node.room for node in nodes], jnp.int32),
        line=jnp.array([node.line for node in nodes], jnp.int32),
        option=jnp.array([node.option for node in nodes], jnp.int32),
        text=token_set((t for t, s in spellings if s and not set(s) & set("\n\r")), vocab_size),
        blank=token_set((t for t, s in spellings if s.isspace()), vocab_size),
        stops=token_set(stops, vocab_size),
        lines=len(lines),
        longest=longest,
    )
