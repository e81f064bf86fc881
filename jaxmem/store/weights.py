"""Rebuilds a log's fast weights by replaying its writes from the last saved state.

A file of weights is named by all the writes that went into it, so it can never be out of date.
"""

import logging
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.data.files import digest
from jaxmem.data.progress import Report
from jaxmem.envs.spans import ready_pairs
from jaxmem.errors import require
from jaxmem.memory.graft import GraftState
from jaxmem.memory.rows import Pairs
from jaxmem.memory.rule import MemoryState
from jaxmem.models.fast_weights import LowRank, Site
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.notes import with_corrections
from jaxmem.store.entries import notes_of
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.log import Entry, Log, Usage
from jaxmem.store.opening import LoadedModel, writer_for
from jaxmem.store.settings import MemorySettings

FORMAT = 1
PAIRS_PER_WRITE = 64
LONGEST_QUESTION, LONGEST_ANSWER = 128, 64  # tokens
_SHORT, _LONG = (40, 20), (LONGEST_QUESTION, LONGEST_ANSWER)
_SAVE_SECONDS = 30

Texts = Sequence[tuple[str, str]]


class Weights(NamedTuple):
    """A memory's state, with the number of slots evicted so far."""

    state: MemoryState
    evicted: int = 0

    @property
    def usage(self) -> Usage:
        if isinstance(store := self.state.rule_state, GraftState):
            return Usage(int((store.order > 0).sum()), len(store.order), self.evicted)
        if self.state.rule_state is None:
            return Usage()
        _, b = next(iter(self.state.fast_weights.values()))
        return Usage(int(self.state.rule_state), len(b), self.evicted)


def planned_writes(log: Log) -> list[Texts]:
    """The pairs of each write, which never spans two parts."""
    writes: list[Texts] = []
    for _, notes in groupby(with_corrections(notes_of(log)), lambda note: note.step):
        pairs = [(note.question, note.answer) for note in notes]
        writes += [pairs[n : n + PAIRS_PER_WRITE] for n in range(0, len(pairs), PAIRS_PER_WRITE)]
    return writes


def weight_names(log: Log) -> list[str]:
    """The names of the weights before the first write, and after each."""
    start = digest(FORMAT, log.model.sha256, log.settings, log.seed)
    return list(accumulate(planned_writes(log), digest, initial=start))


def _fits(tokenizer: Tokenizer, pair: tuple[str, str], widths: tuple[int, int] = _LONG) -> bool:
    return all(len(tokenizer.encode(text)) <= n for text, n in zip(pair, widths, strict=True))


def warn_of_long_pairs(tokenizer: Tokenizer, source: str, entries: Sequence[Entry]) -> None:
    pairs = (pair for entry in entries for pair in entry.pairs)
    if long := [pair for pair in pairs if not _fits(tokenizer, pair)]:
        logging.getLogger(__name__).warning(
            "%s: a question of over %d tokens, or an answer of over %d, is kept as a note but not "
            "written to the weights. Pairs that long: %d, starting with %r.",
            *(source, LONGEST_QUESTION, LONGEST_ANSWER, len(long), long[0][0][:60]),
        )


def pairs_of(tokenizer: Tokenizer, texts: Texts, rows: int) -> Pairs:
    """Those that are short enough to write, as one span's, in one of only two shapes."""
    kept = [pair for pair in texts if _fits(tokenizer, pair)]
    widths = _SHORT if all(_fits(tokenizer, pair, _SHORT) for pair in kept) else _LONG
    return ready_pairs([kept], tokenizer, False, (rows, *widths))


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(arrays[name].tobytes()) for name in sorted(arrays)], np.uint32)


def save_weights(path: Path, weights: Weights) -> None:
    delta, state = weights.state
    tensors: dict[str, Any] = {"evicted": weights.evicted}
    for site, change in delta.items():
        tensors |= {f"{site.layer}/{site.projection}/{n}": x for n, x in change._asdict().items()}
    if state is not None:
        tensors |= state._asdict() if isinstance(state, GraftState) else {"used": state}
    arrays = {name: np.asarray(x) for name, x in tensors.items()}
    save_arrays(path, arrays | {"checksum": _checksum(arrays)}, {"format": str(FORMAT)})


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
        return Weights(MemoryState(delta, store or tensors.get("used")), int(tensors["evicted"]))
    except (KeyError, ValueError):
        return None


@dataclass(frozen=True)
class Replay:
    """Computes a log's fast weights, reusing those that are saved."""

    base: LoadedModel
    settings: MemorySettings
    folder: MemoryFolder

    def weights(self, log: Log, report: Report, *, save: bool) -> Weights:
        """With `save`, which needs the folder's lock, saves the result and intermediate states."""
        writes, names = planned_writes(log), weight_names(log)
        if not writes:
            return Weights(MemoryState({}))
        stored = (
            (n, load_weights(self.folder.weights(names[n]))) for n in range(len(writes), 0, -1)
        )
        done, weights = next(((n, found) for n, found in stored if found), (0, None))
        if weights and done == len(writes):
            return weights

        report("preparing the write rule, which is slow the first time", 0, 1)
        writer = writer_for(self.base, self.settings.agent("weights"), log.seed)
        state, evicted = weights or (None, 0)
        saved_at, halfway = time.monotonic(), None
        for number in range(done, len(writes)):
            report("writing", number, len(writes))
            pairs = pairs_of(self.base.tokenizer, writes[number], PAIRS_PER_WRITE)
            state, outcome = writer.write(state, pairs)
            require(
                not outcome.rejected,
                f"A write of {self.settings.rule} was not finite, so the memory is unchanged. "
                "Lower its step or learning rate.",
            )
            weights = Weights(state, evicted := evicted + int(outcome.stats.evicted))
            if save and (number + 1 == len(writes) or time.monotonic() - saved_at > _SAVE_SECONDS):
                save_weights(path := self.folder.weights(names[number + 1]), weights)
                if halfway:
                    halfway.unlink()
                saved_at, halfway = time.monotonic(), path
        assert weights is not None
        return weights
