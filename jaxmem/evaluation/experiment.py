"""An evaluation as a TOML file: the arguments of `evaluate`, beside the settings."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from jaxmem.data.files import read_text
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark, find_benchmark
from jaxmem.evaluation.settings import Settings
from jaxmem.settings import NOWHERE, Location, override


@dataclass(frozen=True)
class _Experiment(Settings):
    benchmark: str = ""
    data: Location = NOWHERE
    model: Location = Location(DEFAULT_MODEL)  # noqa: RUF009
    agents: tuple[str, ...] = ("hybrid",)
    control: bool = False
    limit: int = 0
    max_questions: int = 0
    seed: int = 0


def settings_for(benchmark: Benchmark, settings: Settings | Sequence[str]) -> Settings:
    """`KEY=VALUE` strings change the benchmark's defaults. A `Settings` is taken whole."""
    return settings if isinstance(settings, Settings) else override(benchmark.settings, settings)


def _settings_of(settings: Settings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(Settings)}


def read_experiment(
    file: str | Path | None, changes: Sequence[str] = (), benchmark: str | None = None
) -> dict[str, Any]:
    """Reads an evaluation's arguments and settings from a TOML file.

    Args:
        file: the TOML file, or None for the benchmark's defaults.
        changes: `KEY=VALUE` strings, applied over the file.
        benchmark: replaces the benchmark that the file names.

    Returns:
        Keyword arguments for `evaluate`, namely `benchmark`, `data`, `model`, `agents`, `control`,
            `limit`, `max_questions`, `seed` and `settings`.
    """
    lines = [] if file is None else read_text(Path(file)).splitlines()
    require(
        not any(line.partition("=")[0].strip() == "objective" for line in lines),
        "`objective` is for `jaxmem train`. As --config, pass the settings.toml that it writes.",
    )
    name = benchmark or override(_Experiment(), changes, file).benchmark
    require(bool(name), "Name a benchmark, as in `jaxmem eval locomo`, or a --config that does.")
    run = override(_Experiment(**_settings_of(find_benchmark(name).settings)), changes, file)
    return {
        "benchmark": name,
        "data": run.data or None,
        "model": run.model,
        "agents": run.agents,
        "control": run.control,
        "limit": run.limit or None,
        "max_questions": run.max_questions or None,
        "seed": run.seed,
        "settings": Settings(**_settings_of(run)),
    }
