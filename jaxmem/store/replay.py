"""Computes a log's fast weights from the nearest that are saved."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.batching import take
from jaxmem.data.progress import Report
from jaxmem.errors import require
from jaxmem.memory.bank import Bank, hashes, remove
from jaxmem.memory.gate import Encoder
from jaxmem.memory.rows import Pairs, make_lesson
from jaxmem.memory.rule import MemoryState
from jaxmem.models.template import Template
from jaxmem.rollout.text_io import TextAgent
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.log import Log
from jaxmem.store.opening import LoadedModel, writer_for
from jaxmem.store.settings import MemorySettings
from jaxmem.store.spans import pair_contexts
from jaxmem.store.weights import (
    PAIRS_PER_WRITE,
    Contexts,
    Texts,
    Weights,
    fits,
    in_writes,
    load_weights,
    pairs_of,
    planned_writes,
    save_weights,
    weight_names,
)
from jaxmem.tokens import Tokens

_SAVE_SECONDS = 30


@jax.jit
def _hashes(template: Template, end: Tokens, encoder: Encoder, pairs: Pairs) -> jax.Array:
    return jnp.hstack(hashes(encoder, make_lesson(template, end, take(pairs, 0)).rows))


def difference(
    writer: TextAgent, bank: Bank, pairs: Texts, contexts: Contexts
) -> tuple[Bank, Texts]:
    """The bank without the slots that these pairs would not leave, and the pairs that it lacks."""
    params, newest = writer.params, dict[tuple[int, ...], Any]()
    for some in in_writes([pair for pair in pairs if fits(writer.tokenizer, pair)]):
        table = pairs_of(writer.tokenizer, some, PAIRS_PER_WRITE, contexts)
        hashed = _hashes(params.template, params.end, bank.encoder, table).tolist()
        newest |= {tuple(x[:2]): (tuple(x), pair) for x, pair in zip(hashed, some, strict=False)}
    wanted = dict(newest.values())
    held = list(
        map(tuple, np.hstack([bank.slots.question_hashes, bank.slots.content_hashes]).tolist())
    )
    lacking = wanted.keys() - held
    bank = remove(bank, np.array([slot not in wanted for slot in held]))
    return bank, [pair for slot, pair in wanted.items() if slot in lacking]


@dataclass(frozen=True)
class Replay:
    """Writes what the saved weights lack. `save` needs the folder's lock."""

    base: LoadedModel
    settings: MemorySettings
    folder: MemoryFolder

    def weights(
        self, log: Log, report: Report, *, save: bool, before: Log | None = None
    ) -> Weights:
        writes, names = planned_writes(log), weight_names(log)
        if not writes:
            return Weights(MemoryState({}))
        if found := load_weights(self.folder.weights(names[-1])):
            return found
        contexts: Contexts = {}
        if self.settings.rule == "gated":
            contexts = pair_contexts(log, self.base.tokenizer, self.settings)
            # Its slots are independent, so any bank of this memory will do as a start.
            partial = f"{names[0]}-partial"
            starts = [partial, *weight_names(before or log)[-1:]]
            writer, start = self._writer(log, report), self._saved(starts)[1]
            if start is None or not isinstance(start.state.fast_weights, Bank):
                start = Weights(self.settings.gated.init(writer.params.model, writer.params.rule))
            bank, pairs = difference(writer, start.state.fast_weights, [*chain(*writes)], contexts)
            tokens = sum(len(writer.tokenizer.encode(answer)) + 1 for _, answer in pairs)
            weights = Weights(MemoryState(bank).with_room(len(pairs), tokens))
            writes, halfway = in_writes(pairs), [partial] * len(pairs)
        else:
            undone, start = self._saved(names[:0:-1])
            weights, first = start or Weights(MemoryState({})), len(writes) - undone
            writes, halfway = writes[first:], names[first + 1 :]
        weights = self._write(log, weights, writes, contexts, report, halfway if save else ())
        if save:
            save_weights(self.folder.weights(names[-1]), weights)
        return weights

    def from_nothing(self, log: Log, report: Report) -> Weights:
        """Neither reads nor saves a file."""
        return self._write(log, Weights(MemoryState({})), planned_writes(log), {}, report, ())

    def _saved(self, names: Sequence[str]) -> tuple[int, Weights | None]:
        """The first that loads, and its place."""
        stored = enumerate(load_weights(self.folder.weights(name)) for name in names)
        return next(((n, found) for n, found in stored if found), (len(names), None))

    def _writer(self, log: Log, report: Report) -> TextAgent:
        report("preparing the write rule, which is slow the first time", 0, 1)
        return writer_for(self.base, self.settings.agent("weights"), log.seed)

    def _write(
        self,
        log: Log,
        weights: Weights,
        writes: Sequence[Texts],
        contexts: Contexts,
        report: Report,
        names: Sequence[str],
    ) -> Weights:
        """`names` are those to save under after each write, if it is time to."""
        writer, saved_at, earlier = self._writer(log, report), time.monotonic(), None
        for number, texts in enumerate(writes):
            report("writing", number, len(writes))
            start = weights.state if weights.state.fast_weights else None
            pairs = pairs_of(writer.tokenizer, texts, PAIRS_PER_WRITE, contexts)
            state, outcome = writer.write(start, pairs)
            require(
                not outcome.rejected,
                f"A write of {self.settings.rule} was not finite, so the memory is unchanged. "
                "Lower its step or learning rate.",
            )
            weights = Weights(state, weights.evicted + int(outcome.stats.evicted))
            if names and number + 1 < len(writes) and time.monotonic() - saved_at > _SAVE_SECONDS:
                save_weights(path := self.folder.weights(names[number]), weights)
                if earlier and earlier != path:
                    earlier.unlink()
                saved_at, earlier = time.monotonic(), path
        return weights
