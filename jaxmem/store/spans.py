"""A log's entries as spans, and the text that led up to each of its pairs."""

from collections import defaultdict
from dataclasses import replace

from jaxmem.data.dates import dated
from jaxmem.data.episodes import Turn
from jaxmem.envs.spans import Span, contexts_of, cut_spans
from jaxmem.envs.stream import StreamShape
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.store.entries import as_turn
from jaxmem.store.log import Entry, Log
from jaxmem.store.settings import MemorySettings
from jaxmem.store.weights import Contexts, written_notes

_LEAST_TEXT = 12  # tokens of a span that a name and a time must leave


def _shortened(heading: str, tokenizer: Tokenizer, room: int) -> str:
    """Without its middle: the top of a path names the subject, and its end the topic."""
    words = heading.split()
    while len(words) > 1 and len(tokenizer.encode(" ".join(words))) > room:
        del words[len(words) // 2]
    return " ".join(words)


def spans_of(entry: Entry, tokenizer: Tokenizer, settings: MemorySettings) -> list[Span]:
    """What extraction reads. Of messages, that is the statements of `settings.roles`."""
    turn, size = as_turn(entry, settings.roles), settings.span_tokens
    if turn.stated == "":
        return []
    if turn.stated:
        turn = Turn(turn.stated, turn.speaker, turn.time)
    else:
        turn = replace(turn, speaker=_shortened(turn.speaker, tokenizer, size * 3 // 8))
    read = dated(turn)
    heading = f"[{read.time}]\n" * bool(read.time) + f"{read.speaker}:" * bool(read.speaker)
    if turn.text.strip() and len(tokenizer.encode(heading)) > size - _LEAST_TEXT:
        turn = Turn(f"{heading} {read.text}")
    return cut_spans([turn], tokenizer, StreamShape(size, size))


def pair_contexts(log: Log, tokenizer: Tokenizer, settings: MemorySettings) -> Contexts:
    """A pair's span is the first that has its answer, from that of the pair before it on.

    A context never reaches into another source.
    """
    latest: dict[str, list[int]] = defaultdict(list)
    found: list[list[int]] = []
    for _, source, _, entry in log:
        spans, place = spans_of(entry, tokenizer, settings) if entry.text else [], 0
        contexts = contexts_of(spans, latest[source])
        texts = [tokenizer.decode(span.ids) for span in spans] if len(spans) > 1 else []
        for _, answer in entry.pairs:
            place = next((n for n in range(place, len(texts)) if answer in texts[n]), place)
            found.append(contexts[place] if spans else [])
        if spans:
            latest[source] = contexts[-1]
    return {(note.question, note.answer): found[note.span] for note in written_notes(log)}
