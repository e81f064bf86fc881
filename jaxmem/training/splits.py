"""Loads a run's training and held-out examples."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxmem.data import clbench
from jaxmem.data.episodes import Episode
from jaxmem.data.examples import (
    Example,
    read_conversations,
    read_quizzes,
    read_rankings,
    recall_quiz,
)
from jaxmem.data.recall import Relation, read_relations
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark, Request, find_benchmark
from jaxmem.evaluation.settings import OF_THE_RUN
from jaxmem.settings import override
from jaxmem.training.config import Training
from jaxmem.training.dialogues import rated_turns, speakers_turns, users_turns
from jaxmem.training.extractor import extractor_lines
from jaxmem.training.gate import gate_examples
from jaxmem.training.reader import reader_lines
from jaxmem.users.chronos_data import training_turns

Splits = Mapping[str, Sequence[Any]]
"""`train` and, if there are any, `held_out`. `grpo` has episodes, and the others examples."""
_GENERATED = {"train": 1024, "held_out": 16}


def load_examples(config: Training) -> Splits:
    data = config.data
    files = {"train": data.train, "held_out": data.held_out}
    limits = {"train": data.episodes or None, "held_out": data.held_out_episodes or None}
    if config.objective == "grpo":
        return _episodes(config, limits)
    if config.objective == "sft" and data.benchmark == "chronos":
        require(data.side == "assistant", "The user of chronos follows a script: leave data.side.")
        each = _episodes(config, limits).items()
        return {name: list(training_turns(some, config.prompts.converse)) for name, some in each}
    splits = {
        name: _read(config, Path(path))[: limits[name]] for name, path in files.items() if path
    }
    if config.objective == "gate" and len(splits) == 2:  # one may be a file in the other's folder
        splits["train"] = [x for x in splits["train"] if x not in splits["held_out"]]
        require(bool(splits["train"]), "Every training passage is also held out. Split them apart.")
    if "train" in splits:
        return splits
    require(
        config.objective == "meta", f"{config.objective} needs a file of examples: set data.train."
    )

    def generated(name: str, split: Any, seed: int, own: Sequence[Relation] = ()) -> list[Example]:
        settings, count = replace(config.recall, split=split), limits[name] or _GENERATED[name]
        return [recall_quiz(settings, seed, n, own if n % 2 else ()) for n in range(count)]

    relations = read_relations(Path(data.relations)) if data.relations else ()
    return {
        "train": generated("train", "train", config.seed, relations),
        "held_out": generated("held_out", "tune", 0),
    } | splits


def _read(config: Training, path: Path) -> list[Any]:
    if lines_of := {"extractor": extractor_lines, "reader": reader_lines}.get(config.objective):
        return lines_of(path, config)
    if config.objective == "gate":
        return gate_examples(path)
    data, readers = (
        config.data,
        {"meta": read_quizzes, "ranker": read_rankings, "rubric": rated_turns},
    )
    if config.objective in readers:
        return readers[config.objective](path)
    if data.benchmark == "episodes":
        chats = read_conversations(path, config.clbench.permission, data.side)
        return users_turns(chats, data.context_turns) if data.side == "user" else chats
    benchmark = _permitted(config)
    require(
        data.side == "user", f"sft learns the speakers of {benchmark.name}: set data.side = user."
    )
    episodes = benchmark.served(Request(path, config, config.seed, None))
    for episode in episodes:
        require(not episode.error, episode.error)
    require(
        bool(examples := speakers_turns(episodes, data.context_turns)), f"{path} names no speakers."
    )
    return examples


def _permitted(config: Training) -> Benchmark:
    benchmark = find_benchmark(config.data.benchmark)
    require(
        not benchmark.under_clbench_licence or config.clbench.permission,
        f"{clbench.LICENCE} {clbench.PERMISSION}",
    )
    return benchmark


def _episodes(config: Training, limits: Mapping[str, int | None]) -> Splits:
    """With the headline questions alone. No held-out episode is also trained on."""
    data, benchmark = config.data, _permitted(config)
    require(
        data.side == "assistant" or benchmark.converses,
        f"data.side = user needs a dialogue benchmark, and {benchmark.name} is none.",
    )
    require(
        bool(data.train) or not (benchmark.source or benchmark.name == "episodes"),
        f"grpo needs episodes: set data.train to a file that {benchmark.name} reads.",
    )

    def load(name: str, file: str, settings: Training) -> list[Episode]:
        limit = limits[name] or (None if file else _GENERATED[name])
        episodes = []
        for episode in benchmark.served(
            Request(Path(file) if file else None, settings, settings.seed, limit)
        ):
            require(not episode.error, episode.error)
            if asked := tuple(q for q in episode.questions if q.category not in benchmark.apart):
                episodes.append(replace(episode, questions=asked, unrelated=(), unrelated_id=""))
        require(bool(episodes), f"{file or benchmark.name} has no question to train on.")
        return episodes

    def of_split(split: Any) -> Training:  # `report` is for `jaxmem eval` alone
        recall, chronos = replace(config.recall, split=split), replace(config.chronos, split=split)
        return replace(config, recall=recall, chronos=chronos)

    generates = benchmark.name == "chronos" and not data.train and data.held_out_episodes
    train = load("train", data.train, of_split("train"))
    if not (data.held_out or data.held_out_settings or generates):
        return {"train": train}
    for change in data.held_out_settings:
        require(
            change.partition("=")[0].strip().partition(".")[0] in ("seed", *OF_THE_RUN),
            f"data.held_out_settings may change the seed or a benchmark's settings, not {change}.",
        )
    settings = override(replace(of_split("tune"), seed=0), data.held_out_settings)
    held_out = load("held_out", data.held_out or data.train, settings)
    seen = {mark for episode in held_out for mark in _marks(episode)}
    unseen = [episode for episode in train if seen.isdisjoint(_marks(episode))]
    require(
        bool(unseen), "Every training episode shares text with a held-out one. Split them apart."
    )
    if shared := len(train) - len(unseen):
        logging.getLogger(__name__).warning(
            "%d episodes share text with held-out ones, and are left out of training.", shared
        )
    return {"train": unseen, "held_out": held_out}


def _marks(episode: Episode) -> Iterator[object]:
    """Keys that detect overlap with a held-out episode, however its questions are grouped."""
    if episode.scenario:
        yield episode.scenario
        return
    if episode.turns or episode.task:
        yield episode.turns or (episode.task and episode.task.cues)
    for question in (part for q in episode.questions for part in q.parts or (q,)):
        if question.evidence or not episode.turns:
            yield question.text, question.answer, question.evidence


def texts_of(example: Example | Episode) -> Iterator[str]:
    if isinstance(example, Episode):
        yield from [getattr(example.scenario, "brief", "")] if example.scenario else []
        yield from (f"{turn.speaker} {turn.text}" for turn in example.turns)
        yield from (f"{question.text} {question.answer}" for question in example.questions)
    else:
        yield from (" ".join(record.values()) for part in example.values() for record in part)
