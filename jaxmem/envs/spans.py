"""Cutting turns into spans, on the host."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import jax
import numpy as np

from jaxmem.batching import bucket, take
from jaxmem.data.dates import dated
from jaxmem.data.episodes import Turn
from jaxmem.envs.stream import StreamShape
from jaxmem.errors import require
from jaxmem.memory.rows import CONTEXT, Pairs, encode_pairs
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.tokens import Tokens, padded

_LEAST_ROOM = 4  # tokens of text that must fit beside a date and a name
_ABBREVIATED = re.compile(r"(?:[\s(.](?:Dr|Mrs?|Ms|Prof|St|Mt|vs|e\.g|i\.e|[A-Z])|\n *\d\d?)\.\Z")
_NAMED = re.compile(r"(?<!\S)[^\W_a-z]\w* [^\W_a-z]\Z")  # a word, and the start of the next


class Span(NamedTuple):
    """The token ids of one span, with the turns that it is from."""

    ids: list[int]
    time: str
    """Of its last turn."""
    turns: tuple[int, ...]
    """The numbers of the turns that it has text of."""
    pairs: tuple[tuple[str, str], ...] = ()
    """The ready pairs of the turns that end in it."""


def cut_spans(turns: Iterable[Turn], tokenizer: Tokenizer, shape: StreamShape) -> list[Span]:
    """A span for each turn, or for as many turns as fit. A turn that is too long is split.

    Nothing stated is dropped. A span starts with its date, and each piece with its speaker.
    """
    spans: list[Span] = []
    limit, newline = shape.span_tokens, tokenizer.encode("\n")
    for number, whole in enumerate(turns):
        turn = dated(whole if whole.stated is None else replace(whole, text=whole.stated))
        date = tokenizer.encode(f"[{turn.time}]\n") if turn.time else []
        name = tokenizer.encode(f"{turn.speaker}:") if turn.speaker else []
        room = limit - len(date) - len(name) - len(newline)
        require(
            room >= _LEAST_ROOM,
            f"A span of {limit} tokens has no room for text beside the time {turn.time!r} and the "
            f"speaker {turn.speaker!r}. Raise span_tokens.",
        )
        if not turn.text.strip():
            continue
        # With a space before it, the first word can be copied into an answer like any other.
        for piece in split_tokens(tokenizer.encode(" " + turn.text.strip()), tokenizer, room):
            line = name + piece + newline
            added = line if spans and spans[-1].time == turn.time else date + line
            if shape.join_turns and spans and len(spans[-1].ids) + len(added) <= limit:
                last = spans[-1]
                spans[-1] = Span(last.ids + added, turn.time, (*last.turns, number), last.pairs)
            else:
                spans.append(Span(date + line, turn.time, (number,)))
        if turn.pair:
            spans[-1] = spans[-1]._replace(pairs=(*spans[-1].pairs, turn.pair))
    return spans


def ready_pairs(
    by_span: Sequence[Sequence[tuple[str, str]]],
    tokenizer: Tokenizer,
    spaced: bool,
    least: tuple[int, int, int] = (1, 16, 16),
) -> Pairs:
    """Each span's (question, answer) strings as a table of [spans, pairs_per_span], in numpy.

    Args:
        spaced: as for `encode_pairs`.
        least: the smallest table: pairs in a span, tokens in a question, and in an answer.
    """
    pairs = [("?", "?"), *(pair for pairs in by_span for pair in pairs)]  # the first is padding
    # Padded, because each new shape would be compiled for.
    pairs += pairs[:1] * (bucket(len(pairs), least[0] + 1) - len(pairs))
    flat = jax.device_get(encode_pairs(tokenizer, pairs, spaced, least[1:]))
    counts = np.array([len(pairs) for pairs in by_span], int)
    real = np.arange(counts.max(initial=least[0])) < counts[:, None]
    table = take(flat, real.cumsum().reshape(real.shape) * real).where(real)
    return table._replace(sources=np.indices(real.shape, np.int32)[0])


def contexts_of(spans: Iterable[Span], before: Sequence[int] = ()) -> list[list[int]]:
    """For each span, the last tokens of the text up to its end."""
    ids = (span.ids for span in spans)
    return list(accumulate(ids, lambda old, new: (old + new)[-CONTEXT:], initial=[*before]))[1:]


def with_contexts(pairs: Pairs, contexts: Sequence[Sequence[int]]) -> Pairs:
    """Adds a context to each pair of a table, in numpy. They are listed span by span."""
    flat, shape = padded(contexts, CONTEXT), (*pairs.sources.shape, CONTEXT)
    return pairs._replace(contexts=Tokens._make(x.reshape(shape) for x in flat))


def split_tokens(ids: list[int], tokenizer: Tokenizer, room: int) -> Iterator[list[int]]:
    """Pieces of up to `room` tokens, cut after a sentence, a word or at least a character.

    A number is one word, with any spaces in it. A word is cut only if it fills a piece alone, and
    a name or a date, such as "Dr. Ada Voss" or "March 3rd", only if it fills half of one.
    """

    spelled = [tokenizer.spellings.get(token, "") for token in ids] if len(ids) > room else []

    def quality(cut: int) -> tuple[bool, bool, bool, bool, int]:
        before, after = "".join(spelled[max(cut - 8, 0) : cut]), "".join(spelled[cut : cut + 2])
        in_number = before.rstrip(" )")[-1:].isdecimal() and after.lstrip(" (")[:1].isdecimal()
        word = (after[:1].isspace() and not in_number) or before.endswith(("\n", *"。！？，、"))
        in_name = _ABBREVIATED.search(before) or _NAMED.search(before + after[:2])
        apart = word and not in_name
        sentence = apart and before.endswith((*".!?。！？", "\n")) and cut >= start + room // 4
        # A cut inside a character leaves bytes that do not decode.
        character = word or not tokenizer.decode(ids[start:cut]).endswith("\ufffd")
        return sentence, apart and cut >= start + room // 2, word, character, cut

    start = 0
    while len(ids) - start > room:
        cut = max(range(start + 1, start + room + 1), key=quality)
        yield ids[start:cut]
        start = cut
    yield ids[start:]
