"""Validates a run's arguments and reads its data, before any model is loaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jaxmem import __version__
from jaxmem.data import clbench
from jaxmem.data.endpoint import CONNECTION_KEYS
from jaxmem.data.episodes import Episode
from jaxmem.data.files import sha256
from jaxmem.data.hub import model_fingerprint
from jaxmem.data.progress import Report
from jaxmem.errors import require
from jaxmem.evaluation.agent_specs import AgentSpec, make_specs
from jaxmem.evaluation.benchmarks import Benchmark, Request, find_benchmark
from jaxmem.evaluation.episode_runner import shares_pairs
from jaxmem.evaluation.experiment import settings_for
from jaxmem.evaluation.resources import memory_limit
from jaxmem.evaluation.settings import Settings
from jaxmem.evaluation.sizes import fitted, layer_weights, projection_weights, with_batches
from jaxmem.models.config import DecoderConfig
from jaxmem.models.mesh import MESH_KEYS, rows_of
from jaxmem.models.processes import connect
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.settings import identify

MAY_CHANGE = (
    *("model", "versions", "longmemeval.histories"),  # the hashes stand for the first and the last
    *("episode_batch", "extraction.batch", "answering.batch", "judge.least_agreement", *MESH_KEYS),
    *(f"{who}.{key}" for who in ("extractor", "judge", "user") for key in CONNECTION_KEYS),
)
"""When a run is resumed."""


@dataclass(frozen=True)
class Plan:
    """A run's validated arguments and its episodes."""

    benchmark: Benchmark
    request: Request
    model: str | Path
    specs: Sequence[AgentSpec]
    episodes: Sequence[Episode]
    max_questions: int | None

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def sound_episodes(self) -> list[Episode]:
        return [episode for episode in self.episodes if not episode.error]

    def saved_bytes(self, config: DecoderConfig, itemsize: int) -> int:
        """By weights in int8."""
        return projection_weights(config) * (itemsize - 1) * (self.settings.dtype == "int8")

    def fitted_specs(
        self, config: DecoderConfig, itemsize: int, mesh: Mesh | None = None
    ) -> list[AgentSpec]:
        """With batches that the devices can hold, and that the episodes can fill."""
        rows, limit = rows_of(mesh), memory_limit()
        itemsize_held = 1 if self.settings.dtype == "int8" else itemsize
        limit += self.saved_bytes(config, itemsize)
        if mesh:  # the other devices of a row hold their parts of θ₀
            limit += int(layer_weights(config) * itemsize_held * (1 - rows / mesh.size))

        def fit(spec: AgentSpec) -> AgentSpec:
            agent, episodes = spec.agent, self.sound_episodes
            readings = sum(spec.readings(episode) for episode in episodes)
            # A shared extraction already fills a batch with its spans.
            acts = episodes[0].task or episodes[0].scenario
            samples = acts or (agent.reading.consolidates and not shares_pairs(agent))
            most = math.ceil(readings / rows) if samples else 1
            agent = fitted(with_batches(agent, (most, math.inf, math.inf)), config, itemsize, limit)
            return spec._replace(agent=replace(agent, episode_batch=agent.episode_batch * rows))

        return list(map(fit, self.specs))

    def header(self) -> dict[str, Any]:
        """All that the results depend on."""
        request = self.request
        config = {
            "data_sha256": request.data and sha256(request.data),
            "model_sha256": model_fingerprint(self.model),
            "agents": [spec.label for spec in self.specs],
            "variants": {e.label: e.identity for e in self.specs if e.identity},
            "limit": request.limit,
            "max_questions": self.max_questions,
            "seed": request.seed,
        }
        return {
            "benchmark": self.benchmark.name,
            "model": str(self.model),
            "config": config | identify(self.settings),
            "versions": {"jaxmem": __version__}
            | {name: version(name) for name in ("jax", "jaxlib", "tokenizers")},
        }


def make_plan(
    benchmark: str | Benchmark,
    *,
    data: str | Path | None,
    model: str | Path,
    agents: Sequence[str | Agent],
    control: bool,
    limit: int | None,
    max_questions: int | None,
    settings: Settings | Sequence[str],
    seed: int,
    report: Report,
) -> Plan:
    found = find_benchmark(benchmark)
    chosen = settings_for(found, settings)
    connect(chosen.mesh)
    chosen = replace(chosen, context_spans=chosen.context_spans or found.context_spans)
    specs = make_specs(agents, control, chosen)
    seed_key(seed)
    writers = ", ".join(e.label for e in specs if e.agent.reading.rule)
    require(
        not found.under_clbench_licence or not writers or chosen.clbench.permission,
        f"{clbench.LICENCE} Choose --agents without {writers}. {clbench.PERMISSION}",
    )

    extracting = [spec.agent for spec in specs if spec.agent.reading.extraction]
    require(
        not chosen.extractor.url
        or (not (found.converses or found.name == "search") and all(map(shares_pairs, extracting))),
        "An extractor's pairs are made before the episode, so they need a fixed text, and none of "
        "extraction.question_aware, under_fast_weights and earlier_tokens.",
    )

    request = found.request(data, chosen, seed, limit, report)
    episodes = found.served(request)
    if max_questions is not None:
        episodes = [found.sample(episode, max_questions, seed) for episode in episodes]
    plan = Plan(found, request, model, specs, episodes, max_questions)
    name, sound = request.data or found.name, plan.sound_episodes
    require(
        not any(e.control for e in specs) or all(episode.unrelated for episode in sound),
        f"{name} has no unrelated text for a control to read.",
    )
    require(
        not any("gold" in e.agent.evidence for e in specs)
        or any(question.evidence for episode in sound for question in episode.questions),
        f"{name} marks no evidence, so there is nothing to give oracle.",
    )
    return plan
