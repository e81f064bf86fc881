"""`Memory`: one user's folder, over a model that all users share."""

import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from jaxmem.data.dates import date_in
from jaxmem.data.files import digest
from jaxmem.data.progress import Report, silent, within
from jaxmem.data.records import Message, UserRecord, find_records
from jaxmem.data.user_files import read_files, read_string
from jaxmem.errors import InputError, require, unknown
from jaxmem.memory.bank import LONGEST_ANSWER, Bank
from jaxmem.memory.rule import MemoryState
from jaxmem.models.fast_weights import FastWeights
from jaxmem.rollout.evidence import EvidenceIndex, as_written
from jaxmem.settings import override
from jaxmem.store.adapter import Exported, as_low_rank, check_export, export_adapter
from jaxmem.store.entries import entries_of, with_unique_ids
from jaxmem.store.extracting import EntryExtractor
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.log import CHAT, Entry, Log, Part, label, source_of, summarise, text_source
from jaxmem.store.opening import OpenedFolder, open_folder
from jaxmem.store.replay import Replay
from jaxmem.store.replies import (
    ChatRequest,
    answer,
    find_evidence,
    index_of,
    pieces,
    respond,
    whole,
)
from jaxmem.store.settings import fixed
from jaxmem.store.sources import edited, find, moved, without
from jaxmem.store.weights import (
    load_weights,
    save_weights,
    warn_of_long_pairs,
    weight_names,
)

Messages = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""Each has `role` and `content`, and perhaps a `name`, `time` and `id`. A string is a user's."""
_AGENTS = ("hybrid", "weights", "text", "notes", "retrieval", "none")
_log = logging.getLogger(__name__)


class Learned(NamedTuple):
    """What `Memory.learn` did with one file."""

    source: str
    outcome: str
    """new, changed, moved or unchanged."""
    pairs: int


class Evidence(NamedTuple):
    """A retrieved pair or passage, and where it is from."""

    text: str
    source: str
    """A file's path, `chat`, or the name that `learn_text` gave."""
    id: str
    """Of the message, if it is from one."""


class Reply(NamedTuple):
    """A question, its answer, and the evidence in its prompt."""

    question: str
    answer: str
    evidence: list[Evidence]
    known: bool | None = None
    """Whether the memory had an answer. None where the model has no reader or gate to tell."""


class Memory:
    """One user's persistent memory: a folder of text and fast weights, over a shared model.

    Each call starts from what is on the disk, and each change is saved before the call returns.
    """

    def __init__(self, opened: OpenedFolder, report: Report) -> None:
        """Use `Memory.open`."""
        self._report = report
        self._use(opened)

    def _use(self, opened: OpenedFolder) -> None:
        self._opened = opened
        self._folder, self._base, self._settings, _ = opened
        self._replay = Replay(self._base, self._settings, self._folder)
        self._state = "", MemoryState({})
        self._index: tuple[Any, EvidenceIndex] | None = None

    @classmethod
    def open(
        cls,
        folder: str | Path,
        model: str | Path | None = None,
        *,
        settings: Sequence[str] = (),
        seed: int | None = None,
        report: Report = silent,
    ) -> "Memory":
        """Opens a memory, or creates one if the folder is empty or missing.

        Args:
            folder: the memory's folder.
            model: a Hugging Face id or a folder. It is loaded once, however many memories name it.
                Without it, the memory's own or, for a new one, the default.
            settings: `KEY=VALUE` strings, over the memory's own.
            seed: seeds all sampling. The default is the memory's own, or 0 for a new one.
            report: a progress callback for all later calls.

        Returns:
            The memory. The model's weights are loaded when they are first needed.

        Raises:
            InputError: if the memory holds text, and the model, the seed or a setting outside
                `answering` differs from the one that it was written with.
        """
        place = MemoryFolder(Path(folder).expanduser().absolute())
        return cls(open_folder(place, model, settings, seed), report)

    def learn(self, *files: str | Path) -> list[Learned]:
        """Adds documents, chats and ready pairs: all of the files or, after an error, none.

        Args:
            *files: paths of any type that `read_file` reads, or folders of them. Of a changed file,
                only what changed is read again.

        Returns:
            For each file, its `source` name, its `outcome` (new, changed, moved or unchanged) and
                its number of `pairs`.
        """
        require(
            all(isinstance(file, str | Path) for file in files),
            "Pass each file as its own argument: learn(*files).",
        )
        return self.learn_records(
            {source_of(p): records for p, records in read_files(files).items()}
        )

    def learn_text(self, text: str) -> Learned:
        """Adds a text that is in no file. It counts as written today.

        Args:
            text: Markdown or plain text, or JSON as `learn` reads it.

        Returns:
            What `learn` gives for a file. Its `source` is the name to `forget` it by.
        """
        records = read_string(text)
        return self.learn_records({text_source(records): records})[0]

    def learn_records(self, read: Mapping[str, Sequence[UserRecord]]) -> list[Learned]:
        """Adds what has already been parsed, as `learn` does.

        Args:
            read: the records of each source, as from `read_file`. A file's source is its absolute
                path, and any other counts as written today.

        Returns:
            What `learn` returns.
        """
        outcomes = {}
        with self._folder.locked():
            before = log = self._opened.read()
            for source, records in read.items():
                log, outcomes[source] = self._with_source(log, source, records)
            if log is not before:
                self._commit(log, before, read)
        pairs = Counter(source for source, entry in log.entries() for _ in entry.pairs)
        return [Learned(source, outcome, pairs[source]) for source, outcome in outcomes.items()]

    def _with_source(self, log: Log, source: str, records: Sequence[UserRecord]) -> tuple[Log, str]:
        require(source != CHAT, f"{CHAT!r} is the source of observed messages.")
        now, held = digest(records), {part.digest for part in log.parts if part.source == source}
        if held == {now}:
            return log, "unchanged"
        if not held and (renamed := moved(log, source, now)):
            return renamed, "moved"
        stem = Path(source).stem if Path(source).is_absolute() else ""
        entries = entries_of(records, date_in(stem) if stem else _now(), stem)
        kept, new = edited(log, source, now, with_unique_ids(entries))
        added = [Part(source, now, self._with_pairs(new, log, source))] if new else []
        return replace(kept, parts=(*kept.parts, *added)), "changed" if held else "new"

    def observe(self, messages: Messages) -> list[str]:
        """Stores new messages. `recall` finds them at once, and `flush` writes them into Δ.

        A message without a time gets the present one. One whose id is known is not stored again.

        Args:
            messages: a user's text, or one or more mappings with `role`, `content` and optionally
                `name`, `time` and `id`.

        Returns:
            Each message's id, which is generated if it has none.
        """
        parsed = [m._replace(id=m.id or uuid.uuid4().hex[:8]) for m in _parse(messages)]
        require(all(m.id != CHAT for m in parsed), f"The id {CHAT!r} names the whole chat.")
        with self._folder.locked():
            log = self._opened.read()
            known, new = {e.id: e for source, e in log.entries() if source == CHAT}, []
            for entry in entries_of(parsed, _now()):
                if entry.id not in known:
                    new.append(known.setdefault(entry.id, entry))
                require(
                    known[entry.id].text == entry.text,
                    f"The id {entry.id!r} belongs to another message. Forget that one first.",
                )
            self._folder.write(replace(log, pending=(*log.pending, *new)))
        return [message.id for message in parsed]

    def flush(self) -> int:
        """Extracts pairs from the observed messages, and writes them into Δ.

        Returns:
            The number of pairs, or 0 if no message is pending.
        """
        with self._folder.locked():
            log = self._opened.read()
            if not log.pending:
                return 0
            entries = self._with_pairs(log.pending, log, CHAT)
            parts = (*log.parts, Part(CHAT, "", entries))
            self._commit(replace(log, parts=parts, pending=()), log, [CHAT])
        return sum(len(entry.pairs) for entry in entries)

    def forget(self, name: str | Path) -> str:
        """Removes a source or a message, and rebuilds Δ without it.

        Args:
            name: a learned file or folder, `chat`, `SOURCE#ID`, or a message's id.

        Returns:
            The full name of what was removed.
        """
        with self._folder.locked():
            log = self._opened.read()
            # An interrupted call may have left things of a source that the log does not have.
            file, known = source_of(name), {source for source, _ in log.entries()}
            half_read = file not in known and self._folder.unfinished(file).exists()
            self._folder.sweep(weight_names(log)[-1], [*known, file])
            if half_read:
                return file
            found = find(log, str(name))
            self._commit(without(log, *found), log)
        return label(*found)

    def rewrite(self, rule: str = "gated") -> None:
        """Writes the memory's pairs again with another rule. Nothing is extracted again.

        Args:
            rule: gated, graft, ridge or sgd.
        """
        settings = override(self._settings, [f"rule={rule}"])
        with self._folder.locked():
            log = replace(before := self._opened.read(), settings=fixed(settings))
            other = Memory(self._opened._replace(settings=settings, started=log), self._report)
            other._commit(log, before)
        self._use(other._opened)

    def show(self) -> dict[str, Any]:
        """Lists what the memory holds.

        Returns:
            A dictionary with the keys `format`, `model`, `revision`, `rule`, `sources`, `pairs`,
                `messages`, `pending` (the number of messages not yet flushed) and `slots`.
        """
        return summarise(self._opened.read())

    def recall(self, question: str) -> list[Evidence]:
        """Retrieves the evidence that `hybrid` would be shown for a question.

        Args:
            question: the query, as a user's message.

        Returns:
            Pairs and passages, the oldest first, each with its `text`, `source` and `id`.
        """
        request = self._request([question], "hybrid")
        return _cited(request, *find_evidence(self._base, self._settings.answering, request))

    def fast_weights(self) -> FastWeights:
        """Loads Δ, as `jaxmem.logits` takes it. Under the gated rule, it is what `export` writes.

        Returns:
            A `LowRank` for each `Site`, with `a` [inputs, rank] and `b` [rank, outputs]. The
                dictionary is empty if nothing has been written.
        """
        log = self._opened.read()
        return as_low_rank(self._replay, log, self._current(log), None, self._report)

    def ask(
        self, questions: str | Sequence[str], *, agent: str = "hybrid", seed: int | None = None
    ) -> list[Reply]:
        """Answers each question on its own. The trained reader may say that it does not know.

        Args:
            questions: one question, or several.
            agent: hybrid, weights, text, notes, retrieval or none.
            seed: replaces the memory's seed. It has no effect on greedy decoding.

        Returns:
            For each question, the `question`, its `answer`, the `evidence`, and `known`.
        """
        questions = [questions] if isinstance(questions, str) else questions
        require(
            all(isinstance(question, str) for question in questions),
            "`ask` takes questions as strings. `generate` takes messages.",
        )
        require(all(question.strip() for question in questions), "A question is empty.")
        request, answering = self._request(questions, agent, seed), self._settings.answering
        uses, replies = self._settings.agent(agent), list[Reply]()
        for first in range(0, len(questions), answering.batch):
            self._report("answering", first, len(questions))
            some = slice(first, first + answering.batch)
            found = answer(self._base, answering, uses, request._replace(chats=request.chats[some]))
            replies += [
                Reply(question, text, _cited(request, lines), known)
                for question, (text, lines, known) in zip(questions[some], found, strict=True)
            ]
        return replies

    def generate(self, messages: Messages, *, agent: str = "hybrid") -> str:
        """Generates the next reply of a chat. The messages are not stored.

        Args:
            messages: the chat so far, in any form that `observe` takes, with a user's message.
            agent: as for `ask`.

        Returns:
            The reply's text.
        """
        return self.generate_batch([self], [messages], agent=agent)[0]

    def stream(self, messages: Messages, *, agent: str = "hybrid") -> Iterator[str]:
        """As `generate`, but gives the reply as it is decoded.

        Args:
            messages: the chat so far, as for `generate`.
            agent: as for `ask`.

        Returns:
            An iterator over pieces of text, which join to the reply.
        """
        batch = [self._request([messages], agent)]
        so_far, _ = respond(self._base, self._settings.answering, batch)
        return pieces(text for [text] in so_far)

    @staticmethod
    def generate_batch(
        memories: Sequence["Memory"], chats: Sequence[Messages], *, agent: str = "hybrid"
    ) -> list[str]:
        """Runs `generate` for several memories, decoding together where their shapes allow.

        Args:
            memories: the memory for each chat.
            chats: one chat for each memory.
            agent: as for `ask`.

        Returns:
            Each chat's reply, in order.
        """
        require(len(memories) == len(chats), "Pass one chat for each memory.")
        users = [m._request([chat], agent) for m, chat in zip(memories, chats, strict=True)]
        groups = defaultdict(list)
        for number, (memory, user) in enumerate(zip(memories, users, strict=True)):
            delta = user.fast_weights
            shapes = (
                min(len(delta.entries.owners), LONGEST_ANSWER)
                if isinstance(delta, Bank)
                else frozenset((site, len(b)) for site, (_, b) in delta.items())
            )
            groups[memory._base, memory._settings.answering, shapes].append(number)
        texts: dict[int, str] = {}
        for (base, answering, _), numbers in groups.items():
            for first in range(0, len(numbers), answering.batch):
                some = numbers[first : first + answering.batch]
                answers, _ = respond(base, answering, [users[number] for number in some])
                texts |= zip(some, whole(answers), strict=True)
        return [texts[number] for number in range(len(users))]

    def export(self, out: str | Path, *, max_rank: int | None = None) -> Exported:
        """Writes Δ as a PEFT adapter, with the prompt's prefix and the notes beside it.

        Args:
            out: the folder for the adapter.
            max_rank: compress Δ to at most this rank.

        Returns:
            The adapter's `rank`, the number of pairs `asked`, and how many of those the memory
                (`right_before`) and the adapter (`right`) answer exactly. Also how many `unrelated`
                questions were asked, and how many of their replies it leaves `unchanged`.
        """
        check_export(out := Path(out).expanduser(), max_rank)
        log = self._opened.read()
        if log.pending:
            _log.warning("%d observed messages are left out: flush them first.", len(log.pending))
        state = self._current(log)
        return export_adapter(self._replay, log, state, out, max_rank, self._report)

    def _with_pairs(self, entries: Sequence[Entry], log: Log, source: str) -> tuple[Entry, ...]:
        name, scratch = Path(source).name, self._folder.unfinished(source)
        extracting = EntryExtractor(self._base, self._settings, log.seed, scratch)
        earlier = (entry for part in log.parts for entry in part.entries)
        found = extracting.with_pairs(entries, earlier, within(name, self._report))
        warn_of_long_pairs(self._base.tokenizer, name, found)
        return found

    def _commit(self, log: Log, before: Log, finished: Iterable[str] = ()) -> None:
        """The old weights go only after the new log is in place, so either is whole."""
        weights = self._replay.weights(log, self._report, save=True, before=before)
        name = weight_names(log)[-1]
        self._folder.write(replace(log, usage=weights.usage))
        self._folder.sweep(name, finished)
        self._state = name, weights.state
        if weights.evicted > before.usage.evicted:
            _log.warning(
                "The weights are full: they have %d slots, and have had to clear %d. "
                "Older answers fade from them, and stay as notes.",
                weights.usage.capacity,
                weights.evicted,
            )

    def _current(self, log: Log) -> MemoryState:
        if (name := weight_names(log)[-1]) != self._state[0]:
            if not (weights := load_weights(self._folder.weights(name))):
                weights = self._replay.weights(log, self._report, save=False)
                with suppress(InputError), self._folder.locked(wait=0):  # it may be read-only
                    if weights.state.fast_weights and self._opened.read() == log:
                        save_weights(self._folder.weights(name), weights)
            self._state = name, weights.state
        return self._state[1]

    def _request(
        self, chats: Sequence[Messages], agent: str, seed: int | None = None
    ) -> ChatRequest:
        if agent not in _AGENTS:
            raise unknown("agent", agent, _AGENTS)
        uses, log, index = self._settings.agent(agent), self._opened.read(), None
        if uses.evidence:
            if self._index is None or self._index[0] != (log, uses.evidence):
                made = index_of(log, uses, self._base.tokenizer, self._settings.roles)
                self._index = (log, uses.evidence), made
            index = self._index[1]
        delta = self._current(log).fast_weights if uses.reading.rule else {}
        parsed = [_parse(chat) for chat in chats]
        return ChatRequest(parsed, delta, index, log, log.seed if seed is None else seed)


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _cited(request: ChatRequest, lines: Sequence[str]) -> list[Evidence]:
    if request.evidence is None:
        return []
    places = [(source, entry.id) for source, entry in request.log.entries()]
    return [
        Evidence(as_written(line), *places[request.evidence.turn_numbers[line]]) for line in lines
    ]


def _parse(messages: Messages) -> list[Message]:
    if isinstance(messages, str):
        return [Message("user", messages)]
    records = list(find_records(messages, "messages"))
    found = [record for record in records if isinstance(record, Message)]
    require(len(found) == len(records), "A message has a role and a content. `learn` takes pairs.")
    return found
