"""`Settings`: an agent's settings, with those of the benchmarks, the judge and the mesh.

This module also registers `jaxmem.users`, and is the only one here that refers to it.
"""

import pkgutil
from dataclasses import dataclass, field, fields
from typing import Any

from jaxmem.data.clbench import ClBench
from jaxmem.data.endpoint import Endpoint
from jaxmem.data.longmemeval import LongMemEval
from jaxmem.data.personal import Personal
from jaxmem.data.recall import Recall
from jaxmem.data.search import Search
from jaxmem.data.squad import Squad
from jaxmem.data.zsre import Zsre
from jaxmem.errors import require
from jaxmem.models.mesh import MeshSettings
from jaxmem.rollout.agents import AgentSettings
from jaxmem.rollout.remote import EXTRACTOR
from jaxmem.users.settings import Chronos, Dialogue, User


@dataclass(frozen=True)
class JudgeSettings(Endpoint):
    """The model that judges replies."""

    least_agreement: float = 0.85
    """The share of the bundled clear cases that it must get right. 0 does not check it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.least_agreement <= 1, "least_agreement must be from 0 to 1.")


@dataclass(frozen=True)
class Settings(AgentSettings):
    """Everything that `--set KEY=VALUE` can change. `override` makes a changed copy."""

    recall: Recall = field(default_factory=Recall)
    zsre: Zsre = field(default_factory=Zsre)
    personal: Personal = field(default_factory=Personal)
    squad: Squad = field(default_factory=Squad)
    longmemeval: LongMemEval = field(default_factory=LongMemEval)
    search: Search = field(default_factory=Search)
    clbench: ClBench = field(default_factory=ClBench)
    chronos: Chronos = field(default_factory=Chronos)
    dialogue: Dialogue = field(default_factory=Dialogue)
    user: User = field(default_factory=User)
    extractor: Endpoint = EXTRACTOR
    judge: JudgeSettings = field(default_factory=JudgeSettings)
    mesh: MeshSettings = field(default_factory=MeshSettings)


OF_THE_RUN = tuple(part.name for part in fields(Settings)[len(fields(AgentSettings)) :])
"""The settings that belong to an evaluation as a whole, and not to an agent."""


def dialogue_plugin() -> Any:
    """A module with `BENCHMARKS`, `judge_of` and `make_runner`. It imports us, so it loads late."""
    return pkgutil.resolve_name("jaxmem.users.evaluation")
