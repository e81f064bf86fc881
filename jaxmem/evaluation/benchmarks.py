"""A benchmark is a source of episodes, its scores, and the categories that its headline covers."""

import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from jaxmem.data import locomo, recall, squad
from jaxmem.data.episodes import Episode, Question
from jaxmem.errors import InputError, require, unknown
from jaxmem.evaluation import metrics
from jaxmem.rollout.agents import Settings

Metric = Callable[[str, Question], float]


class Request(NamedTuple):
    """All that decides which episodes a benchmark gives."""

    data: str | Path | None
    settings: Settings
    seed: int
    limit: int | None

    def file(self, source: str) -> Path:
        if self.data is None:
            raise InputError(f"Get {source}, and pass its path as --data.")
        return Path(self.data)


@dataclass(frozen=True)
class Benchmark:
    load: Callable[[Request], list[Episode]]
    f1: Metric = metrics.squad_f1
    em: Metric = metrics.squad_exact_match
    categories: Mapping[int, str] = field(default_factory=dict)
    apart: tuple[int, ...] = ()
    """Categories that are reported, but left out of the headline."""
    even_sample: bool = False
    """Sample all categories alike, and not the headline's first."""
    context_spans: int = 0
    """The size of a write, unless the settings give one."""

    def episodes(self, request: Request) -> list[Episode]:
        require(request.limit is None or request.limit > 0, "--limit must be 1 or more.")
        episodes = [episode for episode in self.load(request)[: request.limit] if episode.questions]
        require(bool(episodes), f"{request.data}: the chosen episodes have no questions.")
        return episodes

    def sample(self, episode: Episode, count: int, seed: int) -> Episode:
        """Keeps `count` questions, in their order."""
        require(count > 0, "--max-questions must be 1 or more.")
        shuffled = list(episode.questions)
        random.Random(f"{seed}:{episode.id}").shuffle(shuffled)
        if self.even_sample:  # the first of each category, then the second of each, and so on
            seen = {category: itertools.count() for category in self.categories}
            shuffled.sort(key=lambda q: (next(seen[q.category]), q.category))
        else:
            shuffled.sort(key=lambda q: q.category in self.apart)
        kept = set(shuffled[:count])
        return replace(episode, questions=tuple(q for q in episode.questions if q in kept))


def _recall(request: Request) -> list[Episode]:
    require(request.data is None, "recall is generated from --seed. Leave out --data.")
    numbers = range(request.limit or 1)
    return [recall.recall_episode(request.settings.recall, request.seed, n) for n in numbers]


_BENCHMARKS = {
    "recall": Benchmark(
        _recall,
        categories=recall.CATEGORIES,
        apart=(recall.NEVER_TAUGHT, recall.GENERAL),
        even_sample=True,
        context_spans=recall.WRITE,
    ),
    "squad": Benchmark(lambda r: squad.read_squad(r.file(squad.SOURCE), r.settings.squad, r.seed)),
    # An agent that always abstains scores full marks on the adversarial questions.
    "locomo": Benchmark(
        lambda r: locomo.read_locomo(r.file(locomo.SOURCE)),
        metrics.locomo_f1,
        metrics.exact_match,
        locomo.CATEGORIES,
        apart=(locomo.ADVERSARIAL,),
    ),
}


def find_benchmark(name: str) -> Benchmark:
    if name not in _BENCHMARKS:
        raise unknown("benchmark", name, _BENCHMARKS)
    return _BENCHMARKS[name]
