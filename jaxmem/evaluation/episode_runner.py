"""Runs several agents on one episode, sharing extraction and reading between them."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxmem import __version__
from jaxmem.data.arrays import load_snapshot, save_snapshot
from jaxmem.data.cache import cache_folder
from jaxmem.data.endpoint import Endpoint
from jaxmem.data.episodes import Task, Turn
from jaxmem.data.files import checksum, digest, sha256
from jaxmem.data.progress import Report, within
from jaxmem.envs.spans import cut_spans
from jaxmem.errors import InputError
from jaxmem.memory.rows import Pairs
from jaxmem.models.decoder import Decoder
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.answering import Answer, Query
from jaxmem.rollout.extractors import adapter_file
from jaxmem.rollout.notes import Note, pair_notes
from jaxmem.rollout.params import Params, prepare_once
from jaxmem.rollout.remote import EXTRACTOR, remote_pairs
from jaxmem.rollout.scanning import describe_reading, run_scans
from jaxmem.rollout.text_io import ReadResult, TextAgent
from jaxmem.settings import describe
from jaxmem.tokens import Tokens

_EXTRACTION_FORMAT = 3


class EpisodeInputs(NamedTuple):
    """All that an agent is given of an episode. It holds no label, unless it is for `oracle`."""

    name: str
    """Seeds the samples."""
    source: Sequence[Turn] | Task
    questions: Sequence[tuple[str, Sequence[Query]]]
    """Each question's whole text, and the parts in which it is asked."""


class Outcome(NamedTuple):
    """An agent's answers to one question, with what it read and noted."""

    answers: list[Answer]
    """Of each part of a question."""
    turns: Sequence[Turn]
    notes: Sequence[Note]
    actions: Sequence[str]
    summary: str


class _ReadJob(NamedTuple):
    """One reading, and the questions that are answered from it."""

    inputs: EpisodeInputs
    key: Array
    scratch: Path

    @property
    def question(self) -> str:
        return self.inputs.questions[0][0]


@dataclass
class EpisodeRunner:
    """Runs agents over one model, and caches their prepared parameters."""

    model: Decoder
    tokenizer: Tokenizer
    fingerprint: str
    seed: int
    extractor: Endpoint = EXTRACTOR
    _prepared: dict[Any, Params] = field(default_factory=dict)

    def run(
        self, agent: Agent, inputs: EpisodeInputs, scratch: Path, report: Report
    ) -> tuple[list[Outcome], dict[str, float]]:
        """An outcome for each question, and the costs. `scratch` holds and shares the readings."""
        jobs, each = self._jobs(agent, inputs, scratch), []
        for number, job in enumerate(jobs, 1):
            name = f"question {number} of {len(jobs)}"
            each.append(self._run_job(agent, job, within(name, report) if jobs[1:] else report))
        outcomes, costs = zip(*each, strict=True)
        return list(chain(*outcomes)), {name: sum(c[name] for c in costs) for name in costs[0]}

    def read_together(
        self, agent: Agent, episodes: Sequence[tuple[EpisodeInputs, Path]], report: Report
    ) -> None:
        """Reads in groups of `episode_batch`, and leaves the results where `run` finds them."""
        jobs = [s for inputs, at in episodes for s in self._jobs(agent, inputs, at)]
        missing = [
            job._replace(scratch=job.scratch / "extraction")
            for job in jobs
            if (path := self._pairs_file(agent, job)) and not path.exists()
        ]
        if missing and not self.extractor.url:
            extractor, progress = _extractor(agent), within("pairs", report)
            self._read_groups(extractor, missing, lambda _: None, progress)
        self._read_groups(agent, jobs, lambda s: self._shared_pairs(agent, s, report)[0], report)

    def _read_groups(
        self,
        agent: Agent,
        jobs: Sequence[_ReadJob],
        pairs_of: Callable[[_ReadJob], Pairs | None],
        report: Report,
    ) -> None:
        reader, size = self.text_agent(agent, report), agent.episode_batch
        distinct = list({self._snapshot(agent, s.scratch): s for s in jobs}.items())
        for first in range(0, len(distinct), size):
            scans = [
                reader.scan(s.inputs.source, s.key, s.question, path, pairs_of(s))
                for path, s in distinct[first : first + size]
            ]
            name = f"{first + 1} to {first + len(scans)} of {len(distinct)} together"
            run_scans(reader.params, scans, size, within(name, report))

    def _jobs(self, agent: Agent, inputs: EpisodeInputs, scratch: Path) -> list[_ReadJob]:
        key = jax.random.fold_in(seed_key(self.seed), checksum(inputs.name))
        if not agent.reading.question_aware:
            return [_ReadJob(inputs, key, scratch)]
        return [
            _ReadJob(
                inputs._replace(questions=[question]),
                jax.random.fold_in(key, number),
                scratch / f"{number}-{checksum(question[0])}",
            )
            for number, question in enumerate(inputs.questions)
        ]

    def _run_job(
        self, agent: Agent, job: _ReadJob, report: Report
    ) -> tuple[list[Outcome], dict[str, float]]:
        inputs, key, scratch = job
        reader, source, seconds = self.text_agent(agent, report), inputs.source, 0.0
        read: Callable[..., ReadResult]
        if isinstance(source, Task):
            read = partial(reader.act, source)
        else:
            pairs, seconds = self._shared_pairs(agent, job, report)
            read = partial(reader.read, source, pairs=pairs)
        snapshot = self._snapshot(agent, scratch)
        known = read(key, question=job.question, snapshot=snapshot, report=report)

        began = time.monotonic()
        answers = iter(
            reader.ask(known, [q for _, parts in inputs.questions for q in parts], report)
        )
        costs = {"seconds": seconds + known.seconds + time.monotonic() - began} | write_costs(known)
        had = known.turns, known.notes, known.actions, known.summary
        asked = (parts for _, parts in inputs.questions)
        return [Outcome([next(answers) for _ in parts], *had) for parts in asked], costs

    def _pairs_file(self, agent: Agent, job: _ReadJob) -> Path | None:
        """Pairs that depend on their spans alone are extracted once, for all agents and runs."""
        reading, extraction, turns = (
            agent.reading,
            agent.reading.extraction,
            job.inputs.source,
        )
        if extraction is None or not shares_pairs(agent):
            return None
        if isinstance(turns, Task) or any(turn.pair for turn in turns):
            return None
        name = digest(
            (_EXTRACTION_FORMAT, __version__),
            (self.fingerprint, self.model.dtype_name, jax.devices()[0].device_kind),
            (describe_reading(reading)["extraction"], describe(agent.prompts.extract)),
            (reading.shape.span_tokens, reading.shape.join_turns, describe(reading.environment)),
            jax.random.key_data(job.key).tolist() if extraction.sampler.temperature else None,
            [span.ids for span in cut_spans(turns, self.tokenizer, reading.shape)],
            sha256(adapter)
            if (adapter := adapter_file(extraction, agent.prompts.extract, self.model))
            else None,
        )
        return cache_folder() / "extractions" / f"{name}.safetensors"

    def _shared_pairs(
        self, agent: Agent, job: _ReadJob, report: Report
    ) -> tuple[Pairs | None, float]:
        if (path := self._pairs_file(agent, job)) is None:
            return None, 0.0
        (inputs, key, scratch), blank = job, np.zeros(())
        assert not isinstance(inputs.source, Task)
        if self.extractor.url:
            return self._remote_pairs(agent, inputs.source, scratch, report)
        like = Pairs(Tokens.empty(0), Tokens.empty(0), jax.numpy.zeros(0)), blank
        try:
            pairs, seconds = jax.device_get(load_snapshot(path, like, path.stem))
        except InputError:  # it is not there, or it is damaged
            extractor = _extractor(agent)
            reader, progress = self.text_agent(extractor, report), within("pairs", report)
            snapshot = self._snapshot(extractor, scratch / "extraction")
            found = reader.read(inputs.source, key, snapshot=snapshot, report=progress)
            assert found.pairs is not None
            pairs, seconds = found.pairs, blank + found.seconds
            try:
                save_snapshot(path, (pairs, seconds), path.stem)
            except InputError as error:
                logging.getLogger(__name__).warning("The extraction is not cached. %s", error)
        if agent.chats:  # a stored memory keeps its pairs as text, and tokenises them anew
            spans = cut_spans(inputs.source, self.tokenizer, agent.reading.shape)
            notes = pair_notes(pairs, [range(len(spans))], inputs.source, spans, self.tokenizer)
            reader = self.text_agent(agent, report)
            pairs = reader.ready_pairs(notes, len(spans), pairs.sources.shape[1])
        return pairs, float(seconds)

    def _remote_pairs(
        self, agent: Agent, turns: Sequence[Turn], scratch: Path, report: Report
    ) -> tuple[Pairs, float]:
        assert agent.reading.extraction is not None
        began, most = time.monotonic(), agent.reading.extraction.pairs
        spans = cut_spans(turns, self.tokenizer, agent.reading.shape)
        texts = [self.tokenizer.decode(span.ids) for span in spans]
        found = remote_pairs(self.extractor, texts, most, scratch / "extraction", report)
        notes = (Note(*p, n, spans[n].time) for n, pairs in enumerate(found) for p in pairs)
        pairs = self.text_agent(agent, report).ready_pairs(notes, len(spans), most)
        return pairs, time.monotonic() - began

    def text_agent(self, agent: Agent, report: Report) -> TextAgent:
        needs = agent.reading.rule, agent.reading.extraction, agent.reading.managing, agent.prompts
        if needs not in self._prepared:
            report("preparing", 0, 1)
            params = prepare_once(agent, self.model, self.tokenizer, self.seed, self.fingerprint)
            self._prepared[needs] = params
        return TextAgent(agent, self._prepared[needs], self.tokenizer)

    def _snapshot(self, agent: Agent, scratch: Path) -> Path:
        """Rules go by their order too: two that differ inside a closure are described alike."""
        rules = list(dict.fromkeys([None, *(rule for rule, *_ in self._prepared)]))
        described = describe_reading(agent.reading), describe(agent.prompts)
        return scratch / f"{digest(rules.index(agent.reading.rule), described)}.safetensors"


def write_costs(known: ReadResult) -> dict[str, float]:
    writes = known.steps.write
    return {
        "pairs": len(known.notes),
        "rejected_writes": int(writes.rejected.sum()) if writes else 0,
        "evicted_slots": int(writes.stats.evicted.sum()) if writes else 0,
    }


def _extractor(agent: Agent) -> Agent:
    return replace(agent, reading=replace(agent.reading, rule=None, final_write=True))


def shares_pairs(agent: Agent) -> bool:
    return bool(agent.reading.extraction and agent.reading.extraction.independent)
