"""`Memory`: one user's folder, over a model that all users share."""

import logging
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace as with_fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from jaxmem.data.progress import Report, silent, within
from jaxmem.data.records import Message, UserRecord, find_records
from jaxmem.data.user_files import read_files, read_string
from jaxmem.errors import require
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.peft import LARGEST_RANK
from jaxmem.rollout.agents import rule_key
from jaxmem.settings import override
from jaxmem.store.adapter import Exported, as_low_rank, check_export, export_adapter
from jaxmem.store.database import Database, summarise
from jaxmem.store.entries import entries_of, now
from jaxmem.store.extracting import EntryExtractor
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.forgetting import Target, find, remove, sources_in
from jaxmem.store.log import CHAT, Entry, Source, label, source_of, text_source
from jaxmem.store.opening import OpenedFolder, open_folder, open_user
from jaxmem.store.recalling import Evidence
from jaxmem.store.replies import Replier, Reply
from jaxmem.store.search import with_all_words
from jaxmem.store.settings import fixed, require_only
from jaxmem.store.slots import remove_damaged
from jaxmem.store.sources import apply_edits, plan_edits, without_forgotten_pairs
from jaxmem.store.tables import short_hash
from jaxmem.store.weights import warn_of_long_pairs
from jaxmem.store.writing import Writer, unfinished_topics

Messages = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""Each has `role` and `content`, and perhaps a `name`, `time` and `id`. A string is a user's."""
LONGEST_MESSAGE = 1_000_000  # characters
_log = logging.getLogger(__name__)


class Learned(NamedTuple):
    """What `Memory.learn` did with one file."""

    source: str
    outcome: str
    """new, changed, moved or unchanged."""
    pairs: int


class Memory:
    """One user's persistent memory: a folder of text and fast weights, over a shared model.

    Each call starts from what is on the disk, and each change is saved before the call returns.
    Threads and processes may share a memory.
    """

    def __init__(self, opened: OpenedFolder, report: Report) -> None:
        """Use `Memory.open`."""
        self._report = report
        self._use(opened)

    def _use(self, opened: OpenedFolder) -> None:
        self.opened, self.replier = opened, Replier(opened, self._report)
        self._writer = Writer(opened, self._report)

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
                `answering` differs from the one that it was written with. Or if a setting would
                have no effect, or the memory is damaged.
        """
        place = MemoryFolder(Path(folder).expanduser().absolute())
        return cls(open_folder(place, model, settings, seed), report)

    def user(self, name: str) -> "Memory":
        """Opens or creates the memory that `jaxmem serve` gives to one user of this folder.

        Args:
            name: any text. It is never used as a path.

        Returns:
            A memory that shares the model with this one, and none of the facts.
        """
        require(bool(name), "A user's name is empty.")
        return Memory(open_user(self.opened, self.opened.folder.of_user(name)), self._report)

    def with_report(self, report: Report) -> "Memory":
        """Gives the same memory with another progress callback.

        Args:
            report: as for `open`.

        Returns:
            A second handle on the folder.
        """
        return Memory(self.opened, report)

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
        with self.opened.folder.locked():
            with self.opened.reading() as db:
                edits = plan_edits(db, read)
            found: list[Entry] = []
            for place, edit in enumerate(edits):
                new = self._with_pairs(edit.new, found, edit.source.name)
                edits[place] = with_fields(edit, new=without_forgotten_pairs(new, edit.source))
                found += new
            if changes := [edit for edit in edits if edit.outcome != "unchanged"]:
                self._writer.commit(partial(apply_edits, changes), read)
        return [Learned(edit.source.name, edit.outcome, edit.pairs) for edit in edits]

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
        require(
            all(len(m.content) <= LONGEST_MESSAGE for m in parsed),
            f"A message may have up to {LONGEST_MESSAGE:,} characters. Learn it as a file.",
        )
        with self.opened.writing() as db:
            rows, new = db.rows_by(short_hash(m.id) for m in parsed), []
            known = {row.entry.id: row.entry for row in rows if row.source == CHAT}
            for entry in entries_of(parsed, now()):
                if entry.id not in known:
                    new.append(known.setdefault(entry.id, entry))
                require(
                    known[entry.id].text == entry.text,
                    f"The id {entry.id!r} belongs to another message. Forget that one first.",
                )
            db.require_room(len(new))
            if new and not db.source(CHAT):
                db.set_source(Source(CHAT))
            db.add(CHAT, None, new)
        return [message.id for message in parsed]

    def flush(self, most: int | None = None) -> int:
        """Extracts pairs from the observed messages, and writes them into Δ.

        Args:
            most: take only so many messages, the oldest.

        Returns:
            The number of pairs, or 0 if no message is pending.
        """
        with self.opened.folder.locked():
            with self.opened.reading() as db:
                rows = db.pending(-1 if most is None else most)
            entries = self._with_pairs([row.entry for row in rows], [], CHAT)

            def change(db: Database) -> None:
                part = db.next_part()
                for row, entry in zip(rows, entries, strict=True):
                    db.change(row, entry, part)

            if rows:
                self._writer.commit(change, [CHAT])
        return sum(len(entry.pairs) for entry in entries)

    def about(self, text: str) -> list[Evidence]:
        """Finds all that has every word of a text, in any form, as `forget --about` does.

        Args:
            text: some words. Common ones, such as "my", do not count.

        Returns:
            Whole messages, passages and ready pairs, the oldest first. `forget` takes them.
        """
        with self.opened.reading() as db:
            rows = with_all_words(db, text)
        return [
            Evidence(x.text or " ".join(x.pairs[0]), source, x.own_id) for _, source, _, x in rows
        ]

    def forget(self, name: str | Path | Evidence, *more: str | Path | Evidence) -> str:
        """Removes a source, a message, a passage or a pair from the log, the index and Δ.

        Args:
            name: a learned file or folder, `chat`, `SOURCE#ID`, an id, or an item of evidence.
            *more: others, which are removed in the same step.

        Returns:
            The full name of what was removed, or several, joined by commas.
        """

        def target(db: Database, name: str | Path | Evidence) -> Target:
            if isinstance(name, Evidence):
                return find(db, label(name.source, name.id))
            # An interrupted call may have left things of a source that the log does not have.
            file = source_of(name) if "\0" not in str(name) else ""
            begun = self.opened.folder.unfinished(file).exists() or unfinished_topics(db, [file])
            return Target(file) if begun else find(db, str(name))

        with self.opened.folder.locked():
            with self.opened.reading() as db:
                targets = list(dict.fromkeys(target(db, x) for x in (name, *more)))
                sources = {x for t in targets for x in (t.source, *sources_in(db, t))}
                weights = db.header().weights
            self.opened.folder.sweep(weights, sources)
            self._writer.commit(partial(remove, targets), sources)
        return ", ".join(label(*x) for x in targets)

    def rewrite(self, rule: str = "gated", settings: Sequence[str] = ()) -> None:
        """Writes the memory's pairs again with another rule, and makes its search index anew.

        Nothing is extracted again. With the present rule, it mends damaged weights.

        Args:
            rule: gated, graft, ridge, sgd, or your own as `module:Name`.
            settings: `KEY=VALUE` strings for that rule, if it is not the memory's present one.
        """
        new = override(self.opened.settings, [f"rule={rule}", *settings])
        require_only(settings, f"{rule_key(rule)}.", f"the rule {rule}")
        require(
            new == self.opened.settings or rule != self.opened.settings.rule,
            f"The memory already has the rule {rule}, whose settings are then fixed.",
        )

        def change(db: Database) -> None:
            db.set_header(replace(db.header(), settings=fixed(new), weights=None))
            db.unindexed = {row.number: row.entry for row in db.rows()}
            db.outdated = set(db.unindexed)

        with self.opened.folder.locked():
            with self.opened.writing() as db:
                if remove_damaged(db):
                    db.set_header(replace(db.header(), weights=None))
            Writer(self.opened._replace(settings=new), self._report).commit(change)
        self._use(
            self.opened._replace(
                settings=new, header=replace(self.opened.header, settings=fixed(new))
            )
        )

    def show(self) -> dict[str, Any]:
        """Lists what the memory holds.

        Returns:
            A dictionary with the keys `format`, `model`, `revision`, `rule`, `sources`, `pairs`,
                `messages`, `passages`, `pending` (the number of messages not yet flushed) and
                `slots`.
        """
        with self.opened.reading() as db:
            return summarise(db) | {"model": self.opened.header.model.name}

    def recall(self, question: str) -> list[Evidence]:
        """Retrieves the evidence that `hybrid` would be shown for a question.

        Args:
            question: the query, as a user's message.

        Returns:
            Pairs and passages, the oldest first, each with its `text`, `source` and `id`.
        """
        return self.replier.recall(_parse(question), "hybrid")[0].evidence

    def fast_weights(self) -> FastWeights:
        """Loads Δ, as `jaxmem.logits` takes it. Under the gated rule, `graft` makes it anew.

        Returns:
            A `LowRank` for each `Site`, with `a` [inputs, rank] and `b` [rank, outputs]. The
                dictionary is empty if nothing has been written.
        """
        state = self.replier.state()
        with self.opened.reading() as db:
            header, log = db.header(), db.rows()
        return as_low_rank(self._writer.replay, header, log, state, None, self._report)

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
        return list(self.ask_each(questions, agent=agent, seed=seed))

    def ask_each(
        self, questions: str | Sequence[str], *, agent: str = "hybrid", seed: int | None = None
    ) -> Iterator[Reply]:
        """As `ask`, but gives each reply as soon as it and those before it are finished.

        Args:
            questions: one question, or several.
            agent: as for `ask`.
            seed: as for `ask`.

        Returns:
            An iterator over the replies, in order.
        """
        questions = [questions] if isinstance(questions, str) else questions
        require(
            all(isinstance(question, str) for question in questions),
            "`ask` takes questions as strings. `generate` takes messages.",
        )
        require(all(question.strip() for question in questions), "A question is empty.")
        return self.replier.answers(questions, agent, seed)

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
        return self.replier.pieces(self.replier.chat_request(_parse(messages), agent))

    @staticmethod
    def generate_batch(
        memories: Sequence["Memory"], chats: Sequence[Messages], *, agent: str = "hybrid"
    ) -> list[str]:
        """Runs `generate` for several memories, decoding together those that share a model.

        Args:
            memories: the memory for each chat.
            chats: one chat for each memory.
            agent: as for `ask`.

        Returns:
            Each chat's reply, in order.
        """
        require(len(memories) == len(chats), "Pass one chat for each memory.")
        pairs = zip(memories, map(_parse, chats), strict=True)
        requests = [memory.replier.chat_request(chat, agent).request for memory, chat in pairs]
        groups, texts = defaultdict(list), dict[int, str]()
        for number, memory in enumerate(memories):
            groups[memory.opened.base].append(number)
        for numbers in groups.values():
            replies = memories[numbers[0]].replier.texts(requests[n] for n in numbers)
            texts |= zip(numbers, replies, strict=True)
        return [texts[number] for number in range(len(requests))]

    def export(
        self, out: str | Path, *, max_rank: int | None = LARGEST_RANK, settings: Sequence[str] = ()
    ) -> Exported:
        """Writes Δ as a PEFT adapter, with its chat template and the notes beside it.

        Args:
            out: the folder for the adapter.
            max_rank: compress Δ to at most this rank. The default is vLLM's limit; None is none.
            settings: `graft.KEY=VALUE` strings, for the rule that a gated memory is exported by.

        Returns:
            The adapter's `rank`, the number of pairs `asked`, and how many of those the memory
                (`right_before`) and the adapter (`right`) answer exactly. Also how many `unrelated`
                questions were asked, and how many of their replies it leaves `unchanged`.
        """
        check_export(out := Path(out).expanduser(), max_rank)
        require(
            self.opened.settings.rule == "gated" or not settings,
            "Settings would have no effect on this export: the adapter is Δ itself.",
        )
        require_only(settings, "graft.", "an export")
        replay = with_fields(self._writer.replay, settings=override(self.opened.settings, settings))
        state = self.replier.state()
        with self.opened.reading() as db:
            header, log = db.header(), db.rows()
        if pending := sum(row.part is None for row in log):
            _log.warning("%d observed messages are left out: flush them first.", pending)
        return export_adapter(replay, header, log, state, out, max_rank, self._report)

    def _with_pairs(
        self, entries: Sequence[Entry], earlier: Sequence[Entry], source: str
    ) -> Sequence[Entry]:
        if not entries:
            return ()
        folder, base, settings, header = self.opened
        with self.opened.reading() as db:
            alike = db.rows_by(short_hash(entry.text) for entry in entries if entry.text)
        known = [*(row.entry for row in alike if row.part is not None), *earlier]
        extracting = EntryExtractor(base, settings, header.seed, folder.unfinished(source))
        found = extracting.with_pairs(
            entries, known, within(name := Path(source).name, self._report)
        )
        warn_of_long_pairs(base.tokenizer, name, found)
        return found


def _parse(messages: Messages) -> list[Message]:
    if isinstance(messages, str):
        return [Message("user", messages)]
    records = list(find_records(messages, "messages"))
    found = [record for record in records if isinstance(record, Message)]
    require(len(found) == len(records), "A message has a role and a content. `learn` takes pairs.")
    return found
