"""Turns questions and chats into requests to decode, from a stored memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from jaxmem.data.files import digest
from jaxmem.data.progress import Report
from jaxmem.data.records import Message
from jaxmem.data.statements import asks_for_own_fact
from jaxmem.errors import InputError, require, unknown
from jaxmem.memory.rule import MemoryState
from jaxmem.models.fast_weights import Delta, FastWeights
from jaxmem.models.slots import OpenSlots
from jaxmem.models.template import Template
from jaxmem.rollout.evidence import recalling
from jaxmem.rollout.reader import reader_prompt, verdict
from jaxmem.rollout.relevance import LONGEST_QUESTION
from jaxmem.sampling.stream import DecodeRequest, finished_rows, stream_rows
from jaxmem.store.opening import OpenedFolder, reader_for
from jaxmem.store.recalling import Evidence, Recalled, recall
from jaxmem.store.settings import ChatConfig
from jaxmem.store.texts import PromptTooLongError, ReplyText, chat_prompt, require_room
from jaxmem.store.weights import load_weights, save_weights, weight_names
from jaxmem.store.writing import Writer

AGENTS = ("hybrid", "weights", "text", "notes", "retrieval", "none")
LONGEST_QUERY = 20_000  # characters
_RECALLED_TOGETHER = 16


class Reply(NamedTuple):
    """A question, its answer, and the evidence in its prompt."""

    question: str
    answer: str
    evidence: list[Evidence]
    known: bool | None = None
    """Whether the memory had an answer. None where the model has no reader or gate to tell."""


class NextReply(NamedTuple):
    """What to decode for a chat."""

    request: DecodeRequest
    evidence: list[Evidence]
    reader_tokens: int = 0
    """The most to show of the reply, if it is the reader's."""


class Replier:
    """All that reads a memory. Several threads may use it at once."""

    def __init__(self, opened: OpenedFolder, report: Report) -> None:
        self.opened, self._report = opened, report
        self._state: tuple[str | None, MemoryState] = "", MemoryState({})

    def state(self) -> MemoryState:
        """Δ, unless the rule is gated. Weights that are missing or damaged are made again."""
        folder, writer = self.opened.folder, Writer(self.opened, self._report)
        with self.opened.reading() as db:
            header, (name, state) = db.header(), self._state
            if header.weights == name:
                return state
            weights = load_weights(folder.weights(header.weights)) if header.weights else None
            log = [] if weights else db.rows()
        if self.opened.settings.rule == "gated":
            with folder.locked():
                writer.commit(lambda db: None)
            return MemoryState({})
        if not weights:
            weights = writer.replay.weights(header, log, self._report, save=False)
            with suppress(InputError), folder.locked(wait=0), self.opened.reading() as db:
                if weights.state.fast_weights and db.header() == header:  # it may be read-only
                    save_weights(folder.weights(weight_names(header, log)[-1]), weights)
        self._state = header.weights, weights.state
        return weights.state

    def recall(
        self, asking: Sequence[Message], agent: str, *, in_chat: bool = False
    ) -> list[Recalled]:
        if agent not in AGENTS:
            raise unknown("agent", agent, AGENTS)
        require(
            all(len(message.content) <= LONGEST_QUERY for message in asking) or in_chat,
            f"A question may have up to {LONGEST_QUERY:,} characters.",
        )
        base, settings = self.opened.base, recalling(self.opened.settings.answering)
        uses = self.opened.settings.agent(agent)
        delta = self.state().fast_weights if uses.reading.rule else {}

        def bare(question: str) -> DecodeRequest:
            fits = len(base.tokenizer.encode(question)) <= LONGEST_QUESTION
            chat = [Message("user", question)]
            prompt = chat_prompt(base.tokenizer, chat, [], settings) if fits else []
            return self._request(prompt, delta, settings)

        def answers_of(questions: Sequence[str]) -> list[str]:
            return list(self.texts(map(bare, questions)))

        return recall(self.opened, uses, asking, delta, answers_of, in_chat=in_chat)

    def _request(
        self, prompt: list[int], delta: Delta, settings: ChatConfig, seed: int | None = None
    ) -> DecodeRequest:
        tokenizer, header = self.opened.base.tokenizer, self.opened.header
        own = int(digest(header.seed if seed is None else seed, prompt)[:7], 16)
        prefix = tokenizer.encode_markup(header.prefix)
        shared = len(prefix) * (prompt[: len(prefix)] == prefix)
        stops = tokenizer.stop_tokens
        return DecodeRequest(
            prompt, delta, settings.max_tokens, stops, settings.sampler, own, shared
        )

    def chat_request(
        self, chat: Sequence[Message], agent: str, seed: int | None = None
    ) -> NextReply:
        """For a chat's next reply. Evidence gives way to a long message."""
        tokenizer, settings = self.opened.base.tokenizer, self.opened.settings.answering
        asking = [message for message in chat if message.role == "user"][-1:]
        require(bool(asking), "A chat needs a message from the user.")
        prompt = chat_prompt(tokenizer, chat, [], settings)
        [(lines, evidence, delta)] = self.recall(asking, agent, in_chat=True)
        for first in range(len(lines)):
            with suppress(PromptTooLongError):
                prompt = chat_prompt(tokenizer, chat, lines[first:], settings)
                return NextReply(self._request(prompt, delta, settings, seed), evidence[first:])
        return NextReply(self._request(prompt, delta, settings, seed), [])

    def assistant_request(
        self, chat: Sequence[Message], agent: str, seed: int | None = None
    ) -> NextReply:
        """The same, but any reader takes a question about the user, where the model would guess."""
        last, uses = chat[-1], self.opened.settings.agent(agent)
        if (
            last.role == "user"
            and asks_for_own_fact(last.content)
            and (reader := reader_for(self.opened.base, uses))
        ):
            [(lines, evidence, _)] = self.recall([last], agent, in_chat=True)
            request = self._reader_request(reader, lines, last.content, seed)
            return NextReply(request, evidence, self.opened.settings.answering.context_tokens)
        return self.chat_request(chat, agent, seed)

    def _reader_request(
        self,
        reader: tuple[FastWeights, Template],
        lines: Sequence[str],
        question: str,
        seed: int | None,
    ) -> DecodeRequest:
        """With no evidence it is empty, which declines at no cost."""
        tokenizer, settings = self.opened.base.tokenizer, self.opened.settings.answering
        before, asked = reader_prompt(reader[1], tokenizer, lines, question)
        require_room(settings, len(prompt := before + asked))
        request = self._request(prompt * bool(lines), reader[0], settings, seed)
        return request._replace(stops=tokenizer.line_ends)

    def texts(self, requests: Iterable[DecodeRequest]) -> Iterator[str]:
        base, size = self.opened.base, self.opened.settings.answering.batch
        for row in finished_rows(base.model, requests, size):
            yield base.tokenizer.decode(row.tokens).strip()

    def pieces(self, reply: NextReply) -> Iterator[str]:
        text = ReplyText(self.opened.base.tokenizer, reader_tokens=reply.reader_tokens)
        rows = stream_rows(self.opened.base.model, [reply.request], 1)
        return filter(None, (text.more(row) for _, row in rows))

    def answers(self, questions: Sequence[str], agent: str, seed: int | None) -> Iterator[Reply]:
        """For questions that stand alone. With a trained reader, it answers from the evidence."""
        base, settings = self.opened.base, self.opened.settings.answering
        base.start_loading()
        tokenizer, waiting = base.tokenizer, deque[Recalled]()

        def request(question: str, recalled: Recalled) -> DecodeRequest:
            waiting.append(recalled)
            if reader:
                return self._reader_request(reader, recalled.lines, question, seed)
            prompt = chat_prompt(tokenizer, [Message("user", question)], recalled.lines, settings)
            return self._request(prompt, recalled.fast_weights, settings, seed)

        def recalled() -> Iterator[Recalled]:
            for first in range(0, len(questions), _RECALLED_TOGETHER):
                some = questions[first : first + _RECALLED_TOGETHER]
                yield from self.recall([Message("user", question) for question in some], agent)

        self._report("answering", 0, len(questions))
        found = recalled()
        first = list(islice(found, 1))  # before the reader, which must wait for the model
        reader = reader_for(base, uses := self.opened.settings.agent(agent))
        texts = self.texts(map(request, questions, chain(first, found)))
        for number, (question, text) in enumerate(zip(questions, texts, strict=True), 1):
            _, evidence, delta = waiting.popleft()
            known: bool | None = None if evidence or delta else False
            if reader:
                text, known = verdict(text)
            elif not uses.evidence and isinstance(delta, OpenSlots):
                known = bool(delta.openness[0] > 0)
            yield Reply(question, text, evidence, known)
            if number < len(questions):
                self._report("answering", number, len(questions))
