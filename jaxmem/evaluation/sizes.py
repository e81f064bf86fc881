"""Estimates an agent's device memory from shapes, and chooses batch sizes that fit."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jaxmem.models.attention import QUERY_BLOCK
from jaxmem.models.config import DecoderConfig
from jaxmem.models.parts import projection_shape, projections_of
from jaxmem.rollout.agents import Agent

HEAD_TOKENS = 768  # about the longest instructions and examples of a prompt
QUESTION_TOKENS = 32
_RUNTIME_BYTES = 1.5e9  # Python, the compiler and its programs
_USABLE = 0.85


def projection_weights(config: DecoderConfig) -> int:
    names = (name for layer in range(config.layers) for name in projections_of(config, layer))
    return sum(math.prod(projection_shape(config, name)) for name in names)


def layer_weights(config: DecoderConfig) -> int:
    total = projection_weights(config)
    if net := config.delta_net:
        sides = (net.channels(heads) + 2 * len(heads) * net.value_width for heads in net.key_heads)
        total += config.width * sum(sides)
    if experts := config.experts:
        neurons = experts.count * experts.width + experts.shared_width
        total += 3 * config.width * neurons * len(experts.layers)
    return total


def _weights(config: DecoderConfig) -> int:
    return layer_weights(config) + config.vocab_size * config.width * (1 if config.tied_head else 2)


def _row_bytes(config: DecoderConfig, itemsize: int, shared: int, prompt: int, reply: int) -> int:
    """One sequence of a batch. Its cache is held twice while it grows, and scores in float32."""
    attending = sum(not config.key_heads(layer) for layer in range(config.layers))
    cache = 2 * 2 * attending * config.kv_heads * config.head_width * (prompt + reply) * itemsize
    cache += 2 * config.delta_net.state_bytes if config.delta_net else 0
    activations = prompt * (3 * config.mlp_width + 6 * config.width)
    scores = 2 * config.heads * min(prompt, QUERY_BLOCK) * (shared + prompt)
    return cache + 4 * (activations + scores + 4 * config.vocab_size)


class Batches(NamedTuple):
    """An agent's batch sizes."""

    episodes: int
    spans: int
    """That are extracted together."""
    questions: int


class _Needs(NamedTuple):
    """Bytes that are always held, and those of each member of a batch."""

    fixed: float
    episode: int
    span: int
    question: int


def _needs(agent: Agent, config: DecoderConfig, itemsize: int) -> _Needs:
    reading, shape, row = agent.reading, agent.reading.shape, partial(_row_bytes, config, itemsize)
    fixed = _RUNTIME_BYTES + _weights(config) * itemsize
    shared = HEAD_TOKENS + (shape.context_budget + reading.memory_tokens) * agent.shows_context
    # A write holds the logits of its rows and their gradients; a calibration, squares of the MLP.
    episode = row(0, shared, 0) + 4 * 1024 * config.vocab_size * bool(reading.rule)
    fixed += 4 * 6 * config.mlp_width**2 * bool(reading.rule)
    span = 0
    if reading.extraction:
        prompt = shape.span_tokens + reading.memory_tokens + QUESTION_TOKENS
        span = row(HEAD_TOKENS, prompt, reading.extraction.tokens)
    prompt = QUESTION_TOKENS + agent.answering.evidence_tokens * bool(agent.evidence)
    return _Needs(fixed, episode, span, row(shared, prompt, agent.answering.max_tokens))


def batches_of(agent: Agent) -> Batches:
    extraction = agent.reading.extraction
    spans = min(extraction.batch, agent.reading.shape.spans) if extraction else 1
    return Batches(agent.episode_batch, spans, agent.answering.batch)


def with_batches(agent: Agent, most: Iterable[float]) -> Agent:
    """Batches only ever shrink, and never below 1."""
    reading, old = agent.reading, batches_of(agent)
    new = Batches(*(int(max(min(sizes), 1)) for sizes in zip(old, most, strict=True)))
    if reading.extraction and new.spans < old.spans:
        reading = replace(reading, extraction=replace(reading.extraction, batch=new.spans))
    answering = replace(agent.answering, batch=new.questions)
    return replace(agent, reading=reading, answering=answering, episode_batch=new.episodes)


def fitted(agent: Agent, config: DecoderConfig, itemsize: int, limit: int) -> Agent:
    needs = _needs(agent, config, itemsize)
    free = _USABLE * limit - needs.fixed
    episodes = free / (needs.episode + needs.span * batches_of(agent).spans)
    free -= needs.episode
    return with_batches(agent, (episodes, free / max(needs.span, 1), free / needs.question))


def peak_bytes(agent: Agent, config: DecoderConfig, itemsize: int, questions: int) -> int:
    needs, sizes = _needs(agent, config, itemsize), batches_of(agent)
    reading = sizes.episodes * (needs.episode + needs.span * sizes.spans)
    answering = needs.episode + needs.question * min(sizes.questions, questions)
    return int(needs.fixed + max(reading, answering))


def training_bytes(
    agent: Agent,
    config: DecoderConfig,
    itemsize: int,
    mesh: tuple[int, int],
    *,
    rollouts: int,
    replayed: int,
    remat: bool,
    masters: bool,
    fully_sharded: bool,
) -> dict[str, int]:
    """Bytes on one device in a GRPO step, while it samples `rollouts` and while it replays."""
    (data, model), weights, reading = mesh, _weights(config), agent.reading
    parts = 1 if config.kv_heads % model else model
    own = replace(config, heads=config.heads // parts, kv_heads=config.kv_heads // parts)
    needs = _needs(agent, replace(own, mlp_width=config.mlp_width // model), itemsize)
    whole = weights * itemsize / model
    copy = whole / data if fully_sharded else whole
    # θ₀ as it started, and the masters as they did and are now, with Adam's two moments.
    held = copy + masters * 4 * 4 * weights / (data * model)
    playing = needs.episode + max(needs.span * batches_of(agent).spans, needs.question)

    tokens = HEAD_TOKENS + reading.shape.context_budget + reading.memory_tokens
    layer = tokens * 4 * (6 * config.width + 4 * config.mlp_width / model)
    kept = config.layers * (tokens * 4 * config.width / model if remat else layer)
    # θ₀ is cut where Δ begins. Its gradient stands for the answers, for the steps so far, and for
    # this step. In float32, there are that gradient's sum and the optimiser's step.
    gradient = copy + masters * (3 * copy + 2 * 4 * weights / (data * model))
    replaying = gradient + replayed * (kept + 3 * layer + needs.episode)
    return {"read": int(held + whole + rollouts * playing), "update": int(held + copy + replaying)}
