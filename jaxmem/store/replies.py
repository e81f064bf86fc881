"""Answers chats from a stored memory: retrieval, the prompt, and streamed decoding."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.batching import take
from jaxmem.data.episodes import Turn
from jaxmem.data.files import digest
from jaxmem.data.records import Message
from jaxmem.errors import require
from jaxmem.memory.bank import Bank, open_gate
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Delta, FastWeights
from jaxmem.models.slots import OpenSlots
from jaxmem.models.template import encode_conversation
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.evidence import EvidenceIndex, recalling
from jaxmem.rollout.prompts import with_notes
from jaxmem.rollout.reader import reader_prompt, verdict
from jaxmem.rollout.relevance import LONGEST_QUESTION, as_gate_input, gate_scores, recall_scores
from jaxmem.sampling.stream import stream_tokens
from jaxmem.store.entries import as_turn, notes_of
from jaxmem.store.log import Log
from jaxmem.store.opening import LoadedModel, reader_for
from jaxmem.store.persons import other_person
from jaxmem.store.settings import ChatConfig


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    lines: Sequence[str],
    settings: ChatConfig,
) -> list[int]:
    """The system messages, and as many of the last exchanges as fit. Evidence opens the last."""
    system = [message for message in messages if message.role == "system"]
    turns = [message for message in messages if message.role != "system"]
    asking = [number for number, turn in enumerate(turns) if turn.role == "user"]
    if lines:
        last = turns[asking[-1]]
        turns[asking[-1]] = last._replace(content=with_notes(lines, last.content))

    room, prompt = settings.context_tokens - settings.max_tokens, []
    for first in sorted({0, *asking}, reverse=True):
        shown = [{"role": m.role, "content": m.content.strip()} for m in system + turns[first:]]
        longer, _ = encode_conversation(tokenizer, shown, reply=True)
        if len(longer) > room:
            break
        prompt = longer
    _require_room(settings, len(prompt or longer))
    return prompt


def _require_room(settings: ChatConfig, tokens: int) -> None:
    require(
        tokens <= (room := settings.context_tokens - settings.max_tokens),
        f"The last message, with its evidence, makes a prompt of {tokens} tokens, and there "
        f"is room for {room}. Shorten it, or raise answering.context_tokens.",
    )


class UserPrompts(NamedTuple):
    fast_weights: FastWeights | Bank
    prompts: Sequence[list[int]]
    questions: Sequence[tuple[str, str]]
    """For each prompt, what the gate reads, in two wordings. An empty one opens nothing."""
    seed: int


def _opened(base: LoadedModel, user: UserPrompts, rows: int) -> Delta:
    """Δ for so many rows. Of a question's wordings, the one that is nearer to a slot counts."""
    if not isinstance(user.fast_weights, Bank):
        return user.fast_weights
    questions = as_gate_input(
        base.tokenizer, [x for both in user.questions for x in both], 2 * rows
    )
    slots = open_gate(base.model, user.fast_weights, questions)
    assert isinstance(slots, OpenSlots)
    return take(slots, 2 * np.arange(rows) + np.asarray(slots.nearest).reshape(rows, 2).argmax(1))


def stream_replies(
    base: LoadedModel,
    settings: ChatConfig,
    users: Sequence[UserPrompts],
    reader: Decoder | None = None,
) -> Iterator[list[str]]:
    """Yields all replies so far, user by user. Users have Δs of one shape, and as many prompts.

    A `reader` takes the place of θ₀, and replies with one line.
    """

    def padded(count: int) -> int:
        """Few sizes, so that few are compiled."""
        return min(1 << (count - 1).bit_length(), settings.batch)

    count, each = len(users), len(users[0].prompts)
    rows = padded(each)
    users = [*users, *[users[0]._replace(prompts=[], questions=[])] * (padded(count) - count)]
    prompts = [[*user.prompts, *[[]] * (rows - len(user.prompts))] for user in users]
    seeds = [
        [int(digest(user.seed, ids)[:7], 16) for ids in row]
        for user, row in zip(users, prompts, strict=True)
    ]
    steps = stream_tokens(
        base.model if reader is None else reader,
        jax.tree.map(lambda *xs: jnp.stack(xs), *(_opened(base, user, rows) for user in users)),
        prompts,
        np.array(seeds, np.int32),
        context=settings.context_tokens,
        max_tokens=settings.max_tokens,
        stops=base.tokenizer.stop_tokens if reader is None else base.tokenizer.line_ends,
        sampler=settings.sampler,
    )
    replies: list[list[int]] = [[] for _ in range(count * each)]
    yield [""] * len(replies)
    for tokens in steps:
        for reply, token in zip(replies, tokens[:count, :each].flat, strict=True):
            reply += [int(token)] * (int(token) >= 0)
        yield [base.tokenizer.decode(reply).strip() for reply in replies]


def index_of(log: Log, agent: Agent, tokenizer: Tokenizer, roles: Sequence[str]) -> EvidenceIndex:
    """Its turns are the log's entries."""
    entries, sources = [entry for _, entry in log.entries()], [part.source for part in log.parts]
    hidden = {"system"} - {*roles}
    turns = [Turn("") if entry.role in hidden else as_turn(entry, roles) for entry in entries]
    # A file's answers were given together, in however many edits it got them.
    first = {source: step for step, source in reversed(list(enumerate(sources)))}
    notes = [note._replace(step=first[sources[note.step]]) for note in notes_of(log)]
    return EvidenceIndex(agent, tokenizer, turns, notes)


class ChatRequest(NamedTuple):
    """One user's chats, with the parts of their memory that the agent uses."""

    chats: Sequence[Sequence[Message]]
    fast_weights: FastWeights | Bank
    evidence: EvidenceIndex | None
    log: Log
    seed: int

    @property
    def _asking(self) -> list[Message]:
        asked = [[m for m in chat if m.role == "user"] for chat in self.chats]
        require(all(asked), "A chat needs a message from the user.")
        return [messages[-1] for messages in asked]

    @property
    def questions(self) -> list[str]:
        return [message.content for message in self._asking]

    @property
    def wordings(self) -> list[tuple[str, str]]:
        """Each question, and its other person. "I" is its sender, or else the only named user."""
        names = {entry.name for _, entry in self.log.entries() if entry.role == "user"} - {""}
        owner = names.pop() if len(names) == 1 else ""
        return [(m.content, other_person(m.content, m.name or owner)) for m in self._asking]


def _scores(base: LoadedModel, settings: ChatConfig, request: ChatRequest) -> list[Any]:
    """Δ's score for each note, from each chat's last user message alone."""
    assert request.evidence is not None
    delta, notes = request.fast_weights, request.evidence.all_notes
    if isinstance(delta, Bank):
        wordings = [text for both in request.wordings for text in both]
        scores = gate_scores(base.model, base.tokenizer, delta, notes, wordings)
        return list(np.maximum(scores[::2], scores[1::2]))
    if not delta:
        return [None] * len(request.chats)

    def bare(question: str) -> list[int]:
        fits = len(base.tokenizer.encode(question)) <= LONGEST_QUESTION
        return (
            chat_prompt(base.tokenizer, [Message("user", question)], [], settings) if fits else []
        )

    user = UserPrompts(delta, list(map(bare, request.questions)), [], request.seed)
    return list(recall_scores(notes, whole(stream_replies(base, recalling(settings), [user]))))


def find_evidence(base: LoadedModel, settings: ChatConfig, request: ChatRequest) -> list[list[str]]:
    """The lines for each chat."""
    if request.evidence is None:
        return [[] for _ in request.questions]
    return list(map(request.evidence.find, request.questions, _scores(base, settings, request)))


def answer(
    base: LoadedModel, settings: ChatConfig, agent: Agent, request: ChatRequest
) -> list[tuple[str, list[str], bool | None]]:
    """For questions that stand alone: each answer, its evidence, and whether it is known."""
    tokenizer, count = base.tokenizer, len(request.chats)
    if not (reader := reader_for(base, agent)):
        replies, evidence = respond(base, settings, [request])
        known: list[bool | None] = [None if lines else False for lines in evidence]
        if request.evidence is None and request.fast_weights:
            user = UserPrompts(request.fast_weights, [], request.wordings, request.seed)
            slots = _opened(base, user, min(1 << (count - 1).bit_length(), settings.batch))
            is_open = slots.openness > 0 if isinstance(slots, OpenSlots) else np.full(count, None)
            known = is_open.tolist()
        return list(zip(whole(replies), evidence, known, strict=False))

    model, template = reader
    evidence = find_evidence(base, settings, request)
    prompts = [
        [token for part in reader_prompt(template, tokenizer, *both) for token in part]
        for both in zip(evidence, request.questions, strict=True)
    ]
    _require_room(settings, max(map(len, prompts)))
    user = UserPrompts(
        {}, [p * bool(x) for p, x in zip(prompts, evidence, strict=True)], [], request.seed
    )
    verdicts = map(verdict, whole(stream_replies(base, settings, [user], model)))
    return [(text, lines, known) for (text, known), lines in zip(verdicts, evidence, strict=True)]


def respond(
    base: LoadedModel, settings: ChatConfig, batch: Sequence[ChatRequest]
) -> tuple[Iterator[list[str]], list[list[str]]]:
    """The replies as they grow, and their evidence. Prompts with evidence run under θ₀ alone."""
    evidence = [lines for request in batch for lines in find_evidence(base, settings, request)]
    shown = iter(evidence)

    def user(request: ChatRequest) -> UserPrompts:
        prompts = [chat_prompt(base.tokenizer, c, next(shown), settings) for c in request.chats]
        delta, wordings = request.fast_weights, [] if request.evidence else request.wordings
        # A shut gate or zeros, and not nothing, so that one compilation serves both passes.
        if request.evidence and not isinstance(delta, Bank):
            delta = jax.tree.map(jnp.zeros_like, delta)
        return UserPrompts(delta, prompts, wordings, request.seed)

    return stream_replies(base, settings, list(map(user, batch))), evidence


def whole(replies: Iterator[list[str]]) -> list[str]:
    return deque(replies, maxlen=1)[0]


def pieces(texts: Iterator[str]) -> Iterator[str]:
    """What each text adds to the one before. A character that lacks some bytes waits for them."""
    shown = text = ""
    for text in texts:
        if len(ready := text.rstrip("\ufffd").rstrip()) > len(shown):
            yield ready[len(shown) :]
            shown = ready
    if len(text) > len(shown):
        yield text[len(shown) :]
