"""A benchmark is a reader, a score, and the categories that its headline covers."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from jaxmem.data import locomo
from jaxmem.data.episodes import Episode, Question
from jaxmem.errors import unknown
from jaxmem.evaluation.metrics import locomo_f1


@dataclass(frozen=True)
class Benchmark:
    source: str
    """Where a user gets the data."""
    read: Callable[[Path], list[Episode]]
    f1: Callable[[str, Question], float]
    categories: Mapping[int, str]
    apart: tuple[int, ...] = ()
    """Categories that are reported, but left out of the headline."""

    def sample(self, episode: Episode, count: int, seed: int) -> Episode:
        """Keeps `count` questions in their order, and takes those of the headline first."""
        shuffled = list(episode.questions)
        random.Random(f"{seed}:{episode.id}").shuffle(shuffled)
        kept = set(sorted(shuffled, key=lambda q: q.category in self.apart)[:count])
        return replace(episode, questions=tuple(q for q in episode.questions if q in kept))


def find_benchmark(name: str) -> Benchmark:
    benchmarks = {
        # An agent that always abstains scores full marks on the adversarial questions.
        "locomo": Benchmark(
            locomo.SOURCE, locomo.read_locomo, locomo_f1, locomo.CATEGORIES, (locomo.ADVERSARIAL,)
        ),
    }
    if name not in benchmarks:
        raise unknown("benchmark", name, benchmarks)
    return benchmarks[name]
