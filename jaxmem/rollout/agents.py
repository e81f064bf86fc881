"""An agent is a configuration of one loop: how it reads, and what it answers from."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
from jaxtyping import Array

from jaxmem.data.retrieval import Index, Ranker
from jaxmem.envs.base import Environment
from jaxmem.envs.stream import Stream, StreamShape
from jaxmem.errors import require, require_positive, unknown
from jaxmem.memory.gated import Gated
from jaxmem.memory.graft import Graft
from jaxmem.memory.learned import names_file
from jaxmem.memory.ridge import Ridge
from jaxmem.memory.rule import WriteRule
from jaxmem.memory.sgd import Sgd
from jaxmem.models.checkpoint import DtypeName
from jaxmem.models.template import Prompt
from jaxmem.rollout.composing import ActionConfig, SummaryConfig
from jaxmem.rollout.extraction import Extraction
from jaxmem.rollout.managing import NoteEditConfig
from jaxmem.rollout.prompts import CHAT, Prompts
from jaxmem.sampling.sampler import GREEDY, Sampler
from jaxmem.settings import AUTO, NAMED_BY, Location, Unnamed, make_named_parts

RULES = ("gated", "graft", "ridge", "sgd")


@dataclass(frozen=True)
class DecodeConfig:
    """How an agent retrieves evidence and decodes its answers."""

    max_tokens: int = 24
    batch: int = 32
    """Questions that are decoded together."""
    sampler: Sampler = GREEDY
    hits: int = 8
    """The most turns or notes that retrieval gives a question."""
    evidence_tokens: int = 320
    """The room for them in its prompt."""
    flow: float = 0.0
    """Decode by flow among the tokens that hold this much probability. 0 uses the sampler."""
    reader: Location = AUTO
    """A LoRA for answering from evidence. `auto` is the bundled one, where it applies."""

    def __post_init__(self) -> None:
        require_positive(self, "max_tokens", "batch", "hits")
        require(self.evidence_tokens >= 16, "evidence_tokens must be 16 or more.")
        require(0 <= self.flow <= 1, "flow must be from 0 to 1.")


@dataclass(frozen=True)
class AgentSettings:
    """All that `make_agent` reads. Each driver adds settings of its own to these."""

    dtype: DtypeName = "auto"
    context_budget: int = 1024
    """The paper's L_max: text that would take the context past this triggers a write."""
    context_spans: int = 0
    """So does a span past this many. 0 leaves it to the budget, or to the benchmark."""
    span_tokens: int = 64
    """The most text that one extraction reads."""
    join_turns: bool = False
    """Fill a span with several turns. A small model then confuses who said what."""
    segment_steps: int = 2
    """Steps in one call of the compiled scan. Progress is shown and saved between calls."""
    episode_batch: int = 1
    """Episodes that a row of the mesh reads together, each with its own Δ."""
    extraction: Extraction = field(default_factory=Extraction)
    rule: str = "gated"
    """The write rule of `weights` and `hybrid`: one of `RULES`, or `module:Name`."""
    custom: Any = field(default=Unnamed(), metadata={NAMED_BY: "rule"})
    """The rule that `module:Name` names, with its settings."""
    gated: Gated = field(default_factory=Gated)
    graft: Graft = field(default_factory=Graft)
    ridge: Ridge = field(default_factory=Ridge)
    sgd: Sgd = field(default_factory=Sgd)
    supervision: Literal["pairs", "summary", "text"] = "pairs"
    """What `tmem` writes."""
    summary: SummaryConfig = field(default_factory=SummaryConfig)
    managing: NoteEditConfig = field(default_factory=NoteEditConfig)
    acting: ActionConfig = field(default_factory=ActionConfig)
    answering: DecodeConfig = field(default_factory=DecodeConfig)
    prompts: Prompts = field(default_factory=Prompts)

    def __post_init__(self) -> None:
        require_positive(self, "context_budget", "span_tokens", "segment_steps", "episode_batch")
        choose_rule(self)
        require(self.context_spans >= 0, "context_spans must be 0 or more.")
        require(
            self.span_tokens <= self.context_budget,
            f"span_tokens ({self.span_tokens}) must not exceed context_budget.",
        )

    @property
    def write_rule(self) -> WriteRule:
        """The rule that `rule` names, with its settings."""
        return getattr(self, rule_key(self.rule))


def rule_key(name: str) -> str:
    """The key that a rule's settings are under."""
    return name if name in RULES else "custom"


def choose_rule(settings: Any) -> None:
    """For the `__post_init__` of settings with `rule` and `custom`."""
    name = settings.rule
    require(
        name in RULES or ":" in name,
        f"rule must be one of {', '.join(RULES)}, or your own as module:Name, not {name!r}.",
    )
    make_named_parts(settings)
    for method in ("prepare", "init", "write"):
        require(
            callable(getattr(getattr(settings, rule_key(name)), method, None)),
            f"rule: {name} has no method {method}. A write rule has prepare, init and write.",
        )


@dataclass(frozen=True)
class ReadConfig:
    """The scan's static configuration. Agents with equal ones share a compilation and a result."""

    shape: StreamShape
    segment_steps: int
    extraction: Extraction | None = None
    rule: WriteRule | None = None
    """Writes the pairs or the summary, or with neither the text itself."""
    final_write: bool = True
    """Also extract and write what is in the context when the input ends."""
    environment: Environment = field(default_factory=Stream)
    summary: SummaryConfig | None = None
    """In place of `extraction`. It is kept as text, unless there is a rule to write it."""
    acting: ActionConfig = field(default_factory=ActionConfig)
    managing: NoteEditConfig | None = None
    """In place of both."""

    @property
    def consolidates(self) -> bool:
        """If not, a full context drops its oldest text."""
        return bool(self.extraction or self.summary or self.managing or self.rule)

    @property
    def takes_notes(self) -> bool:
        return bool(self.extraction or self.managing)

    @property
    def question_aware(self) -> bool:
        return any(part and part.question_aware for part in (self.extraction, self.summary))

    @property
    def memory_tokens(self) -> int:
        """The size of the text memory."""
        if self.extraction:
            return self.extraction.earlier_tokens
        return self.summary.tokens if self.summary and self.rule is None else 0


@dataclass(frozen=True)
class Agent:
    """A hashable description of how an agent reads, retrieves and answers. It holds no arrays."""

    name: str = field(compare=False)
    """Agents that differ only in this are equal, and share their compilations."""
    reading: ReadConfig
    answering: DecodeConfig
    prompts: Prompts
    shows_context: bool = False
    """Put any summary, and the text that is still in the context, before each question."""
    evidence: tuple[Literal["turns", "pairs", "linked", "gold"], ...] = ()
    """What to retrieve for each question."""
    index: Callable[[Sequence[str]], Ranker] = Index
    """Makes the lines of an episode searchable."""
    episode_batch: int = 1

    @property
    def prompt(self) -> Prompt:
        """The one that it answers under."""
        return self.prompts.read if self.reading.rule is None else self.prompts.recall

    @property
    def chats(self) -> bool:
        """Whether a question is a message of a chat, as it is for a stored memory."""
        return self.prompt == CHAT


def make_agent(
    name: str, settings: AgentSettings | None = None, rule: WriteRule | None = None
) -> Agent:
    """Builds one of the built-in agents.

    Args:
        name: none, window, summary, retrieval, linked, notes, managed, text, tmem, weights, hybrid
            or oracle. With the suffix `-chat`, it is prompted as a stored memory is.
        settings: None uses the defaults.
        rule: a custom write rule for `weights` or `hybrid`, in place of `settings.rule`.

    Returns:
        The agent's static configuration, for `TextAgent.create`, `evaluate` or `rollout`.
    """
    s, kind = settings or AgentSettings(), name.removesuffix("-chat")
    if kind != name:
        s = replace(s, prompts=replace(s.prompts, read=CHAT, recall=CHAT))
    shape = StreamShape(s.context_budget, s.span_tokens, s.join_turns, s.context_spans)
    # Text is dropped a span at a time, and each span repeats a date, so these are of a middle size.
    size = max(s.context_budget // 8, min(s.span_tokens, 128))
    packed = StreamShape(s.context_budget, size, join_turns=True)
    skims = ReadConfig(packed, s.segment_steps, acting=s.acting)
    extracts = replace(skims, shape=shape, extraction=s.extraction)
    writes = replace(extracts, rule=rule or s.write_rule)

    # The summary is part of the context's budget, and takes at most half of it.
    summary = replace(s.summary, tokens=min(s.summary.tokens, -(-s.context_budget // 2)))
    rest = max(s.context_budget - summary.tokens, 1)
    beside = packed._replace(context_budget=rest, span_tokens=min(size, rest))
    summarises = replace(skims, shape=beside, summary=summary, final_write=False)

    taught = {"pairs": extracts, "summary": replace(skims, summary=summary), "text": skims}
    acting = replace(s.acting, under_fast_weights=True)
    as_published = replace(taught[s.supervision], rule=s.sgd, final_write=False, acting=acting)
    base = Agent(name, skims, s.answering, s.prompts, episode_batch=s.episode_batch)
    agents = {
        "none": base,
        "window": replace(base, shows_context=True),
        "summary": replace(base, reading=summarises, shows_context=True),
        "retrieval": replace(base, evidence=("turns",)),
        "linked": replace(base, reading=extracts, evidence=("linked",)),
        "notes": replace(base, reading=extracts, evidence=("pairs",)),
        "managed": replace(base, reading=replace(skims, managing=s.managing), evidence=("pairs",)),
        "text": replace(base, reading=extracts, evidence=("pairs", "turns")),
        "tmem": replace(base, reading=as_published, shows_context=True),
        "weights": replace(base, reading=writes),
        "hybrid": replace(base, reading=writes, evidence=("pairs", "turns")),
        "oracle": replace(base, evidence=("gold",)),
    }
    if kind not in agents:
        raise unknown("agent", name, agents)
    require(rule is None or agents[kind].reading == writes, f"{name} takes no rule of yours.")
    return agents[kind]


def check_rules(agents: Sequence[Agent], settings: AgentSettings) -> None:
    """Learned parameters that none of the agents would use are a mistake."""
    rules = [agent.reading.rule for agent in agents if agent.reading.rule]
    chosen = Gated() in rules or settings.custom in rules
    for name in RULES:
        rule = getattr(settings, name)
        require(
            not (rules and names_file(rule)) or rule in rules,
            f"No chosen agent would use {name}.learned. Run weights or hybrid with rule={name}.",
        )
        if chosen and rule not in rules and rule != type(rule)():
            logging.getLogger(__name__).warning("The %s settings need rule=%s.", name, name)


def seed_key(seed: int) -> Array:
    require(0 <= seed < 2**32, "seed must be from 0 to 4294967295.")
    return jax.random.key(seed)
