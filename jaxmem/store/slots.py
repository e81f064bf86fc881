"""A gated memory's Δ in its database: a row for each slot, which depends on its pair alone.

A slot's sparse key has words of the text before its pair. It is made when the slot is read, so a
forgotten message is in no other's slot.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy

from jaxmem.batching import take
from jaxmem.data.arrays import named_leaves
from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank, Entries, Slots, bags, question_hashes
from jaxmem.memory.gate import NEAREST, Encoder
from jaxmem.memory.rows import CONTEXT
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.relevance import LONGEST_QUESTION, as_gate_input
from jaxmem.store.database import Database, decoded, encoded, topic_hash
from jaxmem.store.tables import AMONG, PADDING, ChecksumError, checked, listed, with_checksum
from jaxmem.store.weights import LONGEST_ANSWER, Contexts
from jaxmem.tokens import Tokens

_FLOAT = np.dtype("<f4")
_LEAST_ROWS, _GROWTH = 64, 4  # of a bank that is read, so that few sizes are compiled

_bags, _question_hashes = jax.jit(bags), jax.jit(question_hashes)


class Gate(NamedTuple):
    """All of a `Bank` but its tables."""

    encoder: Encoder
    threshold: jax.Array
    sharpness: jax.Array
    overlap: jax.Array


class StoredSlot(NamedTuple):
    """A slot without its answer's tokens, which are read only if it opens."""

    number: int
    pair: tuple[str, str]
    key: np.ndarray


def slot_name(question: str) -> str:
    """A bank has one slot for a question, with or without its mark."""
    return question.strip().removesuffix("?")


def _weights(stored: object) -> bytes:
    try:
        return checked(stored)
    except ChecksumError:
        raise InputError("The memory's weights are damaged. `jaxmem rewrite` mends them.") from None


def gate_name(db: Database) -> str | None:
    """The `weights_start` of the settings that the slots were written with."""
    return db.value("SELECT substr(name, 6) FROM header WHERE name LIKE 'gate %'")


def remove_all(db: Database) -> None:
    for table in ("slots", "tensors", "header WHERE name LIKE 'gate %'"):
        db.execute(f"DELETE FROM {table}")


def set_gate(db: Database, name: str, bank: Bank) -> None:
    arrays = {key: np.asarray(x) for key, x in named_leaves(Gate(*bank[2:])).items()}
    body = with_checksum(safetensors.numpy.save(arrays))
    remove_all(db)
    db.execute(f"INSERT INTO header VALUES (?, {PADDING}, ?)", [f"gate {name}", body])


def read_gate(db: Database) -> Gate | None:
    body = db.value("SELECT body FROM header WHERE name LIKE 'gate %'")
    return None if body is None else _gate(body)


@lru_cache(maxsize=1)  # the users of one model have the same
def _gate(stored: bytes) -> Gate:
    arrays = jax.device_put(safetensors.numpy.load(_weights(stored)))
    encoder = Encoder(*(arrays[f".encoder.{field}"] for field in Encoder._fields))
    return Gate(encoder, *(arrays[f".{field}"] for field in Gate._fields[1:]))


def add_slots(
    db: Database, bank: Bank, tokenizer: Tokenizer, pairs: Mapping[tuple[str, str], int], rows: int
) -> None:
    """Stores the bank's slots for these pairs, each marked as unfinished work on some source."""
    questions = as_gate_input(tokenizer, [question for question, _ in pairs], rows)
    slots, entries, hashes = jax.device_get((*bank[:2], _question_hashes(bank.encoder, questions)))
    for (pair, source), own in zip(pairs.items(), hashes, strict=False):
        place = (slots.question_hashes == own).all(1).argmax()
        tokens = np.stack(take(entries[:2], entries.owners == place + 1))
        arrays = (with_checksum(x.astype(_FLOAT).tobytes()) for x in (slots.keys[place], tokens))
        row = topic_hash(pair[0]), source
        number = db.execute("INSERT INTO slots VALUES (NULL, ?, ?)", row).lastrowid
        insert = f"INSERT INTO tensors VALUES (?, {PADDING}, ?, ?, ?)"
        db.execute(insert, [number, encoded(pair), *arrays])


def held_pairs(db: Database, topics: Iterable[int]) -> dict[int, tuple[str, str]]:
    """Of the slots in these topics, finished or not, by their numbers."""
    query = f"SELECT number, pair FROM slots JOIN tensors USING (number) WHERE topic {AMONG}"
    return {n: decoded(x, tuple[str, str]) for n, x in db.execute(query, listed(topics))}


def remove_slots(db: Database, numbers: Sequence[int]) -> None:
    for table in ("slots", "tensors"):
        db.execute(f"DELETE FROM {table} WHERE number {AMONG}", listed(numbers))


def remove_damaged(db: Database) -> bool:
    """Says whether there were any."""

    def is_whole(values: Iterable[object]) -> bool:
        try:
            return all(map(checked, values))
        except ChecksumError:
            return False

    before = db.connection.total_changes
    if not is_whole(x for [x] in db.execute("SELECT body FROM header")):
        remove_all(db)
    rows = db.execute("SELECT number, pair, key, tokens FROM tensors")
    remove_slots(db, [number for number, *values in rows if not is_whole(values)])
    return db.connection.total_changes > before


def read_slots(db: Database, topics: Iterable[int]) -> list[StoredSlot]:
    query = f"""
        SELECT number, pair, key FROM slots INDEXED BY slots_by_topic JOIN tensors USING (number)
        WHERE topic {AMONG} AND unfinished IS NULL
    """
    slots = (
        StoredSlot(number, decoded(pair, tuple[str, str]), np.frombuffer(_weights(key), _FLOAT))
        for number, pair, key in db.execute(query, listed(topics))
    )
    return sorted(slots, key=lambda slot: slot.pair)  # ties must not depend on the order of writes


def read_entries(
    db: Database, slots: Sequence[StoredSlot], places: Iterable[int], width: int
) -> Entries:
    """Of the slots at `places`. One that has since been forgotten has none."""
    parts, owners = [np.zeros((2, 0, width), _FLOAT)], list[int]()
    for place in places:
        if stored := db.value("SELECT tokens FROM tensors WHERE number = ?", slots[place].number):
            parts.append(np.frombuffer(_weights(stored), _FLOAT).reshape(2, -1, width))
            owners += [place + 1] * parts[-1].shape[1]
    room = max(NEAREST * (LONGEST_ANSWER + 1) - len(owners), 0)
    keys, values = np.concatenate([*parts, np.zeros((2, room, width), _FLOAT)], 1)
    return Entries(*jax.device_put((keys, values, np.array(owners + [0] * room, np.int32))))


def as_table(
    gate: Gate, slots: Sequence[StoredSlot], tokenizer: Tokenizer, contexts: Contexts
) -> Slots:
    rows = _LEAST_ROWS
    while rows < len(slots):
        rows *= _GROWTH
    keys = np.zeros((rows, gate.encoder.means.size), _FLOAT)
    for place, slot in enumerate(slots):
        keys[place] = slot.key
    empty: list[list[int]] = [[]] * (rows - len(slots))
    asked = [tokenizer.encode(slot.pair[0].strip()) for slot in slots]
    questions = Tokens.batch(asked + empty, LONGEST_QUESTION)
    before = Tokens.batch([contexts.get(slot.pair, []) for slot in slots] + empty, CONTEXT)
    return Slots(
        jax.device_put(keys), _bags(questions, before), _question_hashes(gate.encoder, questions)
    )


def read_bank(
    db: Database, topics: Iterable[int], tokenizer: Tokenizer, contexts: Contexts
) -> Bank | FastWeights:
    """These topics' slots as an episode holds them. With none, Δ is empty."""
    if not ((gate := read_gate(db)) and (slots := read_slots(db, topics))):
        return {}
    entries = read_entries(db, slots, range(len(slots)), gate.encoder.means.shape[1])
    return Bank(as_table(gate, slots, tokenizer, contexts), entries, *gate)
