"""Samples rollouts together under `vmap`, each with its own Δ. Text is handled between calls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxmem.batching import bucket, take
from jaxmem.data.episodes import Episode, Question
from jaxmem.data.progress import silent
from jaxmem.evaluation.agent_specs import AgentSpec
from jaxmem.evaluation.episode_runner import EpisodeInputs
from jaxmem.evaluation.rows import inputs_for, joined_reply
from jaxmem.models.mesh import filling, rows_of
from jaxmem.models.processes import largest
from jaxmem.models.sharding import mesh_of, over_mesh
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.answering import Query
from jaxmem.rollout.episode import State, Step, Trajectory, answer, answer_prefix
from jaxmem.rollout.extraction import Action
from jaxmem.rollout.notes import Note, chunks_of
from jaxmem.rollout.params import Params
from jaxmem.rollout.prompts import with_notes
from jaxmem.rollout.scanning import Progress, run_scans, stacked
from jaxmem.rollout.text_io import QuestionBatch, ReadResult, TextAgent
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens, padded
from jaxmem.training.config import Training
from jaxmem.users.conversing import converse
from jaxmem.users.scene import Cast, Result, Scenario


class PaddingSpec(NamedTuple):
    """The padded shape of an episode's questions. One serves a whole run, which compiles once."""

    questions: int
    tokens: int
    notes: int

    def holds(self, query: Query, tokenizer: Tokenizer) -> bool:
        lengths = (len(tokenizer.encode(space + query.text.strip())) for space in ("", " "))
        preface = len(tokenizer.encode(f"{query.preface}\n")) if query.preface else 0
        return max(lengths) <= self.tokens and preface <= self.notes


QuizSource = Callable[[Sequence[str]], Sequence[Question]]
"""From the texts of the spans that a write read, to questions on them."""


class PlayedEpisode(NamedTuple):
    """One rollout on the host: its trajectory, notes and replies."""

    episode: Episode
    trajectory: Trajectory
    """On the host, without the steps in which nothing was sampled or written."""
    known: ReadResult
    """Without its state, so that no Δ is kept."""
    replies: Sequence[str] = ()
    cited: Sequence[Sequence[Note]] = ()
    """For each part of each question, the notes retrieved. With no retrieval, those it repeats."""
    quizzes: Sequence[Sequence[tuple[str, Question]]] = ()
    """For each write: the replies to its quiz, from the memory just after it."""
    result: Result | None = None
    transcript: Sequence[dict[str, Any]] = ()
    """These two are a dialogue's."""


class AnswerBatch(NamedTuple):
    """One episode's answers, as tokens and as text."""

    answers: Action
    prefix: Tokens
    questions: Tokens
    texts: list[str]
    cited: list[list[Note]]


def padding_for(
    agent: Agent, tokenizer: Tokenizer, episodes: Sequence[Episode], most: int
) -> PaddingSpec:
    """`most` questions of an episode are asked. Each process gives its share of the episodes."""
    parts = [question.parts or (question,) for e in episodes for question in e.questions]
    count = min(largest(len(e.questions) for e in episodes), most) * largest(map(len, parts))
    # A template may put a space before the question, which changes its tokens.
    texts = {space + q.text.strip() for q in chain(*parts) for space in ("", " ")}
    prefaces = {f"{q.preface}\n" for q in chain(*parts) if q.preface}
    longest, preface = (largest(len(tokenizer.encode(t)) for t in x) for x in (texts, prefaces))
    preface += len(tokenizer.encode(with_notes(["\n"], ""))) * agent.chats
    return PaddingSpec(
        count, longest, preface + agent.answering.evidence_tokens * bool(agent.evidence)
    )


def played_together(config: Training, mesh: Mesh | None) -> int:
    """One device takes at least a group. A mesh is for episodes that may be too large for that."""
    if mesh is None:
        return max(config.grpo.group, config.episode_batch)
    return config.episode_batch * rows_of(mesh)


def sampling_with(agent: Agent, sampler: Sampler) -> Agent:
    def changed(part: Any) -> Any:
        return part and replace(part, sampler=sampler)

    names = ("extraction", "summary", "managing", "acting")
    reading = replace(agent.reading, **{n: changed(getattr(agent.reading, n)) for n in names})
    return replace(agent, reading=reading, answering=replace(changed(agent.answering), flow=0.0))


def play(
    reader: TextAgent,
    episodes: Sequence[Episode],
    keys: Array,
    *,
    size: int,
    room: PaddingSpec,
    quiz: QuizSource | None = None,
) -> Iterator[PlayedEpisode]:
    """A rollout for each of up to `size` episodes and its key. No label reaches the agent."""
    all_inputs = [inputs_for(AgentSpec(reader.agent), episode) for episode in episodes]
    quizzes: list[list[Any]] = [[] for _ in episodes]
    watch = quiz and partial(_take_quizzes, reader, quiz, size, room, quizzes)
    known = _read(reader, all_inputs, keys, size, watch)
    queries = [[query for _, parts in m.questions for query in parts] for m in all_inputs]
    each = ask_together(reader, known, queries, size, room)
    for episode, had, asked, taken in zip(episodes, known, each, quizzes, strict=True):
        trajectory = Trajectory(
            _without_idle(had.steps), asked.answers, asked.prefix, questions=asked.questions
        )
        texts = iter(asked.texts)
        replies = [
            joined_reply(q, [next(texts) for _ in q.parts or [q]]) for q in episode.questions
        ]
        cited = asked.cited
        if not reader.agent.evidence:
            cited = [[n for n in had.notes if n.answer == text] for text in asked.texts]
        yield PlayedEpisode(episode, trajectory, _stateless(had), replies, cited, taken)


def play_dialogues(
    reader: TextAgent,
    episodes: Sequence[Episode],
    keys: Array,
    *,
    size: int,
    cast: Cast,
    scenario_of: Callable[[Episode], Scenario],
) -> Iterator[PlayedEpisode]:
    conversations = converse(reader, list(map(scenario_of, episodes)), keys, cast, size)
    for episode, conversation in zip(episodes, conversations, strict=True):
        had, performance = conversation.recollection(), conversation.performance
        trajectory = Trajectory(_without_idle(had.steps), None, jax.device_get(Tokens.empty(0)))
        result, transcript = performance.result, performance.scene.transcript
        yield PlayedEpisode(
            episode, trajectory, _stateless(had), result=result, transcript=transcript
        )


def _stateless(known: ReadResult) -> ReadResult:
    return replace(known, state=None)  # type: ignore[arg-type]


def _read(
    reader: TextAgent,
    all_inputs: Sequence[EpisodeInputs],
    keys: Array,
    size: int,
    watch: Callable[[list[ReadResult]], None] | None,
) -> list[ReadResult]:
    scans: list[Any] = []
    for n, (inputs, key) in enumerate(zip(all_inputs, keys, strict=True)):
        if n == 0 or inputs != all_inputs[n - 1]:  # a group's text is tokenised once
            scan = reader.scan(inputs.source, key, inputs.questions[0][0], None)
        scans.append(scan._replace(start=scan.start._replace(key=key)))

    def recollected(ends: Sequence[Progress]) -> list[ReadResult]:
        return list(map(reader.recollect, (m.source for m in all_inputs), scans, ends))

    def watched(now: Sequence[Progress]) -> None:
        if watch:
            watch(recollected(now))

    return recollected(run_scans(reader.params, scans, size, silent, watched))


def _take_quizzes(
    reader: TextAgent,
    quiz: QuizSource,
    size: int,
    room: PaddingSpec,
    taken: list[list[Any]],
    known: list[ReadResult],
) -> None:
    """Adds to `taken` for each episode that has just written. A segment is one step."""
    due: dict[int, list[Question]] = {}
    for n, had in enumerate(known):
        for chunk in chunks_of(had.steps)[len(taken[n]) :]:
            questions = quiz([reader.tokenizer.decode(had.spans[s].ids) for s in chunk])
            due[n] = [q for q in questions if room.holds(Query(q.text), reader.tokenizer)]
            taken[n].append([])
    if due := {n: questions for n, questions in due.items() if questions}:
        queries = [[Query(q.text) for q in questions] for questions in due.values()]
        each = ask_together(reader, [known[n] for n in due], queries, size, room)
        for (n, questions), asked in zip(due.items(), each, strict=True):
            taken[n][-1] = list(zip(asked.texts, questions, strict=True))


def ask_together(
    reader: TextAgent,
    known: Sequence[ReadResult],
    queries: Sequence[Sequence[Query]],
    size: int,
    room: PaddingSpec,
) -> list[AnswerBatch]:
    """Answers each `ReadResult`'s own questions, under its own Δ."""
    posed, mesh = list(map(reader.pose, known, queries)), mesh_of(reader.params.model)
    each = [_arrays(p, room) for p in posed + posed[:1] * (filling(mesh, size) - len(posed))]
    group = stacked(each)
    prefixes, answers = jax.device_get(answer_group(reader.agent, mesh, reader.params, *group))

    def asked(n: int, posed: QuestionBatch) -> AnswerBatch:
        rows = take(answers.generation.tokens, n).to_lists()[: len(posed.questions)]
        texts = [reader.tokenizer.decode(ids).strip() for ids in rows]
        return AnswerBatch(*take((answers, prefixes), n), each[n][1], texts, posed.cited)

    return [asked(*numbered) for numbered in enumerate(posed)]


def _arrays(posed: QuestionBatch, room: PaddingSpec) -> tuple[State, Any, Any]:
    padding: list[list[int]] = [[]] * (room.questions - len(posed.questions))
    questions = Tokens(*padded(posed.questions + padding, room.tokens))  # type: ignore[arg-type]
    notes = Tokens(*padded(posed.notes + padding, room.notes))  # type: ignore[arg-type]
    # Answers do not need these, and their shapes vary.
    return posed.state._replace(task=None, actions=None), questions, notes  # type: ignore[arg-type]


@partial(jax.jit, static_argnames=("agent", "mesh"))
def answer_group(
    agent: Agent, mesh: Mesh | None, params: Params, states: State, questions: Tokens, notes: Tokens
) -> Any:
    def one(params: Params, state: State, questions: Tokens, notes: Tokens) -> Any:
        return answer_prefix(agent, params, state), answer(agent, params, state, questions, notes)

    return over_mesh(one, mesh, params, states, questions, notes)


def _without_idle(steps: Step) -> Step:
    """Idle steps are all zeros, so some stay at the end to make one of a few lengths."""
    busy = steps.triggered
    if steps.action is not None:
        busy = busy | steps.action.prompts.mask.any((1, 2))
    count = int(busy.sum())

    def kept(x: np.ndarray) -> np.ndarray:
        return np.pad(x[busy], [(0, bucket(count, 1) - count)] + [(0, 0)] * (x.ndim - 1))

    return jax.tree.map(kept, steps)
