"""The text interface to an episode: reads turns and answers questions, and can resume."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxmem.batching import bucket, take
from jaxmem.data.episodes import Task, Turn
from jaxmem.data.progress import Report, silent, within
from jaxmem.envs.host import HostEnvironment, cue_segments
from jaxmem.envs.spans import Span, contexts_of, cut_spans, ready_pairs, with_contexts
from jaxmem.envs.stream import StreamShape, stream_segments
from jaxmem.errors import require
from jaxmem.memory.bank import Bank
from jaxmem.memory.gated import Gated
from jaxmem.memory.rows import Pairs, WriteBatch, encode_pairs, make_lesson
from jaxmem.memory.rule import MemoryState, WriteReport
from jaxmem.models.decoder import Decoder
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout import episode
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.answering import Answer, Answerer, Query, as_queries, warn_if_too_long
from jaxmem.rollout.episode import State, Step
from jaxmem.rollout.evidence import EvidenceIndex, recalling
from jaxmem.rollout.notes import (
    Note,
    chunks_of,
    managed_notes,
    pair_notes,
    pairs_by_span,
    with_corrections,
)
from jaxmem.rollout.params import Params, prepare
from jaxmem.rollout.reader import make_reader, verdict
from jaxmem.rollout.relevance import gate_scores, recall_scores
from jaxmem.rollout.scanning import Progress, Scan, describe_scan, run_scans
from jaxmem.tokens import Tokens

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadResult:
    """An agent's state, trajectory and notes after reading."""

    turns: Sequence[Turn]
    state: State
    steps: Step
    """The trajectory of the reading, on the host."""
    pairs: Pairs | None
    """[spans, pairs_per_span]: pass them to another agent's `read`, and it need not extract."""
    notes: list[Note]
    seconds: float
    actions: Sequence[str] = ()
    summary: str = ""
    spans: Sequence[Span] = ()


class QuestionBatch(NamedTuple):
    """Questions with their evidence, ready for `episode.answer`."""

    state: State
    questions: list[list[int]]
    notes: list[list[int]]
    lines: list[list[str]]
    """The evidence in each question's notes."""
    sources: list[list[Turn]]
    cited: list[list[Note]]


@dataclass(frozen=True)
class TextAgent:
    """An agent that takes and gives strings."""

    agent: Agent
    params: Params
    tokenizer: Tokenizer

    @classmethod
    def create(cls, agent: Agent, model: Decoder, tokenizer: Tokenizer, key: Array) -> "TextAgent":
        """Prepares an agent's prompts and write rule, which may calibrate on the model.

        Args:
            agent: the configuration, from `make_agent`.
            model: θ₀.
            tokenizer: the model's tokenizer.
            key: the PRNG key for the rule's parameters.

        Returns:
            An agent that serves any number of reads.
        """
        return cls(agent, jax.block_until_ready(prepare(agent, model, tokenizer, key)), tokenizer)

    def read(
        self,
        turns: Sequence[Turn],
        key: Array,
        *,
        question: str | None = None,
        pairs: Pairs | None = None,
        snapshot: str | Path | None = None,
        report: Report = silent,
    ) -> ReadResult:
        """Reads turns into an empty memory, a segment at a time.

        Args:
            turns: the text to read, in order.
            key: the episode's PRNG key.
            question: the task, for question-aware extraction.
            pairs: another result's `pairs`, from the same turns and span size, to skip extraction.
            snapshot: a file to save to after each segment. If it exists, reading resumes from it.
                One of another text, key or settings is refused; the model is not checked.
            report: a progress callback, called with the stage, the parts done and their total.

        Returns:
            The final `state` with Δ, the trajectory `steps`, and the `notes`. Pass it to `ask`.
        """
        scan = self.scan(turns, key, question, snapshot, pairs)
        [end] = run_scans(self.params, [scan], 1, report)
        return self.recollect(turns, scan, end)

    def act(
        self,
        task: Task,
        key: Array,
        *,
        question: str | None = None,
        snapshot: str | Path | None = None,
        report: Report = silent,
    ) -> ReadResult:
        """As `read`, but the agent takes an action at each step, and reads the tool's reply.

        Args:
            task: the tool, and a cue for each action.
            key: the episode's PRNG key.
            question: the question, for question-aware extraction.
            snapshot: a file to save to and resume from, as for `read`.
            report: a progress callback, called with the stage, the parts done and their total.

        Returns:
            What `read` returns, with the `actions` and, as `turns`, the tool's replies.
        """
        scan = self.scan(task, key, question, snapshot)
        [end] = run_scans(self.params, [scan], 1, report)
        return self.recollect(task, scan, end)

    def scan(
        self,
        source: Sequence[Turn] | Task,
        key: Array,
        question: str | None,
        snapshot: str | Path | None,
        pairs: Pairs | None = None,
    ) -> Scan:
        """Tokenises an episode and builds its initial state, without running it.

        Args:
            source: turns to read, or a task to act in.
            key: the episode's PRNG key.
            question: the question for question-aware extraction, or None.
            snapshot: a file to save to and resume from, or None.
            pairs: pairs to use in place of extraction, [spans, pairs_per_span].

        Returns:
            The configuration, initial state and input segments, for `run_scans`.
        """
        reading, shown = self.agent.reading, self._task(question)
        if isinstance(source, Task):
            require(bool(source.cues), "A task needs a cue for each of its turns.")
            acting = replace(reading, environment=self._environment(source))
            encode = partial(self.params.actor.template.encode, self.tokenizer, "task")
            cues = list(map(encode, source.cues))
            turns = cue_segments(source, cues, reading.segment_steps)
            state = episode.start(acting, self.params, turns[0], key, shown, len(cues))
            described = describe_scan(reading, (source.number, cues), state)
            return Scan(acting, state, turns, [], described, snapshot)

        require(all(isinstance(turn, Turn) for turn in source), "Pass each text as a Turn(text).")
        spans = cut_spans(source, self.tokenizer, reading.shape)
        if pairs is None and reading.extraction and any(span.pairs for span in spans):
            require(all(turn.pair for turn in source), "Give every turn a ready pair, or none.")
            given = (Note(*p, n, span.time) for n, span in enumerate(spans) for p in span.pairs)
            pairs = self.ready_pairs(given, len(spans))
        require(
            pairs is None or len(pairs.sources) == len(spans),
            "The ready pairs come from other turns, or from another span_tokens.",
        )
        if pairs is not None and isinstance(reading.rule, Gated):
            # A pair that came with its turn stands alone, as one in a file of pairs does.
            texts = zip(spans, contexts_of(spans), strict=True)
            each = [[] if source[span.turns[-1]].pair else ids for span, ids in texts]
            pairs = with_contexts(
                pairs, [ids for ids in each for _ in range(pairs.sources.shape[1])]
            )
        ids = [span.ids for span in spans]
        segments = stream_segments(ids, reading.shape, reading.segment_steps, pairs)
        state = episode.start(reading, self.params, segments[0], key, shown)
        if pairs is not None:  # all at once, so that one size of bank is compiled
            room = episode.room_for(reading, pairs, len(segments))
            state = state._replace(memory=state.memory.with_room(*room))
        return Scan(reading, state, segments, spans, describe_scan(reading, spans, state), snapshot)

    def ready_pairs(self, notes: Iterable[Note], spans: int, per_span: int = 1) -> Pairs:
        """Tokenises notes for `read`. A new answer also goes under its question's earlier wordings.

        Args:
            notes: pairs as text, each with the number of its span.
            spans: the number of spans in the episode.
            per_span: the least number of columns.

        Returns:
            Pairs of shape [spans, pairs_per_span], padded with empty ones.
        """
        by_span: list[list[tuple[str, str]]] = [[] for _ in range(spans)]
        for note in with_corrections(notes):
            by_span[note.span].append((note.question, note.answer))
        return ready_pairs(by_span, self.tokenizer, not self.agent.chats, (per_span, 16, 16))

    def write(self, memory: MemoryState | None, pairs: Pairs) -> tuple[MemoryState, WriteReport]:
        """Writes ready pairs in one write, by running an episode of one span.

        Args:
            memory: the memory to add to. None starts from an empty one.
            pairs: a table of shape [1, pairs], as from `ready_pairs`.

        Returns:
            The new memory, and the write's report.
        """
        reading = replace(self.agent.reading, shape=StreamShape(1, 1), segment_steps=2)
        if pairs.contexts is None:
            pairs = with_contexts(pairs, [[]] * pairs.sources.size)
        [segment] = stream_segments([[0]], reading.shape, reading.segment_steps, pairs)
        state = episode.start(reading, self.params, segment, jax.random.key(0))
        state = state._replace(memory=memory or state.memory)
        state, steps = episode.read(reading, self.params, state, segment)
        return state.memory, take(jax.device_get(steps.write), -1)

    def _environment(self, task: Task) -> HostEnvironment:
        return HostEnvironment(task.tool, self.tokenizer, self.agent.reading.shape)

    def recollect(self, source: Sequence[Turn] | Task, scan: Scan, end: Progress) -> ReadResult:
        """Decodes a finished scan's notes, summary and actions to text.

        Args:
            source: the turns or the task that `scan` was built from.
            scan: the result of `TextAgent.scan`.
            end: the result of `run_scans` for it.

        Returns:
            What `read` or `act` returns.
        """
        actions: Sequence[str] = ()
        if isinstance(source, Task):
            environment = self._environment(source)
            turns, spans = environment.transcript(source.number, end.state.actions)
            actions = environment.texts(end.state.actions)
        else:
            turns, spans = list(source), list(scan.spans)
        steps = jax.device_get(end.steps)
        self._warn_of_trouble(steps)
        table = None if steps.pairs is None else pairs_by_span(steps.pairs, len(spans))
        notes = (
            []
            if table is None
            else pair_notes(table, chunks_of(steps), turns, spans, self.tokenizer)
        )
        if end.state.notebook is not None:
            notes = managed_notes(end.state.notebook, steps, turns, spans, self.tokenizer)
        kept = end.state.earlier.to_lists()[0] if self.agent.reading.summary else []
        summary = self.tokenizer.decode(kept).strip()
        seconds = float(end.seconds)
        return ReadResult(turns, end.state, steps, table, notes, seconds, actions, summary, spans)

    def ask(
        self, recollection: ReadResult, questions: Sequence[str | Query], report: Report = silent
    ) -> list[Answer]:
        """Answers questions from what the agent has read.

        Args:
            recollection: the result of `read` or `act`.
            questions: strings, or `Query`s with a preface or gold turns.
            report: a progress callback, called with the stage, the parts done and their total.

        Returns:
            For each question, the reply's `text`, its `evidence` and `sources`, and the number of
                `prompt_tokens`.
        """
        queries = as_queries(questions)
        if reader := self._reader:
            state, evidence, found = self._retrieve(recollection, queries, report)
            replies = reader.answer(state, *reader.tokenised(queries, found, prefaced=True), report)
            verdicts = ((reply, *verdict(reply.text)) for reply in replies)
            replies = [reply._replace(text=text, known=known) for reply, text, known in verdicts]
            sources = list(map(evidence.sources, found))
        else:
            state, asked, notes, found, sources, _ = self.pose(recollection, queries, report)
            replies = self._answerer.answer(state, asked, notes, report)
        each = zip(replies, found, sources, strict=True)
        return [reply._replace(evidence=lines, sources=turns) for reply, lines, turns in each]

    @property
    def _answerer(self) -> Answerer:
        return Answerer(self.agent, self.params, self.tokenizer)

    @cached_property
    def _reader(self) -> Answerer | None:
        reader = make_reader(self.agent, self.params.model, self.tokenizer)
        return reader and self._answerer.with_reader(reader)

    def pose(
        self, recollection: ReadResult, questions: Sequence[str | Query], report: Report = silent
    ) -> QuestionBatch:
        """Retrieves evidence and tokenises the questions: the first half of `ask`.

        An agent that both writes and retrieves ranks evidence with Δ, and answers under θ₀ alone.

        Args:
            recollection: the result of `read` or `act`.
            questions: strings, or `Query`s with a preface or gold turns.
            report: a progress callback, called with the stage, the parts done and their total.

        Returns:
            The `state` to answer under, the token ids of the `questions` and of the `notes` before
                them, and each question's evidence (`lines`, `sources`, `cited`).
        """
        queries = as_queries(questions)
        state, evidence, found = self._retrieve(recollection, queries, report)
        bare = state.memory.fast_weights and not self.agent.shows_context
        asked, notes = self._answerer.tokenised(queries, found, prefaced=not bare)
        sources, cited = list(map(evidence.sources, found)), list(map(evidence.notes, found))
        return QuestionBatch(state, asked, notes, found, sources, cited)

    def _retrieve(
        self, known: ReadResult, queries: Sequence[Query], report: Report
    ) -> tuple[State, EvidenceIndex, list[list[str]]]:
        """The state to answer under, the index, and each question's lines."""
        evidence = EvidenceIndex(self.agent, self.tokenizer, known.turns, known.notes)
        scores: Iterable[np.ndarray | None] = [None] * len(queries)
        state = known.state
        if self.agent.evidence and state.memory.fast_weights:
            scores = self._scores(known, evidence.all_notes, queries, report)
            # Δ is trained on bare questions and is unreliable after notes, so those use θ₀ alone.
            state = state._replace(memory=MemoryState({}))
        found = [evidence.find(q.text, x, q.gold) for q, x in zip(queries, scores, strict=True)]
        return state, evidence, found

    def _scores(
        self, known: ReadResult, notes: Sequence[Note], queries: Sequence[Query], report: Report
    ) -> np.ndarray:
        """Δ's, [queries, notes]."""
        if isinstance(delta := known.state.memory.fast_weights, Bank):
            texts = [query.text for query in queries]
            return gate_scores(self.params.model, self.tokenizer, delta, notes, texts)
        alone = replace(self.agent, answering=recalling(self.agent.answering), evidence=())
        answers = replace(self, agent=alone).ask(known, queries, within("from the weights", report))
        return recall_scores(notes, [answer.text for answer in answers])

    def lesson(self, pairs: Sequence[tuple[str, str]]) -> WriteBatch:
        """Tokenises pairs as training rows under this agent's prompt.

        Args:
            pairs: one or more (question, answer) strings.

        Returns:
            A batch with a row for each pair, for `write_all` or `quiz`.
        """
        require(bool(pairs), "A lesson needs at least one pair.")
        encoded = encode_pairs(self.tokenizer, pairs, not self.agent.chats)
        return make_lesson(self.params.template, self.params.end, encoded)

    def _task(self, question: str | None) -> Tokens | None:
        if not self.agent.reading.question_aware:
            return None
        require(question is not None, "Question-aware reading needs the question beforehand.")
        ids = self.tokenizer.encode(self.agent.prompts.task.replace("{question}", question or ""))
        return Tokens.of(ids, bucket(len(ids), 48))

    def _warn_of_trouble(self, steps: Step) -> None:
        if steps.write is not None and (count := int(steps.write.rejected.sum())):
            _log.warning(
                "%s: %d writes were not finite, and were rejected.", self.agent.name, count
            )
        if steps.extraction is not None and self.params.extractor is not None:
            shown = steps.extraction.prompts.mask.sum(-1).max(initial=0)
            head = self.params.extractor.template.head
            warn_if_too_long(self.params.model, head.width + int(shown))
