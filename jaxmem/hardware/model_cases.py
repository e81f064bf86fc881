"""Writes, decoding and whole episodes as cases to time, for any model and its tokenizer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxmem.batching import take
from jaxmem.data.episodes import Turn
from jaxmem.data.recall import Recall, recall_episode
from jaxmem.envs.spans import cut_spans
from jaxmem.envs.stream import plan_steps, stream_segments
from jaxmem.evaluation.settings import Settings
from jaxmem.evaluation.sizes import layer_weights
from jaxmem.hardware.timing import Case, multiplies_exactly
from jaxmem.memory.rows import WriteBatch, encode_pairs, make_lesson
from jaxmem.memory.rule import MemoryState, WriteRule, write
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights, LowRank
from jaxmem.models.forward import logits
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import make_agent
from jaxmem.rollout.episode import rollout
from jaxmem.rollout.extraction import Extraction
from jaxmem.rollout.params import Params, prepare
from jaxmem.rollout.prompts import CHAT, EXTRACT, Prompts
from jaxmem.sampling.constraints import StopAt
from jaxmem.sampling.decode import Generation, generate
from jaxmem.settings import override
from jaxmem.tokens import Tokens, join
from jaxmem_kernels import using
from jaxmem_kernels.choice import candidates

EPISODES, PAIRS, QUESTIONS, DECODED, PROMPT, PREFILLED = 8, 16, 4, 64, 8, 512
_TURNS = 8
BENCH_SETTINGS: Settings = override(
    Settings(
        rule="sgd",
        # Random weights never end a question by choice. At these limits both pairs fit anyway.
        extraction=Extraction(
            pairs=2, tokens=32, question_tokens=10, answer_tokens=3, under_fast_weights=True
        ),
        prompts=Prompts(extract=replace(EXTRACT, examples=EXTRACT.examples[:1]), recall=CHAT),
    ),
    [
        *("context_budget=96", "context_spans=4", "span_tokens=24", "answering.max_tokens=8"),
        "ridge.calibration_tokens=4000",  # a write's speed does not depend on it
    ],
)


def bench_turns() -> tuple[Turn, ...]:
    """Invented facts, each with its pair."""
    return recall_episode(Recall(EPISODES * _TURNS, "train"), 0, 0).turns


def _work(model: Decoder, passes: float, tokens: float, targets: float) -> dict[str, Any]:
    """`tokens` go through the layers and `targets` through the head, in `passes` over the weights.

    Attention and the low-rank terms are small beside that, and are left out.
    """
    layers, head = layer_weights(model.config), model.config.vocab_size * model.config.width
    size = model.embedding[...].dtype.itemsize
    stored = layers * (1 if model.dtype_name == "int8" else size) + head * size
    return {
        "flops": 2 * (tokens * layers + targets * head),
        "bytes": passes * stored,
    }


def _tolerance(model: Decoder) -> float:
    """In nats."""
    return 2e-3 if multiplies_exactly(model.embedding[...].dtype) else 0.25


def _plain_losses(model: Decoder, delta: FastWeights, rows: Tokens) -> jax.Array:
    """Of each packed row's tokens, by one pass with no cache, no shared prefix and no packing."""
    with using("xla"):
        scores = logits(model, rows, delta)[:, :-1]
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, rows.ids[:, 1:])
    return jnp.pad(losses, [(0, 0), (1, 0)])


def _sampling_error(
    model: Decoder, delta: FastWeights, prompts: Tokens, drawn: Generation
) -> float:
    losses = np.asarray(_plain_losses(model, delta, join(prompts, drawn.tokens).pack()))
    places = np.asarray(prompts.length)[:, None] + np.arange(drawn.tokens.width)
    gaps = np.take_along_axis(losses, places, 1) + drawn.log_probs
    return np.abs(gaps[np.asarray(drawn.tokens.mask)]).max()


def _lesson_loss(model: Decoder, delta: FastWeights, lesson: WriteBatch) -> float:
    rows = join(lesson.prefix, lesson.rows.tokens)
    losses = _plain_losses(model, delta, rows)[:, lesson.prefix.width :]
    return float(losses.mean(where=lesson.rows.targets))


def _write_error(
    rule: WriteRule, result: Any, *, model: Decoder, params: Any, state: Any, lesson: WriteBatch
) -> float:
    """The loss must fall from where a plain pass says that it was, and by a kernel as by XLA."""

    def loss(memory: MemoryState) -> float:
        return _lesson_loss(model, memory.fast_weights, lesson)

    before, after = loss(state), loss(result[0])
    with using("xla"):
        by_xla = loss(write(rule, model, params, state, lesson)[0]) if candidates()[1:] else after
    return (
        abs(before - result[1].stats.loss)
        if abs(after - by_xla) < (before - by_xla) / 2
        else np.inf
    )


def _write_tokens(model: Decoder, delta: FastWeights, tokens: float, steps: int) -> float:
    """The trunk runs once, and the tail forwards and backwards at each step."""
    tail = 1 - min(site.layer for site in delta) / model.config.layers
    return tokens * (1 - tail + 2 * steps * tail)


def write_cases(
    model: Decoder, tokenizer: Tokenizer, settings: Settings, key: jax.Array
) -> Iterator[Case]:
    pairs = encode_pairs(tokenizer, [turn.pair for turn in bench_turns()[:PAIRS] if turn.pair])
    for name, steps in (("sgd", settings.sgd.epochs), ("ridge", settings.ridge.steps)):
        agent = make_agent("weights", replace(settings, rule=name))
        params, rule = prepare(agent, model, tokenizer, key), getattr(settings, name)
        lesson, empty = (
            make_lesson(params.template, params.end, pairs),
            rule.init(model, params.rule),
        )

        arguments = {"model": model, "params": params.rule, "state": empty, "lesson": lesson}
        real = int(lesson.prefix.length + lesson.rows.tokens.length.sum())
        tokens = _write_tokens(model, empty.fast_weights, real, steps)
        yield Case(
            f"write {name}",
            partial(write, rule),
            arguments,
            partial(_write_error, rule, **arguments),
            _tolerance(model),
            **_work(model, tokens / real, tokens, 2 * steps * int(lesson.rows.targets.sum())),
        )


def prefill_cases(
    model: Decoder, tokenizer: Tokenizer, settings: Settings, key: jax.Array
) -> Iterator[Case]:
    """One long prompt, up to its first token."""
    ids = jax.random.randint(key, (1, PREFILLED), 0, model.config.vocab_size)
    prompts, never = Tokens(ids, ids >= 0), StopAt(jnp.zeros(model.config.vocab_size, bool))
    yield Case(
        "prefill",
        partial(generate, key=key, max_tokens=1, constraint=never),
        {"model": model, "prompts": prompts},
        partial(_sampling_error, model, {}, prompts),
        _tolerance(model),
        **_work(model, 1, PREFILLED, 1),
    )


def decode_cases(
    model: Decoder, tokenizer: Tokenizer, settings: Settings, key: jax.Array
) -> Iterator[Case]:
    """Greedy decoding that never stops early, under a Δ of the paper's shape."""
    rule = replace(settings.sgd, subspace="random")
    params = prepare(make_agent("weights", settings, rule), model, tokenizer, key)
    empty = rule.init(model, params.rule)
    delta = {  # large enough that leaving it out is far outside any tolerance
        site: LowRank(a, 0.1 * jax.random.normal(key, b.shape))
        for site, (a, b) in empty.fast_weights.items()
    }
    never = StopAt(jnp.zeros(model.config.vocab_size, bool))
    for rows in (1, 8):
        texts = [tokenizer.encode(turn.text)[:PROMPT] for turn in bench_turns()[:rows]]
        prompts = Tokens.batch(texts)
        yield Case(
            f"decode batch {rows}",
            partial(generate, key=key, max_tokens=DECODED, constraint=never),
            {"model": model, "prompts": prompts, "fast_weights": delta},
            partial(_sampling_error, model, delta, prompts),
            _tolerance(model),
            **_work(model, DECODED, rows * (PROMPT + DECODED - 1), rows * DECODED),
        )


def rollout_cases(
    model: Decoder, tokenizer: Tokenizer, settings: Settings, key: jax.Array
) -> Iterator[Case]:
    """Each episode reads its own turns, extracts and writes twice, and answers from Δ."""
    # The episodes' lines go through the model together, and a longer one would be mostly padding.
    rule = replace(settings.sgd, line_tokens=-(-settings.sgd.line_tokens // EPISODES))
    agent = make_agent("weights", replace(settings, sgd=rule))
    params, shape = prepare(agent, model, tokenizer, key), agent.reading.shape
    texts = [bench_turns()[first : first + _TURNS] for first in range(0, EPISODES * _TURNS, _TURNS)]
    cut = [[span.ids for span in cut_spans(turns, tokenizer, shape)] for turns in texts]
    writes, episodes = max(len(plan_steps(list(map(len, spans)), shape)) for spans in cut), []
    for turns, spans in zip(texts, cut, strict=True):
        [segment] = stream_segments(spans, shape, writes + 1)
        asked = [tokenizer.encode(turn.pair[0]) for turn in turns[:QUESTIONS] if turn.pair]
        episodes.append((segment, Tokens.batch(asked, 24)))
    segments, questions = jax.tree.map(lambda *xs: jnp.stack(xs), *episodes)

    def group(params: Params, segments: Any, questions: Tokens) -> Any:
        return jax.vmap(partial(rollout, agent, params, key=key))(segments, questions)

    def error(result: Any) -> float:
        written = sum(abs(b).sum((1, 2)) for _, b in result[0].memory.fast_weights.values())
        taught = result[1].steps.write.rows.any(1)
        if ((written > 0) != taught).any():
            return np.inf
        state, trajectory = take(result, taught.argmax())
        prompts, drawn = trajectory.answers
        whole = join(trajectory.prefix, prompts)
        return _sampling_error(model, state.memory.fast_weights, whole, drawn)

    # What is extracted is not known yet, so this counts decoding to its limits and no write.
    answer = settings.answering.max_tokens
    decoded = sum(map(len, cut)) * settings.extraction.tokens + EPISODES * QUESTIONS * answer
    read = int(segments.spans.length.sum() + questions.length.sum())
    yield Case(
        f"rollout of {EPISODES} episodes",
        group,
        {"params": params, "segments": segments, "questions": questions},
        error,
        _tolerance(model),
        **_work(model, writes * settings.extraction.tokens + answer, read + decoded, decoded),
    )
