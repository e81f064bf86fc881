"""A benchmark is a source of episodes, and the way that answers to them are scored."""

import itertools
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from jaxmem.data import clbench, gsm8k, locomo, longmemeval, personal, recall, search, squad, zsre
from jaxmem.data.download import RemoteFile, fetch
from jaxmem.data.episodes import Episode, Question, require_unique
from jaxmem.data.own_episodes import read_own_episodes
from jaxmem.data.progress import Report, silent
from jaxmem.errors import InputError, require, unknown
from jaxmem.evaluation import exports, judge, metrics
from jaxmem.evaluation.personal import personal_episodes
from jaxmem.evaluation.prompts import AT_LENGTH, REASON
from jaxmem.evaluation.settings import Settings, dialogue_plugin
from jaxmem.rollout.agents import DecodeConfig
from jaxmem.rollout.prompts import Prompts
from jaxmem.settings import imported

Metric = Callable[[str, Question], float]


class Request(NamedTuple):
    """All that decides which episodes a benchmark gives."""

    data: Path | None
    settings: Settings
    seed: int
    limit: int | None

    @property
    def file(self) -> Path:
        if self.data is None:
            raise InputError("Name the benchmark's file with --data.")
        return self.data


@dataclass(frozen=True)
class Benchmark:
    """A source of episodes (`load`), with its metrics and default settings."""

    name: str
    load: Callable[[Request], list[Episode]]
    f1: Metric | None = metrics.squad_f1
    """None if there are no reference answers."""
    em: Metric = metrics.squad_exact_match
    checks: judge.Checks = judge.answer_checks
    """What a judge is asked about a prediction. Every verdict must be yes."""
    judge_cases: judge.Cases | None = judge.answer_cases
    """What a judge is checked on first. None if the benchmark asks no judge."""
    official: Literal["f1", "judged", "score"] = "f1"
    """`score` is that of a dialogue, which its scenario gives."""
    lowest_score: float = 0.0
    categories: Mapping[int, str] = field(default_factory=dict)
    apart: tuple[int, ...] = ()
    """Categories that are reported, but left out of the headline."""
    listed: bool = False
    """An answer is several, with semicolons between them."""
    even_sample: bool = False
    """Sample all categories alike, and not the headline's first."""
    settings: Settings = field(default_factory=Settings)
    """Its defaults."""
    context_spans: int = 0
    """The size of a write, unless the settings give one."""
    source: Callable[[Settings], RemoteFile] | None = None
    export: exports.Export | None = None
    caveat: str = ""
    """Shown beside its scores."""
    under_clbench_licence: bool = False
    """Agents that write weights need the user's permission."""

    @property
    def converses(self) -> bool:
        return self.official == "score"

    def check_judge(
        self, settings: Settings, model: str | Path = "", report: Report = silent
    ) -> float | None:
        """`judge.check_judge`, for whichever model would judge a run of `model`."""
        chosen = dialogue_plugin().judge_of(settings, model) if self.converses else settings.judge
        return self.judge_cases and judge.check_judge(chosen, self.judge_cases, report)

    def request(
        self,
        data: str | Path | None,
        settings: Settings,
        seed: int,
        limit: int | None,
        report: Report = silent,
    ) -> Request:
        """Bundles the arguments of `load`. Downloads the data, unless it is given."""
        require(limit is None or limit > 0, "--limit must be 1 or more.")
        if data is None and self.source is not None:
            data = fetch(self.source(settings), report)
        return Request(None if data is None else Path(data), settings, seed, limit)

    def episodes(self, request: Request) -> list[Episode]:
        """Loads the episodes, including unreadable ones, which carry an `error`."""
        episodes = [e for e in self.load(request)[: request.limit] if e.questions or e.error]
        if not any(episode.questions for episode in episodes):
            nothing = f"{request.data or self.name}: the chosen episodes have no questions."
            raise InputError(episodes[0].error if episodes else nothing)
        require_unique(self.name, (episode.id for episode in episodes))
        require_unique(self.name, (q.id for episode in episodes for q in episode.questions))
        return episodes

    def served(self, request: Request) -> list[Episode]:
        """`episodes`, through TFDS for a published benchmark that has no tool to call."""
        published = self in _BENCHMARKS and self.source and self.name != "search"
        if not published or sys.platform != "linux":  # TFDS's `array_record` files need Linux
            return self.episodes(request)
        from jaxmem.evaluation.datasets import served_episodes  # TFDS is slow to import

        return served_episodes(self, request)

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


def _personal(request: Request) -> list[Episode]:
    require(request.data is None, "personal is bundled. Leave out --data.")
    return personal_episodes(request.settings.personal)


_BENCHMARKS = (
    Benchmark(
        "locomo",
        lambda r: locomo.read_locomo(r.file),
        metrics.locomo_f1,
        metrics.exact_match,
        categories=locomo.CATEGORIES,
        apart=(locomo.ADVERSARIAL,),  # on which an agent that always abstains scores full marks
        source=lambda _: locomo.SOURCE,
        export=exports.locomo,
    ),
    Benchmark(
        "longmemeval",
        lambda r: longmemeval.read_longmemeval(r.file, r.settings.longmemeval),
        metrics.tmem_f1,
        metrics.exact_match,
        judge.longmemeval_checks,
        official="judged",
        categories=longmemeval.CATEGORIES,
        source=lambda settings: settings.longmemeval.source,
        export=exports.longmemeval,
    ),
    Benchmark(
        "search",
        lambda r: search.read_search(r.file, r.settings.search),
        metrics.search_f1,
        metrics.search_exact_match,
        listed=True,
        source=lambda settings: settings.search.source,
        caveat="The tool searches the file's own paragraphs, which is far easier than Wikipedia.",
    ),
    Benchmark(
        "clbench",
        lambda r: clbench.read_clbench(r.file),
        f1=None,
        checks=judge.rubric_checks,
        judge_cases=judge.rubric_cases,
        official="judged",
        settings=Settings(
            context_budget=4096,
            answering=DecodeConfig(max_tokens=1024, hits=24, evidence_tokens=4096),
            prompts=Prompts(read=AT_LENGTH, recall=AT_LENGTH),
        ),
        source=lambda settings: settings.clbench.source,
        export=exports.clbench,
        under_clbench_licence=True,
    ),
    Benchmark(
        "squad",
        lambda r: squad.read_squad(r.file, r.settings.squad, r.seed),
        source=lambda _: squad.SOURCE,
        export=exports.squad,
    ),
    Benchmark(
        "recall",
        _recall,
        categories=recall.CATEGORIES,
        apart=(recall.NEVER_TAUGHT, recall.GENERAL),
        even_sample=True,
        context_spans=recall.WRITE,
    ),
    Benchmark(
        "zsre",
        lambda r: zsre.read_zsre(r.file, r.settings.zsre),
        categories=zsre.CATEGORIES,
        apart=(zsre.UNRELATED,),
        even_sample=True,
    ),
    Benchmark(
        "personal",
        _personal,
        personal.is_right,
        personal.is_right,
        categories=personal.CATEGORIES,
        apart=(personal.UNANSWERABLE,),
        caveat="F1 and exact match are both the share of right replies. The data is model-written.",
    ),
    Benchmark(
        "gsm8k",
        lambda r: gsm8k.read_gsm8k(r.file),
        gsm8k.solved,
        gsm8k.solved,
        settings=Settings(
            answering=DecodeConfig(max_tokens=256), prompts=Prompts(read=REASON, recall=REASON)
        ),
        source=lambda _: gsm8k.SOURCE,
        caveat="F1 and exact match are both the share of right final numbers.",
    ),
    Benchmark("episodes", lambda r: read_own_episodes(r.file)),
)


def find_benchmark(name: str | Benchmark) -> Benchmark:
    """A built-in one, or what `module:factory` returns."""
    if isinstance(name, Benchmark):
        return name
    if ":" in name:
        found = made() if callable(made := imported(name)) else None
        if not isinstance(found, Benchmark):
            raise InputError(f"{name} must be a function that returns a Benchmark.")
        return replace(found, name=name)
    known = {
        benchmark.name: benchmark for benchmark in (*_BENCHMARKS, *dialogue_plugin().BENCHMARKS)
    }
    if name not in known:
        raise unknown("benchmark", name, known)
    return known[name]
