"""`--dry-run`: a run's time and memory, from its token counts and a short trial of the device."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmem.data.episodes import Episode, Task, Turn
from jaxmem.envs.spans import cut_spans
from jaxmem.envs.stream import plan_steps
from jaxmem.evaluation.episode_runner import shares_pairs
from jaxmem.evaluation.plan import Plan
from jaxmem.evaluation.resources import memory_limit
from jaxmem.evaluation.rows import inputs_for
from jaxmem.evaluation.sizes import (
    HEAD_TOKENS,
    QUESTION_TOKENS,
    batches_of,
    layer_weights,
    peak_bytes,
)
from jaxmem.memory.gated import Gated
from jaxmem.models.checkpoint import load_config, resolve_dtype
from jaxmem.models.config import DecoderConfig
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.params import require_fit
from jaxmem_kernels import projection

_SAMPLE = 5  # episodes
_LONGEST_TRIAL = 256  # tokens; past this a pass costs the same for each
_OTHER_WORK = 2  # attention, norms and copies take about as long as the products
_PAIR_TOKENS = 24
Clock = Callable[[float], float]
"""The seconds of one pass through the model, by the number of tokens in it."""


def _clock(config: DecoderConfig, dtype: Any) -> Clock:
    shape, count = (config.width, config.mlp_width), 8
    weights = [jnp.full(shape, n, dtype) for n in range(count)]
    total = layer_weights(config) + config.vocab_size * config.width

    @jax.jit
    def products(x: Array, weights: list[Array]) -> list[Array]:
        return [projection(x, weight) for weight in weights]

    @cache
    def trial(tokens: int) -> float:
        x, times = jnp.ones((tokens, config.width)), []
        for _ in range(4):
            began = time.perf_counter()
            jax.block_until_ready(products(x, weights))
            times.append(time.perf_counter() - began)
        return _OTHER_WORK * min(times) * total / (count * math.prod(shape))

    def seconds(tokens: float) -> float:
        tried = min(2 ** math.ceil(math.log2(max(tokens, 1))), _LONGEST_TRIAL)
        return trial(tried) * max(tokens / tried, 1)

    return seconds


def _turns(source: Sequence[Turn] | Task) -> Sequence[Turn]:
    """For a task, paragraphs of a usual size. Its tool is not called: that may cost money."""
    if isinstance(source, Task):
        return [Turn("word " * 128)] * (3 * len(source.cues))
    return source


def _seconds(
    agent: Agent, source: Sequence[Turn] | Task, questions: int, tokenizer: Tokenizer, clock: Clock
) -> tuple[float, float]:
    """Seconds for an episode's extraction, and for the rest, if all decoding runs to its limit."""
    reading, shape, sizes = agent.reading, agent.reading.shape, batches_of(agent)

    def decode(rows: int, batch: int, shared: int, prompt: int, reply: int, group: int) -> float:
        size = min(batch, rows)
        step = clock(size * group) / group
        return math.ceil(rows / size) * (clock(shared) + clock(size * prompt) + reply * step)

    read = partial(decode, group=sizes.episodes)
    turns = _turns(source)
    lengths = [len(span.ids) for span in cut_spans(turns, tokenizer, shape)]
    steps, context = len(plan_steps(lengths, shape)), shape.context_budget + reading.memory_tokens
    extracting, rest, written = 0.0, 0.0, sum(lengths)
    if extraction := reading.extraction:
        prompt, written = shape.span_tokens + reading.memory_tokens, len(lengths) * _PAIR_TOKENS
        if not any(turn.pair for turn in turns):
            extracting = steps * read(
                shape.spans, sizes.spans, HEAD_TOKENS, prompt, extraction.tokens
            )
            written *= extraction.pairs // 2 + 1
    if reading.summary:
        rest += steps * read(1, 1, 0, context, reading.summary.tokens)
    if managing := reading.managing:
        prompt, edits = context + managing.shown * managing.note_tokens, managing.edits
        rest += steps * read(1, 1, HEAD_TOKENS, prompt, edits * managing.note_tokens)
    if reading.rule:
        rest += clock(2 * written)
    if isinstance(source, Task):
        rest += len(source.cues) * read(1, 1, 0, context, reading.acting.tokens)

    asked, shared = 1 if reading.question_aware else questions, 256 + context * agent.shows_context
    prompts = [QUESTION_TOKENS + agent.answering.evidence_tokens * bool(agent.evidence)]
    prompts += [QUESTION_TOKENS] * bool(
        agent.evidence and reading.rule and not isinstance(reading.rule, Gated)
    )
    rest += sum(
        decode(asked, sizes.questions, shared, p, agent.answering.max_tokens, 1) for p in prompts
    )
    return extracting * questions / asked, rest * questions / asked


def estimate(plan: Plan) -> dict[str, Any]:
    """Estimates time and memory without weights. Omits compilation, calibration and judging."""
    config, tokenizer = load_config(plan.model), load_tokenizer(plan.model)
    dtype, limit = resolve_dtype(plan.settings.dtype), memory_limit()
    clock, episodes = _clock(config, dtype), plan.sound_episodes
    sample: Sequence[Episode] = episodes[:: math.ceil(len(episodes) / _SAMPLE)]
    scale, agents, total = len(episodes) / len(sample), {}, 0.0
    extracted = set()
    for spec in plan.fitted_specs(config, dtype.itemsize):
        require_fit(agent := spec.agent, config)
        reading, seconds, most = agent.reading, 0.0, 1
        for episode in sample:
            inputs = inputs_for(spec, episode)
            if episode.scenario:  # as long as a task, with a reply of each side in every round
                rounds, tokens = plan.settings.dialogue.rounds, plan.settings.dialogue.reply_tokens
                inputs = inputs._replace(source=[Turn("word " * tokens)] * 2 * rounds)
                turn = clock(HEAD_TOKENS + reading.shape.context_budget) + tokens * clock(1)
                seconds, total = seconds + scale * rounds * turn, total + 2 * scale * rounds * turn
            questions = sum(len(parts) for _, parts in inputs.questions)
            extracting, rest = _seconds(agent, inputs.source, questions, tokenizer, clock)
            seconds, most = seconds + scale * (extracting + rest), max(most, questions)
            work = (
                inputs.name,
                reading.extraction,
                reading.shape.span_tokens,
                agent.prompts.extract,
            )
            total += scale * (rest + extracting * (work not in extracted))
            if shares_pairs(agent) and not episode.task:
                extracted.add(work)
        agents[spec.label] = {
            "seconds": seconds,
            "peak_memory_bytes": peak_bytes(agent, config, dtype.itemsize, most)
            - plan.saved_bytes(config, dtype.itemsize),
            "batches": batches_of(agent)._asdict(),
        }
    return {
        "benchmark": plan.benchmark.name,
        "model": str(plan.model),
        "episodes": len(episodes),
        "questions": sum(len(episode.questions) for episode in episodes),
        "agents": agents,
        "seconds": total,
        "device": jax.devices()[0].device_kind,
        "device_bytes": limit,
    }
