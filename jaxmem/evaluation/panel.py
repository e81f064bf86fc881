"""Several agents on one episode, doing once whatever they have in common."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxmem.data.episodes import Task, Turn
from jaxmem.errors import InputError
from jaxmem.host.cache import cache_folder
from jaxmem.host.files import checksum, digest
from jaxmem.host.progress import Report, within
from jaxmem.host.snapshots import load_snapshot, save_snapshot
from jaxmem.memory.rows import Pairs
from jaxmem.models.decoder import Decoder
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.calibrations import prepare_once
from jaxmem.rollout.evidence import Note
from jaxmem.rollout.params import Params
from jaxmem.rollout.scanning import describe_reading, run_scans
from jaxmem.rollout.text_io import Answer, Query, Recollection, TextAgent
from jaxmem.settings import describe
from jaxmem.text.tokenizer import Tokenizer
from jaxmem.tokens import Tokens

_EXTRACTION_FORMAT = 1


class Material(NamedTuple):
    """All that an agent is given of an episode. It holds no label, unless it is for `oracle`."""

    name: str
    """Seeds the samples."""
    source: Sequence[Turn] | Task
    questions: Sequence[tuple[str, Sequence[Query]]]
    """Each question's whole text, and the parts in which it is asked."""


class Outcome(NamedTuple):
    answers: list[Answer]
    """Of each part of a question."""
    turns: Sequence[Turn]
    notes: Sequence[Note]
    actions: Sequence[str]
    summary: str


class _Sitting(NamedTuple):
    """One reading, and the questions that are answered from it."""

    material: Material
    key: Array
    scratch: Path

    @property
    def question(self) -> str:
        return self.material.questions[0][0]


@dataclass
class Panel:
    model: Decoder
    tokenizer: Tokenizer
    fingerprint: str
    seed: int
    _prepared: dict[Any, Params] = field(default_factory=dict)

    def run(
        self, agent: Agent, material: Material, scratch: Path, report: Report
    ) -> tuple[list[Outcome], dict[str, float]]:
        """An outcome for each question, and the costs. `scratch` holds and shares the readings."""
        sittings, each = self._sittings(agent, material, scratch), []
        for number, sitting in enumerate(sittings, 1):
            name = f"question {number} of {len(sittings)}"
            each.append(self._sit(agent, sitting, within(name, report) if sittings[1:] else report))
        outcomes, costs = zip(*each, strict=True)
        return list(chain(*outcomes)), {name: sum(c[name] for c in costs) for name in costs[0]}

    def read_together(
        self, agent: Agent, episodes: Sequence[tuple[Material, Path]], report: Report
    ) -> None:
        """Reads in groups of `episode_batch`, and leaves the results where `run` finds them."""
        sittings = [s for material, at in episodes for s in self._sittings(agent, material, at)]
        missing = [
            sitting._replace(scratch=sitting.scratch / "extraction")
            for sitting in sittings
            if (path := self._pairs_file(agent, sitting)) and not path.exists()
        ]
        if missing:
            extractor, progress = _extractor(agent), within("pairs", report)
            self._read_groups(extractor, missing, lambda _: None, progress)
        self._read_groups(
            agent, sittings, lambda s: self._shared_pairs(agent, s, report)[0], report
        )

    def _read_groups(
        self,
        agent: Agent,
        sittings: Sequence[_Sitting],
        pairs_of: Callable[[_Sitting], Pairs | None],
        report: Report,
    ) -> None:
        reader, size = self.text_agent(agent, report), agent.episode_batch
        distinct = list({self._snapshot(agent, s.scratch): s for s in sittings}.items())
        for first in range(0, len(distinct), size):
            scans = [
                reader.scan(s.material.source, s.key, s.question, path, pairs_of(s))
                for path, s in distinct[first : first + size]
            ]
            name = f"{first + 1} to {first + len(scans)} of {len(distinct)} together"
            run_scans(reader.params, scans, size, within(name, report))

    def _sittings(self, agent: Agent, material: Material, scratch: Path) -> list[_Sitting]:
        key = jax.random.fold_in(seed_key(self.seed), checksum(material.name))
        if not agent.reading.question_aware:
            return [_Sitting(material, key, scratch)]
        return [
            _Sitting(
                material._replace(questions=[question]),
                jax.random.fold_in(key, number),
                scratch / f"{number}-{checksum(question[0])}",
            )
            for number, question in enumerate(material.questions)
        ]

    def _sit(
        self, agent: Agent, sitting: _Sitting, report: Report
    ) -> tuple[list[Outcome], dict[str, float]]:
        material, key, scratch = sitting
        reader, source, seconds = self.text_agent(agent, report), material.source, 0.0
        read: Callable[..., Recollection]
        if isinstance(source, Task):
            read = partial(reader.act, source)
        else:
            pairs, seconds = self._shared_pairs(agent, sitting, report)
            read = partial(reader.read, source, pairs=pairs)
        snapshot = self._snapshot(agent, scratch)
        known = read(key, question=sitting.question, snapshot=snapshot, report=report)

        began = time.monotonic()
        answers = iter(
            reader.ask(known, [q for _, parts in material.questions for q in parts], report)
        )
        costs = {"seconds": seconds + known.seconds + time.monotonic() - began} | write_costs(known)
        had = known.turns, known.notes, known.actions, known.summary
        asked = (parts for _, parts in material.questions)
        return [Outcome([next(answers) for _ in parts], *had) for parts in asked], costs

    def _pairs_file(self, agent: Agent, sitting: _Sitting) -> Path | None:
        """Pairs that depend on their spans alone are extracted once, for all agents and runs."""
        reading, extraction, turns = (
            agent.reading,
            agent.reading.extraction,
            sitting.material.source,
        )
        if extraction is None or not shares_pairs(agent):
            return None
        if isinstance(turns, Task) or any(turn.pair for turn in turns):
            return None
        name = digest(
            (_EXTRACTION_FORMAT, version("jaxmem")),
            (self.fingerprint, self.model.embedding[...].dtype.name, jax.devices()[0].device_kind),
            (describe_reading(reading)["extraction"], describe(agent.prompts.extract)),
            (reading.shape.span_tokens, reading.shape.join_turns, describe(reading.environment)),
            jax.random.key_data(sitting.key).tolist() if extraction.sampler.temperature else None,
            describe(list(turns)),
        )
        return cache_folder() / "extractions" / f"{name}.safetensors"

    def _shared_pairs(
        self, agent: Agent, sitting: _Sitting, report: Report
    ) -> tuple[Pairs | None, float]:
        if (path := self._pairs_file(agent, sitting)) is None:
            return None, 0.0
        (material, key, scratch), name, blank = sitting, path.stem, np.zeros(())
        assert not isinstance(material.source, Task)
        with suppress(InputError, FileNotFoundError):
            like = Pairs(Tokens.empty(0), Tokens.empty(0), jax.numpy.zeros(0)), blank
            pairs, seconds = jax.device_get(load_snapshot(path, like, name))
            return pairs, float(seconds)

        extractor = _extractor(agent)
        reader, progress = self.text_agent(extractor, report), within("pairs", report)
        snapshot = self._snapshot(extractor, scratch / "extraction")
        found = reader.read(material.source, key, snapshot=snapshot, report=progress)
        try:
            save_snapshot(path, (found.pairs, blank + found.seconds), name)
        except InputError as error:
            logging.getLogger(__name__).warning("The extraction is not cached. %s", error)
        return found.pairs, found.seconds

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


def write_costs(known: Recollection) -> dict[str, float]:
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
