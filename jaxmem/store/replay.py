"""Computes the fast weights of a rule with no slots, from the nearest that are saved."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jaxmem.data.progress import Report
from jaxmem.errors import require
from jaxmem.memory.rule import MemoryState, empty_memory
from jaxmem.rollout.agents import RULES
from jaxmem.rollout.text_io import TextAgent
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.log import Header, Log
from jaxmem.store.opening import LoadedModel, writer_for
from jaxmem.store.settings import MemorySettings
from jaxmem.store.weights import (
    PAIRS_PER_WRITE,
    Texts,
    Weights,
    load_weights,
    pairs_of,
    planned_writes,
    save_weights,
    weight_names,
)

_SAVE_SECONDS = 30


def _as_the_rule_keeps_it(writer: TextAgent, state: MemoryState) -> MemoryState:
    """The state of a user's rule is stored as a list of its arrays."""
    rule, leaves = writer.agent.reading.rule, state.rule_state or []
    assert rule is not None
    empty = empty_memory(rule, writer.params.model, writer.params.rule)
    require(
        isinstance(empty.fast_weights, dict),
        "In a stored memory, a rule of your own must give Δ as low-rank factors, and not a bank.",
    )
    if not state.fast_weights:
        return empty
    structure = jax.tree.structure(empty.rule_state)
    require(
        len(jax.tree.leaves(empty.rule_state)) == len(leaves),
        f"{type(rule).__name__} has changed since it wrote this memory. Learn into another folder.",
    )
    return state._replace(rule_state=jax.tree.unflatten(structure, leaves))


@dataclass(frozen=True)
class Replay:
    """Writes what the saved weights lack. `save` needs the folder's lock."""

    base: LoadedModel
    settings: MemorySettings
    folder: MemoryFolder

    def weights(self, header: Header, log: Log, report: Report, *, save: bool) -> Weights:
        writes, names = planned_writes(log), weight_names(header, log)
        saved = enumerate(load_weights(self.folder.weights(name)) for name in names[:0:-1])
        nothing = len(writes), Weights(MemoryState({}))
        undone, weights = next(((n, found) for n, found in saved if found), nothing)
        if undone:
            writer, halfway = self.writer(header, report), names[-undone:] if save else []
            weights = self._write_all(writer, weights, writes[-undone:], report, halfway)
            if save:
                save_weights(self.folder.weights(names[-1]), weights)
        return weights

    def from_nothing(self, header: Header, log: Log, report: Report) -> Weights:
        """Neither reads nor saves a file."""
        writer, nothing = self.writer(header, report), Weights(MemoryState({}))
        return self._write_all(writer, nothing, planned_writes(log), report, ())

    def writer(self, header: Header, report: Report) -> TextAgent:
        report("preparing the write rule, which is slow the first time", 0, 1)
        return writer_for(self.base, self.settings.agent("weights"), header.seed)

    def write(self, writer: TextAgent, state: MemoryState, pairs: Texts) -> Weights:
        """One write, with the number of slots that it evicted."""
        table = pairs_of(writer.tokenizer, pairs, PAIRS_PER_WRITE)
        if is_custom := self.settings.rule not in RULES:
            state = _as_the_rule_keeps_it(writer, state)
        state, outcome = writer.write(state if state.fast_weights else None, table)
        require(
            not outcome.rejected,
            f"A write of {self.settings.rule} was not finite, so the memory is unchanged. "
            "Lower its step or learning rate.",
        )
        if is_custom:
            state = state._replace(rule_state=jax.tree.leaves(state.rule_state) or None)
        return Weights(state, int(outcome.stats.evicted))

    def _write_all(
        self,
        writer: TextAgent,
        weights: Weights,
        writes: Sequence[Texts],
        report: Report,
        names: Sequence[str],
    ) -> Weights:
        """`names` are those to save under after each write, if it is time to."""
        saved_at, earlier = time.monotonic(), None
        for number, texts in enumerate(writes):
            report("writing", number, len(writes))
            state, evicted = self.write(writer, weights.state, texts)
            weights = Weights(state, weights.evicted + evicted)
            if names and number + 1 < len(writes) and time.monotonic() - saved_at > _SAVE_SECONDS:
                save_weights(path := self.folder.weights(names[number]), weights)
                if earlier:
                    earlier.unlink()
                saved_at, earlier = time.monotonic(), path
        return weights
