"""Cutting turns into spans, on the host."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxmem.data.episodes import Turn
from jaxmem.envs.stream import StreamShape
from jaxmem.errors import require
from jaxmem.text.tokenizer import Tokenizer

_LEAST_ROOM = 4  # tokens of text that must fit beside a date and a name


class Span(NamedTuple):
    ids: list[int]
    time: str
    """Of its last turn."""


def cut_spans(turns: Iterable[Turn], tokenizer: Tokenizer, shape: StreamShape) -> list[Span]:
    """A span for each turn, or for as many turns as fit. A turn that is too long is split.

    Nothing is dropped. Every span starts with its date, and every piece of a turn with its speaker.
    """
    spans: list[Span] = []
    limit, newline = shape.span_tokens, tokenizer.encode("\n")
    for turn in turns:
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
        for piece in split_tokens(
            tokenizer.encode(" " * bool(name) + turn.text.strip()), tokenizer, room
        ):
            line = name + piece + newline
            added = line if spans and spans[-1].time == turn.time else date + line
            if shape.join_turns and spans and len(spans[-1].ids) + len(added) <= limit:
                spans[-1] = Span(spans[-1].ids + added, turn.time)
            else:
                spans.append(Span(date + line, turn.time))
    return spans


def split_tokens(ids: list[int], tokenizer: Tokenizer, room: int) -> Iterator[list[int]]:
    """Pieces of up to `room` tokens, cut after a sentence, a word or at least a character."""

    def quality(cut: int) -> tuple[bool, bool, bool, int]:
        before, after = (tokenizer.spellings.get(ids[index], "") for index in (cut - 1, cut))
        word = after[:1].isspace() or before.endswith("\n")
        sentence = word and before.endswith((".", "!", "?", "\n"))
        # A cut inside a character leaves bytes that do not decode.
        character = not tokenizer.decode(ids[start:cut]).endswith("\ufffd")
        return sentence, word, character, cut

    start = 0
    while len(ids) - start > room:
        cut = max(range(start + max(room // 4, 1), start + room + 1), key=quality)
        yield ids[start:cut]
        start = cut
    yield ids[start:]
