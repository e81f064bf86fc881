"""Answers questions in batches of few shapes, from their text and their evidence."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxmem.batching import bucket
from jaxmem.data.episodes import Turn
from jaxmem.data.progress import Report
from jaxmem.errors import require
from jaxmem.memory.bank import open_gate
from jaxmem.memory.rule import MemoryState
from jaxmem.models.decoder import Decoder
from jaxmem.models.mesh import filling
from jaxmem.models.sharding import in_parts, mesh_of
from jaxmem.models.slots import OpenSlots
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout import episode
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.episode import State
from jaxmem.rollout.extraction import Action
from jaxmem.rollout.params import Params
from jaxmem.rollout.prompts import READ_TRAINED, with_notes
from jaxmem.rollout.reader import Reader, reading_model
from jaxmem.sampling.constraints import StopLaterAt
from jaxmem.tokens import Tokens


class Query(NamedTuple):
    """A question, with what goes before it."""

    text: str
    preface: str = ""
    """Left out where the prompt holds the question alone, because Δ was written for that."""
    gold: Sequence[Turn] = ()
    """For `oracle`."""


class Answer(NamedTuple):
    """A reply, with its evidence lines and the length of its prompt."""

    text: str
    evidence: list[str]
    prompt_tokens: int
    sources: Sequence[Turn] = ()
    """The turns that the evidence is from."""
    gate_shut: bool | None = None
    """No slot was near the question, so the reply is θ₀'s. None where it met no gate."""
    known: bool | None = None
    """Whether the trained reader found an answer in the evidence. None with no such reader."""


@dataclass(frozen=True)
class Answerer:
    """A model with the prompt that it answers under."""

    agent: Agent
    params: Params
    tokenizer: Tokenizer

    def with_reader(self, reader: Reader) -> "Answerer":
        prompts = replace(self.agent.prompts, read=READ_TRAINED, recall=READ_TRAINED)
        model = reading_model(self.params.model, reader.adapter)
        params = self.params._replace(model=model, template=reader.template, stop=reader.stop)
        return Answerer(replace(self.agent, prompts=prompts), params, self.tokenizer)

    def tokenised(
        self, queries: Sequence[Query], found: Sequence[list[str]], *, prefaced: bool
    ) -> tuple[list[list[int]], list[list[int]]]:
        """The questions, and what goes before each."""
        tokenizer, asked, notes = self.tokenizer, [], []
        for query, evidence in zip(queries, found, strict=True):
            lines = evidence + [f"{query.preface}\n"] * bool(query.preface and prefaced)
            question = self.params.template.encode(tokenizer, "question", query.text.strip())
            before = [token for line in lines for token in tokenizer.encode(line)]
            if self.agent.chats:  # a message is tokenised whole
                message = tokenizer.encode(with_notes(lines, query.text))
                before, question = message[: -len(question)], message[-len(question) :]
            notes.append(before)
            asked.append(question)
        return asked, notes

    def answer(
        self, state: State, asked: list[list[int]], notes: list[list[int]], report: Report
    ) -> list[Answer]:
        """Each reply, without its evidence."""
        agent, params, limit = self.agent, self.params, self.params.model.config.max_positions
        longest, most_notes = (max(map(len, rows), default=0) for rows in (asked, notes))
        require(longest <= limit, f"A question of {longest} tokens is past the model's {limit}.")
        if not agent.prompt.chat:  # after "Answer:", a model often goes on in a new line
            params = params._replace(stop=StopLaterAt(params.stop.stops))
        size = min(agent.answering.batch, bucket(len(asked), 4) if len(asked) > 1 else 1)
        # A few questions are padded to a width that later calls can reuse. A full batch is not.
        width = bucket(longest, 16 if size == agent.answering.batch else 32)
        room, budget = bucket(most_notes), agent.answering.evidence_tokens
        room = min(room, budget) if most_notes <= budget else room
        if len(asked) == 1:  # a benchmark may have hundreds of these, each of another length
            width = bucket(longest, 64)
            room = bucket(most_notes, min(2 * budget, 512) if agent.evidence else 32)
        size = filling(mesh := mesh_of(params.model), size)
        shared = int(episode.answer_prefix(agent, params, state).length)

        replies = []
        for first in range(0, len(asked), size):
            report("answering", first, len(asked))
            mine = slice(first, first + size)
            padding: list[list[int]] = [[]] * (size - len(asked[mine]))
            (prompts, generation), shut = _answer_on(mesh)(
                agent,
                params,
                state,
                Tokens.batch(asked[mine] + padding, width),
                Tokens.batch(notes[mine] + padding, room) if agent.evidence or most_notes else None,
                first + jnp.arange(size),
            )
            gates = [None] * size if shut is None else shut.tolist()
            rows = zip(generation.tokens.to_lists(), prompts.to_lists(), gates, strict=True)
            replies += [
                Answer(self.tokenizer.decode(reply).strip(), [], shared + len(prompt), (), gate)
                for reply, prompt, gate in rows
                if prompt
            ]
        warn_if_too_long(params.model, max((reply.prompt_tokens for reply in replies), default=0))
        return replies


def warn_if_too_long(model: Decoder, tokens: int) -> None:
    if tokens > (limit := model.config.max_positions):
        logging.getLogger(__name__).warning(
            "A prompt of %d tokens is past this model's context of %d.", tokens, limit
        )


def as_queries(questions: Sequence[str | Query]) -> list[Query]:
    require(not isinstance(questions, str | Query), "Pass a list of questions, not one.")
    queries = [Query(q) if isinstance(q, str) else q for q in questions]
    require(all(query.text.strip() for query in queries), "A question is empty.")
    return queries


def _answer_on(mesh: Mesh | None) -> Callable[..., tuple[Action, Array | None]]:
    return partial(_answer_in_parts, mesh) if mesh else _open_and_answer


def _open_and_answer(
    agent: Agent, params: Params, state: State, questions: Tokens, *rows: Any
) -> tuple[Action, Array | None]:
    """`episode.answer`, and where the gate stayed shut."""
    delta = open_gate(params.model, state.memory.fast_weights, questions)
    state = state._replace(memory=MemoryState(delta))
    shut = delta.openness == 0 if isinstance(delta, OpenSlots) else None
    return episode.answer(agent, params, state, questions, *rows), shut


@partial(jax.jit, static_argnames=("mesh", "agent"))
def _answer_in_parts(
    mesh: Mesh, agent: Agent, params: Params, state: State, *rows: Any
) -> tuple[Action, Array | None]:
    """Answers one episode's questions, sharded over the rows of the mesh."""
    return in_parts(
        lambda both, *part: _open_and_answer(agent, *both, *part), mesh, (params, state), *rows
    )
