"""Commits a change to the log together with the change to Δ that follows from it.

The model never runs inside a transaction. If the weights lack something, the transaction is rolled
back, they are computed and saved as unfinished, and the change is made again.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from jaxmem.data.progress import Report
from jaxmem.memory.bank import Bank
from jaxmem.memory.rule import MemoryState
from jaxmem.store import slots
from jaxmem.store.database import Database, topic_hash
from jaxmem.store.log import Header, Usage
from jaxmem.store.opening import OpenedFolder
from jaxmem.store.replay import Replay
from jaxmem.store.tables import AMONG, listed, short_hash
from jaxmem.store.weights import (
    PAIRS_PER_WRITE,
    fits,
    in_writes,
    weight_names,
    weights_start,
    written_notes,
)

Pair = tuple[str, str]


def unfinished_topics(db: Database, sources: Collection[str]) -> set[int]:
    query = f"SELECT topic FROM slots WHERE unfinished {AMONG}"
    return {topic for [topic] in db.execute(query, listed(map(short_hash, sources)))}


@dataclass(frozen=True)
class Writer:
    """It needs the folder's lock."""

    opened: OpenedFolder
    report: Report

    @property
    def replay(self) -> Replay:
        return Replay(self.opened.base, self.opened.settings, self.opened.folder)

    def commit(self, change: Callable[[Database], object], sources: Collection[str] = ()) -> None:
        """`change` may be called twice. What is unfinished of `sources` is then deleted."""
        made: dict[str, Usage] = {}
        while True:
            with self.opened.writing() as db:
                before = db.header()
                change(db)
                db.topics |= unfinished_topics(db, sources)
                header = db.header()
                if header.settings["rule"] == "gated":
                    outcome = self._with_slots(db, header)
                else:
                    outcome = self._with_file(db, header, made)
                if isinstance(outcome, Header):
                    db.set_header(outcome)
                    break
                db.connection.rollback()
            outcome()
        self.opened.folder.sweep(outcome.weights, sources)
        if outcome.usage.evicted > before.usage.evicted:
            logging.getLogger(__name__).warning(
                "The weights are full: they have %d slots, and have had to clear %d. "
                "Older answers fade from them, and stay as notes.",
                outcome.usage.capacity,
                outcome.usage.evicted,
            )

    def _with_file(
        self, db: Database, header: Header, made: dict[str, Usage]
    ) -> Header | Callable[[], None]:
        """A write of these rules depends on all before it, so a removal replays the later ones."""
        if not db.topics and header.weights is not None:
            return header
        name = weight_names(header, log := db.rows())[-1]

        def make() -> None:
            made[name] = self.replay.weights(header, log, self.report, save=True).usage

        slots.remove_all(db)
        return replace(header, weights=name, usage=made[name]) if name in made else make

    def _with_slots(self, db: Database, header: Header) -> Header | Callable[[], None]:
        """Only the slots of the topics that changed are looked at."""
        if header.weights is None:
            db.topics |= {topic for [topic] in db.execute("SELECT topic FROM slots")}
            db.topics |= {topic_hash(q) for row in db.rows() for q, _ in row.entry.pairs}
            if slots.gate_name(db) != weights_start(header):
                slots.remove_all(db)
        log = db.rows_by(db.topics)
        newest = {
            slots.slot_name(note.question): note
            for note in written_notes(log)
            if topic_hash(note.question) in db.topics and fits(self.opened.base.tokenizer, note[:2])
        }
        wanted = {note[:2]: short_hash(log[note.turn].source) for note in newest.values()}
        held = slots.held_pairs(db, db.topics)
        kept = {pair: number for number, pair in held.items() if pair in wanted}
        if lacking := {pair: source for pair, source in wanted.items() if pair not in kept}:
            return partial(self._write_slots, header, lacking)
        slots.remove_slots(db, list(held.keys() - kept.values()))
        db.execute(
            f"UPDATE slots SET unfinished = NULL WHERE number {AMONG}", listed(kept.values())
        )
        used = db.value("SELECT count(*) FROM slots WHERE unfinished IS NULL")
        if not db.value("SELECT 1 FROM slots"):
            slots.remove_all(db)  # the gate too, since an empty memory may take other settings
        return replace(header, weights="", usage=Usage(used, used))

    def _write_slots(self, header: Header, pairs: Mapping[Pair, int]) -> None:
        writer, name = self.replay.writer(header, self.report), weights_start(header)
        empty: Bank = self.opened.settings.gated.init(writer.params.model, writer.params.rule)[0]
        with self.opened.folder.writing() as db:
            if slots.gate_name(db) != name:
                slots.set_gate(db, name, empty)
            # The stored gate, since a later calibration might not fit the keys that are there.
            empty = Bank(*empty[:2], *(slots.read_gate(db) or ()))
        for number, some in enumerate(writes := in_writes(list(pairs))):
            self.report("writing", number, len(writes))
            tokens = sum(len(writer.tokenizer.encode(answer)) + 1 for _, answer in some)
            start = MemoryState(empty).with_room(len(some), tokens)
            bank = self.replay.write(writer, start, some)[0].fast_weights
            with self.opened.folder.writing() as db:
                sources = {pair: pairs[pair] for pair in some}
                slots.add_slots(db, bank, writer.tokenizer, sources, PAIRS_PER_WRITE)
