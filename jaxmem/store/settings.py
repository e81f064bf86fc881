"""The settings of a stored memory. Those that shape pairs or weights are fixed once it has any."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from jaxmem.data.endpoint import Endpoint
from jaxmem.errors import require
from jaxmem.memory.gated import Gated
from jaxmem.memory.graft import Graft
from jaxmem.memory.ridge import Ridge
from jaxmem.memory.sgd import Sgd
from jaxmem.models.checkpoint import DtypeName
from jaxmem.models.template import Prompt
from jaxmem.rollout.agents import RULES, Agent, AgentSettings, DecodeConfig, choose_rule, make_agent
from jaxmem.rollout.extraction import Extraction
from jaxmem.rollout.prompts import EXTRACT, Prompts
from jaxmem.rollout.remote import EXTRACTOR
from jaxmem.rollout.upgrades import without_old_defaults
from jaxmem.settings import AUTO, NAMED_BY, Unnamed, as_assignments, flatten, override

_OPTIMIZER = r"(optax|jaxmem\.memory\.sgd):[a-z]\w*"


@dataclass(frozen=True)
class ChatConfig(DecodeConfig):
    max_tokens: int = 128
    batch: int = 8
    context_tokens: int = 1024
    """The most in a prompt and its reply together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.context_tokens > self.max_tokens, "context_tokens must exceed max_tokens.")
        require(not self.flow, "flow is for `jaxmem eval`. A stored memory cannot decode by it.")


@dataclass(frozen=True)
class MemoryPrompts:
    extract: Prompt = EXTRACT


@dataclass(frozen=True)
class MemorySettings:
    dtype: DtypeName = "auto"
    roles: tuple[Literal["system", "user", "assistant", "tool"], ...] = ("user",)
    """Whose messages are written into Δ. The assistant's and tools' can still be found as text."""
    span_tokens: int = 64
    extraction: Extraction = field(default_factory=lambda: Extraction(batch=8))
    extractor: Endpoint = EXTRACTOR
    """It is not stored, so no text leaves the machine unless this call names a server."""
    rule: str = "gated"
    custom: Any = field(default=Unnamed(), metadata={NAMED_BY: "rule"})
    gated: Gated = field(default_factory=Gated)
    graft: Graft = field(default_factory=Graft)
    ridge: Ridge = field(default_factory=Ridge)
    sgd: Sgd = field(default_factory=Sgd)
    prompts: MemoryPrompts = field(default_factory=MemoryPrompts)
    answering: ChatConfig = field(default_factory=ChatConfig)

    def __post_init__(self) -> None:
        choose_rule(self)
        require(16 <= self.span_tokens <= 1024, "span_tokens must be from 16 to 1024.")
        require(
            self.extraction.independent,
            "A stored memory extracts from each span alone, so that it can forget. Leave out "
            "extraction.question_aware, under_fast_weights and earlier_tokens.",
        )

    def of_agents(self) -> AgentSettings:
        """The same settings for the parts that an episode is made of."""
        shared = {field.name for field in fields(self)} - {"roles", "prompts", "extractor"}
        settings = AgentSettings(**{name: getattr(self, name) for name in shared})
        return replace(settings, prompts=Prompts(self.prompts.extract))

    def agent(self, name: str) -> Agent:
        """The same as `NAME-chat` in an evaluation."""
        return make_agent(f"{name}-chat", self.of_agents())


def fixed(settings: MemorySettings) -> dict[str, Any]:
    """What a memory stores of its settings."""
    values = {
        k: v for k, v in flatten(settings).items() if not k.startswith(("answering.", "extractor."))
    }
    for key, value in values.items():
        if key.endswith((".learned", ".adapter")) and value not in ("", AUTO):
            values[key] = str(Path(value).expanduser().resolve())
    _require_plain_optimizer(values)
    return json.loads(json.dumps(values))


def require_named(stored: Mapping[str, Any], changes: Sequence[str], folder: Path) -> None:
    """Opening someone's memory must not import the rule that it names, unless the caller does."""
    if ":" in (rule := str(stored.get("rule"))):
        named = [x for x in changes if x.partition("=")[0].strip() == "rule"]
        require(
            override(MemorySettings(), named).rule == rule,
            f"{folder} was written by the rule {rule}, which is not jaxmem's. To run its code, "
            f"give the setting rule={rule}.",
        )


def restore(stored: Mapping[str, Any], changes: Sequence[str]) -> MemorySettings:
    _require_plain_optimizer(stored)
    kept = {k: v for k, v in without_old_defaults(stored).items() if not k.startswith("extractor.")}
    return override(override(MemorySettings(), as_assignments(kept)), changes)


def require_effect(before: MemorySettings, settings: MemorySettings) -> None:
    """Refuses a change of a setting that the others leave unused."""
    needs = {f"{rule}.": f"rule={rule}" for rule in RULES if rule != settings.rule}
    if not settings.extractor.url:
        needs["extractor."] = "--extractor URL"
    for name in ("extraction", "answering"):
        if not getattr(settings, name).sampler.temperature:
            needs[f"{name}.sampler.top_"] = f"an {name}.sampler.temperature above 0"
    old = flatten(before)
    for key in (key for key, value in flatten(settings).items() if value != old.get(key)):
        for start, need in needs.items():
            require(not key.startswith(start), f"{key} would have no effect. It needs {need}.")


def require_only(changes: Sequence[str], start: str, what: str) -> None:
    for key in (change.partition("=")[0].strip() for change in changes):
        require(key.startswith(start), f"{key} would have no effect on {what}.")


def _require_plain_optimizer(values: Mapping[str, Any]) -> None:
    """Opening someone's memory must not import or call whatever it names."""
    require(
        all(re.fullmatch(r"[\w.]+", key) for key in values), "A stored setting has a damaged name."
    )
    name = str(values.get("sgd.optimizer", "optax:sgd"))
    require(
        bool(re.fullmatch(_OPTIMIZER, name)),
        f"In a stored memory, sgd.optimizer must be one of Optax's, not {name}.",
    )
    own = re.escape(str(values.get("rule")).partition(":")[0]) + r":\w+"
    for key, value in values.items():
        if key.startswith("custom.") and re.fullmatch(r"[\w.]+:[\w.]*", str(value)):
            require(
                bool(re.fullmatch(f"{_OPTIMIZER}|{own}", value)),
                f"In a stored memory, {key} must be from Optax or the rule's module, not {value}.",
            )
