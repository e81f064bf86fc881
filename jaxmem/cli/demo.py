"""The demo: reads a chat into fast weights, then answers without the chat in context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxmem.data.bundled import demo_episode
from jaxmem.data.episodes import Episode
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.data.progress import Report, silent
from jaxmem.errors import require
from jaxmem.evaluation.settings import Settings
from jaxmem.models.checkpoint import load_model
from jaxmem.models.tokenizer import load_tokenizer
from jaxmem.rollout.agents import check_rules, make_agent, seed_key
from jaxmem.rollout.extraction import Extraction
from jaxmem.rollout.notes import Note
from jaxmem.rollout.text_io import TextAgent

DEMO_SETTINGS = Settings(extraction=Extraction(batch=13))
"""A short chat needs only a small batch."""


@dataclass(frozen=True)
class Demo:
    """The demo's chat, its extracted notes, and the answers without and with Δ."""

    episode: Episode
    notes: list[Note]
    before: list[str]
    after: list[str]
    """The answers to the same prompts as `before`. Only Δ differs."""

    def right(self, replies: Sequence[str]) -> list[bool]:
        """Which replies contain their question's answer."""
        pairs = zip(self.episode.questions, replies, strict=True)
        return [question.answer.lower() in reply.lower() for question, reply in pairs]


def run_demo(
    model: str | Path = DEFAULT_MODEL,
    *,
    settings: Settings = DEMO_SETTINGS,
    seed: int = 0,
    report: Report = silent,
) -> Demo:
    """Runs the `weights` agent on the bundled chat.

    Args:
        model: a Hugging Face id or a checkpoint folder.
        settings: the agent's settings. Extraction must not be question-aware.
        seed: seeds calibration and sampling.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        The `episode`, its `notes`, and the answers `before` (Δ = 0) and `after` the writes.
    """
    require(
        not settings.extraction.question_aware,
        "The demo reads once for all its questions, so extraction.question_aware must be false.",
    )
    agent, episode, key = make_agent("weights", settings), demo_episode(), seed_key(seed)
    check_rules([agent], settings)
    questions = [question.text for question in episode.questions]

    report("loading the model", 0, 1)
    tokenizer, decoder = load_tokenizer(model), load_model(model, settings.dtype)
    report("preparing the write rule", 0, 1)
    reader = TextAgent.create(agent, decoder, tokenizer, key)
    learned = reader.read(episode.turns, key, report=report)

    empty = learned.state._replace(memory=settings.write_rule.init(decoder, reader.params.rule))
    report("answering without Δ", 0, 1)
    before = reader.ask(replace(learned, state=empty), questions)
    report("answering with Δ", 0, 1)
    after = reader.ask(learned, questions)
    return Demo(episode, learned.notes, [a.text for a in before], [a.text for a in after])
