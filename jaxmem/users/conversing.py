"""Agents in dialogues. Each turn is a step of the scan, and the other side speaks between steps.

So a local simulator never runs inside another program, and an agent can retrieve before it replies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmem.batching import bucket, take
from jaxmem.data.episodes import Turn
from jaxmem.data.progress import Report, silent
from jaxmem.envs.spans import Span, cut_spans
from jaxmem.envs.stream import Exchange, stream_segments
from jaxmem.errors import require
from jaxmem.models.template import Prompt, compile_prompt
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout import episode
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.answering import Answer
from jaxmem.rollout.composing import TextPrompt
from jaxmem.rollout.params import Params
from jaxmem.rollout.scanning import Progress, Scan, not_begun, run_scans
from jaxmem.rollout.text_io import ReadResult, TextAgent
from jaxmem.sampling.form import Lines, make_form
from jaxmem.tokens import Tokens
from jaxmem.users.scene import Cast, DialogueRun, Move, Scenario


def in_dialogue(
    agent: Agent, params: Params, tokenizer: Tokenizer, lines: Lines
) -> tuple[Agent, Params]:
    """The agent with replies of that form as its actions."""
    require("gold" not in agent.evidence, "A dialogue marks no evidence to give oracle.")
    require(not agent.reading.question_aware, "A dialogue has no question to read with in view.")
    form, reading = make_form(lines, tokenizer, params.model.config.vocab_size), agent.reading
    prompt = Prompt("", (), agent.prompts.converse)
    slots = ["brief"] * ("{brief}" in prompt.user) + ["notes", "newest"]
    actor = TextPrompt(compile_prompt(prompt, tokenizer, slots), form)
    # An agent that retrieves nothing has Δ as its only memory.
    under_delta = reading.acting.under_fast_weights or bool(reading.rule and not agent.evidence)
    acting = replace(reading.acting, tokens=form.longest, under_fast_weights=under_delta)
    reading = replace(reading, acting=acting, segment_steps=1)
    return replace(agent, reading=reading), params._replace(actor=actor)


@dataclass
class Conversation:
    """The agent's state during one `DialogueRun`."""

    reader: TextAgent
    performance: DialogueRun
    key: Array
    turns: list[Turn] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    progress: Progress = field(init=False)
    prompt_tokens: list[int] = field(default_factory=list)
    _answer: Answer | None = None

    def __post_init__(self) -> None:
        reading, params = self.reader.agent.reading, self.reader.params
        [nothing] = self._steps("", [], [], [])
        state = episode.start(reading, params, nothing.heard, self.key)
        self.progress = not_begun(params, Scan(reading, state, [nothing], [], "", None))

    def recollection(self) -> ReadResult:
        scan = Scan(self.reader.agent.reading, self.progress.state, [], self.spans, "", None)
        return self.reader.recollect(self.turns, scan, self.progress)

    def scan(self, move: Move) -> Scan:
        """With an answer from memory at hand, the steps only read."""
        self._answer = self._recalled(move)
        agent, evidence = self.reader.agent, [] if self._answer else self._evidence(move)
        spans = cut_spans(move.heard, self.reader.tokenizer, agent.reading.shape)
        newest = [token for span in spans for token in span.ids]
        if agent.shows_context or agent.evidence or agent.reading.consolidates:
            shifted = (tuple(len(self.turns) + n for n in span.turns) for span in spans)
            self.spans += [s._replace(turns=at) for s, at in zip(spans, shifted, strict=True)]
            self.turns += move.heard
        else:
            spans = []
        steps = self._steps(move.brief * (self._answer is None), evidence, newest, spans)
        return Scan(agent.reading, self.progress.state, steps, [], "", None)

    def _steps(
        self, brief: str, evidence: list[int], newest: list[int], spans: Sequence[Span]
    ) -> list[Exchange]:
        """One in which it replies, and more if it takes more to read the spans."""
        agent, template = self.reader.agent, self.reader.params.actor.template
        told = template.encode(self.reader.tokenizer, "brief", brief)
        chunks = stream_segments([span.ids for span in spans], agent.reading.shape, 1)
        heard = [chunk._replace(done=jnp.zeros(1, bool)) for chunk in chunks[:-1] or chunks]
        first = Exchange(
            Tokens.batch([told], bucket(len(told), 192)),
            Tokens.batch([evidence], agent.answering.evidence_tokens * bool(agent.evidence)),
            Tokens.batch([newest], bucket(len(newest), 128)),
            jnp.array([len(self.prompt_tokens)], jnp.int32),
            heard[0],
        )
        mute = first._replace(brief=Tokens.empty(1, first.brief.width))
        return [first, *(mute._replace(heard=chunk) for chunk in heard[1:])]

    def _recalled(self, move: Move) -> Answer | None:
        """Δ and the reader were made for a question's prompt, and not for a dialogue's."""
        said = move.heard[-1].text if move.heard else ""
        if not (self.performance.scene.cast.settings.recall and set(said) & set("?？")):
            return None
        return self.reader.ask(self.recollection(), [said])[0]

    def _evidence(self, move: Move) -> list[int]:
        """Retrieved for the newest turn, from what has left the context."""
        if not (self.reader.agent.evidence and move.heard and move.heard[-1].text):
            return []
        if not (gone := len(self.spans) - int(self.progress.state.context.real.sum())):
            return []
        known = replace(self.recollection(), turns=self.turns[: self.spans[gone - 1].turns[-1] + 1])
        return self.reader.pose(known, [move.heard[-1].text]).notes[0]

    def reply(self, end: Progress) -> None:
        self.progress = self.progress.then(end)
        if self._answer:
            self.prompt_tokens.append(self._answer.prompt_tokens)
            self.performance.reply(self._answer.text)
            return
        assert end.steps.action is not None
        prompts, generation = take(end.steps.action, 0)
        self.prompt_tokens.append(
            self.reader.params.actor.template.head.width + int(prompts.length[0])
        )
        self.performance.reply(
            self.reader.tokenizer.decode(generation.tokens.to_lists()[0]).strip()
        )


def converse(
    reader: TextAgent,
    scenarios: Sequence[Scenario],
    keys: Sequence[Array] | Array,
    cast: Cast,
    size: int,
    report: Report = silent,
) -> list[Conversation]:
    """Plays up to `size` scenarios together, for an agent that is `in_dialogue`."""
    conversations = [
        Conversation(reader, DialogueRun(scenario, cast, int(jax.random.bits(key))), key)
        for scenario, key in zip(scenarios, keys, strict=True)
    ]
    while going := [(c, move) for c in conversations if (move := c.performance.move)]:
        report(f"turn {len(going[0][0].prompt_tokens) + 1}", 0, 1)
        ends = run_scans(reader.params, [c.scan(move) for c, move in going], size, silent)
        for (conversation, _), end in zip(going, ends, strict=True):
            conversation.reply(end)
    return conversations
