"""The settings of a simulated dialogue."""

from dataclasses import dataclass
from typing import Literal

from jaxmem.data.endpoint import Endpoint
from jaxmem.errors import require, require_positive
from jaxmem.settings import NOWHERE, Location


@dataclass(frozen=True)
class User(Endpoint):
    """The simulator's model. With no `model`, it is the run's own model before any training."""

    key_variable: str = "JAXMEM_USER_KEY"
    max_tokens: int = 1024
    temperature: float = 0.7
    profile: Location = NOWHERE
    """A file from `jaxmem profile`, which is added to each scenario's own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.temperature >= 0, "temperature must be 0 or more.")


@dataclass(frozen=True)
class Dialogue:
    rounds: int = 8
    """The most turns that the agent takes. `chronos` ends by its own clock."""
    reply_tokens: int = 48
    """The most that the agent, or a local simulator, says in a turn."""
    thought_tokens: int = 32
    recall: bool = False
    """Answer a turn with a question mark from memory, as a benchmark's question is answered."""

    def __post_init__(self) -> None:
        require_positive(self, "rounds", "reply_tokens", "thought_tokens")


@dataclass(frozen=True)
class Chronos:
    """The settings of the `chronos` benchmark."""

    split: Literal["train", "tune", "report"] = "report"
    """They have no item in common."""
    scripted: bool = False
    """The user says the scenario's sentences alone, and no simulator is needed."""
