"""A log's writes, and as a file the fast weights of any rule but `gated`.

A file of weights is named by all the writes that went into it, so it can never be out of date.
"""

import logging
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.data.files import digest
from jaxmem.envs.spans import ready_pairs
from jaxmem.memory.graft import GraftState
from jaxmem.memory.rows import Pairs
from jaxmem.memory.rule import MemoryState
from jaxmem.models.fast_weights import LowRank, Site
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.notes import Note, with_corrections
from jaxmem.rollout.relevance import LONGEST_QUESTION
from jaxmem.store.entries import notes_of
from jaxmem.store.log import Entry, Header, Log, Usage

FORMAT = 1
PAIRS_PER_WRITE = 64
LONGEST_ANSWER = 64  # tokens
_SHORT, _LONG = (40, 20), (LONGEST_QUESTION, LONGEST_ANSWER)

Texts = Sequence[tuple[str, str]]
Contexts = Mapping[tuple[str, str], list[int]]


class Weights(NamedTuple):
    """A memory's state, with the number of slots evicted so far."""

    state: MemoryState
    evicted: int = 0

    @property
    def usage(self) -> Usage:
        if isinstance(store := self.state.rule_state, GraftState):
            return Usage(int((store.order > 0).sum()), len(store.order), self.evicted)
        if isinstance(store, list | None):
            return Usage()
        _, b = next(iter(self.state.fast_weights.values()))
        return Usage(int(self.state.rule_state), len(b), self.evicted)


def in_writes(pairs: Texts) -> list[Texts]:
    return [pairs[n : n + PAIRS_PER_WRITE] for n in range(0, len(pairs), PAIRS_PER_WRITE)]


def written_notes(log: Log) -> Iterator[Note]:
    """What to write, the oldest first. A note's `span` is its number among all of the log's.

    Answers to one question are joined if one text gave them, or a file of pairs for one time.
    """
    together: dict[Any, dict[str, Note]] = defaultdict(dict)
    for number, note in enumerate(notes_of(log)):
        _, source, _, entry = log[note.turn]
        answers = together[note.question, note.turn if entry.text else (source, entry.time)]
        answers.pop(note.answer, None)
        answers[note.answer] = note._replace(span=number)

    def joined(answers: dict[str, Note]) -> Note:
        """As many of the last as surely fit a slot."""
        *earlier, last = answers.values()
        for note in reversed(earlier):
            if len((both := f"{note.answer}, {last.answer}").encode()) <= LONGEST_ANSWER:
                last = last._replace(answer=both)
        return last

    return with_corrections(sorted(map(joined, together.values()), key=lambda note: note.span))


def planned_writes(log: Log) -> list[Texts]:
    """The pairs of each write, which never spans two parts."""
    writes: list[Texts] = []
    for _, notes in groupby(written_notes(log), lambda note: note.step):
        writes += in_writes([(note.question, note.answer) for note in notes])
    return writes


def weights_start(header: Header) -> str:
    return digest(FORMAT, header.model.sha256, header.settings, header.seed)


def weight_names(header: Header, log: Log) -> list[str]:
    """The names of the weights before the first write, and after each."""
    return list(accumulate(planned_writes(log), digest, initial=weights_start(header)))


def fits(tokenizer: Tokenizer, pair: tuple[str, str], widths: tuple[int, int] = _LONG) -> bool:
    return all(len(tokenizer.encode(text)) <= n for text, n in zip(pair, widths, strict=True))


def warn_of_long_pairs(tokenizer: Tokenizer, source: str, entries: Sequence[Entry]) -> None:
    pairs = (pair for entry in entries for pair in entry.pairs)
    if long := [pair for pair in pairs if not fits(tokenizer, pair)]:
        logging.getLogger(__name__).warning(
            "%s: a question of over %d tokens, or an answer of over %d, is kept as a note but not "
            "written to the weights. Pairs that long: %d, starting with %r.",
            *(source, LONGEST_QUESTION, LONGEST_ANSWER, len(long), long[0][0][:60]),
        )


def pairs_of(tokenizer: Tokenizer, texts: Texts, rows: int) -> Pairs:
    """Those that are short enough to write, as one span's, in one of only two shapes."""
    kept = [pair for pair in texts if fits(tokenizer, pair)]
    widths = _SHORT if all(fits(tokenizer, pair, _SHORT) for pair in kept) else _LONG
    return ready_pairs([kept], tokenizer, False, (rows, *widths))


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(arrays[name].tobytes()) for name in sorted(arrays)], np.uint32)


def save_weights(path: Path, weights: Weights) -> None:
    delta, state = weights.state
    tensors: dict[str, Any] = {"evicted": weights.evicted}
    for site, change in delta.items():
        tensors |= {f"{site.layer}/{site.projection}/{n}": x for n, x in change._asdict().items()}
    if isinstance(state, list):  # of a user's rule
        tensors |= {f"state/{number}": x for number, x in enumerate(state)}
    elif state is not None:
        tensors |= state._asdict() if isinstance(state, GraftState) else {"used": state}
    arrays = {name: np.asarray(x) for name, x in tensors.items()}
    save_arrays(
        path, arrays | {"checksum": _checksum(arrays)}, {"format": str(FORMAT)}, private=True
    )


def load_weights(path: Path) -> Weights | None:
    """None if the file is missing or damaged: the log can make it again."""
    try:
        arrays, _ = load_arrays(path)
        if "checksum" in arrays and not np.array_equal(arrays.pop("checksum"), _checksum(arrays)):
            return None
        tensors = jax.device_put(arrays)
        sites = [name.removesuffix("/a") for name in tensors if name.endswith("/a")]
        delta = {
            Site(int(s.split("/")[0]), s.split("/")[1]): LowRank(
                *(tensors[f"{s}/{n}"] for n in "ab")
            )
            for s in sites
        }
        store = (
            GraftState(*(tensors[name] for name in GraftState._fields))
            if "order" in tensors
            else None
        )
        own = [tensors[f"state/{n}"] for n in range(sum(x.startswith("state/") for x in tensors))]
        state = MemoryState(delta, store or own or tensors.get("used"))
        return Weights(state, int(tensors["evicted"]))
    except (KeyError, ValueError):
        return None
