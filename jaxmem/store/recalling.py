"""What a memory has for a question: lines of evidence, or the Δ to answer under."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxmem.batching import take
from jaxmem.data.episodes import Turn
from jaxmem.data.records import Message
from jaxmem.data.statements import statements
from jaxmem.memory.bank import Bank, key_scores, open_slots
from jaxmem.memory.gate import NEAREST, question_keys
from jaxmem.models.fast_weights import Delta, FastWeights
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.evidence import EvidenceIndex, as_written
from jaxmem.rollout.relevance import as_gate_input, recall_scores
from jaxmem.store.database import Database, topics_of
from jaxmem.store.entries import as_turn, notes_of
from jaxmem.store.log import CHAT, Log, LogRow
from jaxmem.store.opening import OpenedFolder
from jaxmem.store.persons import other_person
from jaxmem.store.search import WHOLE, shortlist
from jaxmem.store.slots import (
    Gate,
    StoredSlot,
    as_table,
    read_entries,
    read_gate,
    read_slots,
    slot_name,
)
from jaxmem.store.spans import pair_contexts
from jaxmem.tokens import Tokens

_WORDINGS = 16  # that the gate reads together

_question_keys = jax.jit(question_keys)


class Evidence(NamedTuple):
    """A retrieved pair or passage, and where it is from."""

    text: str
    source: str
    """A file's path, `chat`, or the name that `learn_text` gave."""
    id: str
    """Of its message, passage or ready pair. `forget` takes `SOURCE#ID`."""


class Recalled(NamedTuple):
    lines: list[str]
    """For the prompt."""
    evidence: list[Evidence]
    fast_weights: Delta


@dataclass(frozen=True)
class Excerpt:
    """The rows that a question is answered from, with their slots: all, or a shortlist."""

    opened: OpenedFolder
    agent: Agent
    log: Log
    gate: Gate | None
    slots: Sequence[StoredSlot]

    @cached_property
    def index(self) -> EvidenceIndex:
        roles = self.opened.settings.roles
        hidden = {"system"} - {*roles}
        turns = [Turn("") if x.role in hidden else as_turn(x, roles) for *_, x in self.log]
        # A file's answers were given together, in however many edits it got them.
        first = {row.source: row.number for row in reversed(self.log)}
        notes = [x._replace(step=first[self.log[x.turn].source]) for x in notes_of(self.log)]
        return EvidenceIndex(self.agent, self.opened.base.tokenizer, turns, notes)

    @cached_property
    def bank(self) -> Bank:
        """Without its answers' tokens."""
        assert self.gate is not None
        tokenizer = self.opened.base.tokenizer
        contexts = pair_contexts(self.log, tokenizer, self.opened.settings)
        return Bank(as_table(self.gate, self.slots, tokenizer, contexts), None, *self.gate)  # type: ignore[arg-type]

    def wordings(self, asking: Message) -> list[str]:
        """A question, and its other person. "I" is its sender, or else the only named user."""
        names = {entry.name for *_, entry in self.log if entry.role == "user"} - {""}
        owner = asking.name or (names.pop() if len(names) == 1 else "")
        return [asking.content, *filter(None, [other_person(asking.content, owner)])]

    def note_scores(self, of_slots: np.ndarray) -> np.ndarray:
        """For each note, the score of the slot that has its question, over θ, or 0 with none."""
        scores = of_slots / float(self.bank.threshold)
        named = {slot_name(x.pair[0]): score for x, score in zip(self.slots, scores, strict=False)}
        return np.array([named.get(slot_name(x.question), 0) for x in self.index.all_notes]).clip(0)

    def opened_by(self, of_slots: np.ndarray) -> Delta:
        best = np.argsort(-of_slots, kind="stable")[None, :NEAREST]
        nearest = best[best < len(self.slots)]  # the rest of the table is empty
        with self.opened.reading() as db:
            entries = read_entries(db, self.slots, nearest, self.opened.base.model.config.width)
        return open_slots(self.bank._replace(entries=entries), of_slots[best], best)

    def found(self, question: str, of_notes: np.ndarray | None) -> Recalled:
        lines = self.index.find(question, of_notes)
        rows = (self.log[self.index.turn_numbers[line]] for line in lines)
        places = ((row.source, row.entry.own_id) for row in rows)
        return Recalled(
            lines, [Evidence(as_written(x), *at) for x, at in zip(lines, places, strict=True)], {}
        )


def _tells_nothing(row: LogRow, asking: Message) -> bool:
    """A message that is sent again is not its own evidence, and old questions invite imitation."""
    text = row.entry.text
    return (row.source, row.entry.role) == (CHAT, "user") and (
        text == asking.content or not statements(text)
    )


def _excerpts(
    opened: OpenedFolder, agent: Agent, db: Database, asking: Sequence[Message], in_chat: bool
) -> Iterator[Excerpt]:
    gate = read_gate(db) if agent.reading.rule and opened.settings.rule == "gated" else None

    def excerpt(log: Log) -> Excerpt:
        slots = read_slots(db, topics_of(row.entry for row in log)) if gate else []
        return Excerpt(opened, agent, log, gate, slots)

    whole = None if db.holds_more_than(WHOLE) else excerpt(db.rows())
    for message in asking:
        log = whole.log if whole else shortlist(db, f"{message.content} {message.name}")
        others = [row for row in log if not (in_chat and _tells_nothing(row, message))]
        yield whole if whole and len(others) == len(log) else excerpt(others)


def _slot_scores(
    excerpts: Sequence[Excerpt], asking: Sequence[Message]
) -> Iterator[np.ndarray | None]:
    """Of a question's wordings, the one that is nearer to a slot counts."""
    base, gate = excerpts[0].opened.base, excerpts[0].gate
    wordings = [x.wordings(m) * bool(x.slots) for x, m in zip(excerpts, asking, strict=True)]
    texts, read = [text for some in wordings for text in some], list[tuple[Tokens, np.ndarray]]()
    rows = len(texts) if len(asking) == 1 else _WORDINGS
    for first in range(0, len(texts), rows or 1):
        assert gate is not None
        questions = as_gate_input(base.tokenizer, some := texts[first : first + rows], rows)
        both = jax.device_get((questions, _question_keys(base.model, gate.encoder, questions)))
        read += [take(both, slice(n, n + 1)) for n in range(len(some))]
    for excerpt, some in zip(excerpts, wordings, strict=True):
        scores = [np.asarray(key_scores(excerpt.bank, *read.pop(0)))[0] for _ in some]
        if not scores or excerpt.agent.evidence:
            yield np.max(scores, 0) if scores else None
        else:
            yield max(scores, key=np.max)


def recall(
    opened: OpenedFolder,
    agent: Agent,
    asking: Sequence[Message],
    delta: FastWeights,
    answers_of: Callable[[Sequence[str]], list[str]],
    *,
    in_chat: bool = False,
) -> list[Recalled]:
    """Prompts with evidence run under θ₀ alone, so Δ only ranks it.

    Args:
        delta: Δ, unless the rule is gated.
        answers_of: what that Δ replies to bare questions, by which it ranks.
    """
    if not (agent.evidence or (agent.reading.rule and opened.settings.rule == "gated")):
        return [Recalled([], [], delta)] * len(asking)
    with opened.reading() as db:
        excerpts = list(_excerpts(opened, agent, db, asking, in_chat))
    if agent.evidence:  # now, while the model may still be loading
        excerpts[0].index.find(asking[0].content)
    questions = [message.content for message in asking]
    answers, recalled = answers_of(questions) if delta else [], []
    each = zip(excerpts, questions, _slot_scores(excerpts, asking), strict=True)
    for number, (excerpt, question, scores) in enumerate(each):
        if not agent.evidence:
            recalled.append(Recalled([], [], {} if scores is None else excerpt.opened_by(scores)))
        elif delta:
            [scores] = recall_scores(excerpt.index.all_notes, [answers[number]])
            recalled.append(excerpt.found(question, scores))
        else:
            recalled.append(
                excerpt.found(question, None if scores is None else excerpt.note_scores(scores))
            )
    return recalled
