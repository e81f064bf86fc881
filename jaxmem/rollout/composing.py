"""Free text that the agent writes inside the scan: a summary, an action or a reply."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array

from jaxmem.batching import take
from jaxmem.errors import require_positive
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Delta
from jaxmem.models.template import Template
from jaxmem.rollout.extraction import Action
from jaxmem.sampling.constraints import StopAt
from jaxmem.sampling.decode import generate, prefill
from jaxmem.sampling.form import Form
from jaxmem.sampling.sampler import GREEDY, Sampler
from jaxmem.tokens import Tokens


@dataclass(frozen=True)
class SummaryConfig:
    """How an agent writes summaries."""

    tokens: int = 256
    """The longest summary."""
    sampler: Sampler = GREEDY
    question_aware: bool = False
    """Show the task question, as MemAgent does. Then each question is its own episode."""

    def __post_init__(self) -> None:
        require_positive(self, "tokens")


@dataclass(frozen=True)
class ActionConfig:
    """How an agent samples actions."""

    tokens: int = 24
    """The longest action."""
    sampler: Sampler = GREEDY
    under_fast_weights: bool = False
    """Sample from θ₀+Δ, and not from θ₀. `tmem` always does."""

    def __post_init__(self) -> None:
        require_positive(self, "tokens")


class TextPrompt(NamedTuple):
    """A compiled prompt, with the constraint on its reply."""

    template: Template
    constraint: StopAt | Form


def compose(
    composer: TextPrompt,
    model: Decoder,
    fast_weights: Delta,
    key: Array,
    max_tokens: int,
    sampler: Sampler,
    **slots: Tokens,
) -> tuple[Tokens, Action]:
    """One text, without the token that ended it."""
    prompts = take(composer.template.fill(**slots), None)
    generation = generate(
        model,
        prompts,
        key,
        max_tokens=max_tokens,
        constraint=composer.constraint,
        sampler=sampler,
        fast_weights=fast_weights,
        prefix=prefill(model, composer.template.head, fast_weights),
    )
    ids, mask = take(generation.tokens, 0)
    return Tokens(ids, mask & ~composer.constraint.stops[ids]), Action(prompts, generation)
