from dataclasses import replace
from functools import partial
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.batching import take
from jaxmem.envs.stream import stream_segments
from jaxmem.memory.rows import make_lesson
from jaxmem.memory.rule import write
from jaxmem.rollout import episode
from jaxmem.rollout.extraction import extract
from jaxmem.tokens import Tokens
from tests.helpers import assert_close, slots_of, stack

KEY = jax.random.key(0)
STEPS = 4
QUESTIONS = Tokens.batch([[40, 41, 42], [50, 51]])
PAPER = (
    "span_tokens=64",
    "extraction.question_aware=true",
    "extraction.under_fast_weights=true",
    "extraction.earlier_tokens=16",
    "extraction.sampler.temperature=1",
    "sgd.learning_rate=1",
)


def source(seed, lengths=(30, 25, 20, 32, 10, 30)):
    """Spans that fill a context of 64 tokens three times, in random tokens."""
    rng = np.random.default_rng(seed)
    return [rng.integers(260, 500, length).tolist() for length in lengths]


def segment_of(text_agent, spans):
    [segment] = stream_segments(spans, text_agent.agent.reading.shape, STEPS)
    return segment


def run(text_agent, spans, task=None, params=None):
    segment = segment_of(text_agent, spans)
    params = params or text_agent.params
    return episode.rollout(text_agent.agent, params, segment, QUESTIONS, KEY, task)


def test_a_stream_episode_is_one_scan_with_no_callback_and_no_baked_in_weights(reader):
    for name in ("weights", "tmem"):
        agent, params, segment = (
            reader(name).agent,
            reader(name).params,
            segment_of(reader(name), source(0)),
        )
        traced = episode.rollout.trace(agent, params, segment, QUESTIONS, KEY)
        assert "callback" not in str(traced.jaxpr)
        assert not traced.jaxpr.effects
        assert len(traced.lower().as_text()) < 2_000_000
        assert all(np.size(constant) < 100 for constant in traced.jaxpr.consts)
        state = episode.start(agent.reading, params, segment, KEY)
        [scan] = episode.scan.trace(agent.reading, params, state, segment).jaxpr.eqns
        assert (scan.primitive.name, scan.params["length"]) == ("scan", STEPS)


@pytest.mark.parametrize("name", ["weights", "tmem"])
def test_the_scan_equals_a_plain_python_loop(reader, name):
    agent, params = reader(name).agent, reader(name).params
    reading, spans = agent.reading, source(0)
    blank = episode.start(reading, params, segment_of(reader(name), spans), KEY)
    memory, context, pairs_seen, text = blank.memory, [], [], []

    def consolidate(memory):
        padding = [[]] * (reading.shape.spans - len(context))
        shown = blank.context._replace(tokens=Tokens.batch(context + padding, 32))
        pairs, _ = jax.jit(extract, static_argnums=0)(
            reading.extraction, params.extractor, params.model, {}, shown,
            task=blank.task, earlier=blank.earlier, key=KEY,
        )  # fmt: skip
        pairs_seen.append(pairs.answers.to_lists())
        ends = [len(text) - sum(map(len, context[n + 1 :])) for n in range(reading.shape.spans)]
        tails = [text[:end][-128:] for end in ends for _ in range(reading.extraction.pairs)]
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), pairs)
        flat = flat._replace(contexts=Tokens.batch(tails, 128))
        lesson = make_lesson(params.template, params.end, flat)
        return write(reading.rule, params.model, params.rule, memory, lesson)[0]

    for span in spans:
        if sum(map(len, context)) + len(span) > 64:
            memory, context = consolidate(memory), []
        context.append(span)
        text += span
    if name == "weights":
        memory, context = consolidate(memory), []

    state, (steps, *_) = run(reader(name), spans)
    assert steps.triggered.tolist() == [False, True, True, name == "weights"]
    assert [
        take(steps.pairs.answers, i).to_lists() for i in np.flatnonzero(steps.triggered)
    ] == pairs_seen
    assert state.context.tokens.flatten().to_lists() == [[t for span in context for t in span]]
    assert_close(state.memory, memory, 1e-3)
    delta = memory.fast_weights
    assert (
        delta.entries.values.any() if name == "weights" else all(b.any() for _, b in delta.values())
    )


def test_a_group_equals_its_episodes_run_singly_and_none_leaks(reader):
    weights, sources = reader("weights"), [source(0), source(1, [9, 30, 30]), []]

    def group(sources):
        segments = stack([segment_of(weights, spans) for spans in sources])
        return jax.vmap(
            lambda s: episode.rollout(weights.agent, weights.params, s, QUESTIONS, KEY)
        )(segments)

    together = group(sources)
    for index, spans in enumerate(sources):
        assert_close(take(together, index), run(weights, spans), 1e-3)
    assert together[0].memory.fast_weights.entries.values.any((1, 2)).tolist() == [
        True,
        True,
        False,
    ]
    other_neighbours = group([source(0), source(2), source(3)])
    assert_close(take(other_neighbours, 0), take(together, 0), 0)


def test_padding_in_the_stream_changes_nothing(reader):
    weights = reader("weights")
    segment = segment_of(weights, source(0))
    ids, mask = segment.spans
    noisy = Tokens(jnp.where(mask, ids, 2), mask)
    moved = segment._replace(spans=jax.tree.map(lambda x: jnp.roll(x, (1, 3), (1, 2)), noisy))
    # A roll wraps a long span's last tokens to its front, so compare with that order.
    spans = [span for span in moved.spans.to_lists() if span]
    state, trajectory = episode.rollout(weights.agent, weights.params, moved, QUESTIONS, KEY)
    expected_state, expected = run(weights, spans)
    assert_close(
        (state.memory, trajectory.answers), (expected_state.memory, expected.answers), 1e-3
    )


def test_answers_after_a_write_equal_a_full_forward_pass(reader):
    tmem = reader("tmem")
    state, trajectory = run(tmem, source(0))
    prompts, out = trajectory.answers
    before = tmem.params.template.head.to_lists()[0] + source(0)[-1] + prompts.to_lists()[0]
    reply = out.tokens.to_lists()[0]

    def log_probs(delta):
        logits = jaxmem.logits(tmem.params.model, np.array([before + reply]), delta)
        return jax.nn.log_softmax(logits[0, len(before) - 1 : -1])[np.arange(len(reply)), reply]

    assert_close(out.log_probs[0, : len(reply)], log_probs(state.memory.fast_weights))
    assert np.abs(log_probs({}) - out.log_probs[0, : len(reply)]).max() > 1e-2


def test_the_prompt_of_weights_holds_no_source_token(reader):
    weights = reader("weights")
    state, (steps, answers, *_) = run(weights, source(0))
    shown = [episode.answer_prefix(weights.agent, weights.params, state), answers.prompts]
    assert max(max(row) for tokens in shown for row in tokens.to_lists()) < 505
    # Δ is the only path from the source to the answer.
    blank, (_, unread, *_) = run(weights, [])
    ask, emptied = (
        partial(episode.answer, weights.agent, weights.params),
        state._replace(memory=blank.memory),
    )
    assert_close(ask(emptied, QUESTIONS), unread)
    written = take(take(steps.pairs.questions, steps.pairs.real), slice(2))
    taught, untaught = (ask(x, written).generation.log_probs for x in (state, emptied))
    assert np.abs(taught - untaught).max() > 1e-2


def test_an_empty_extraction_leaves_delta_unchanged(reader):
    weights = reader("weights")
    state, _ = run(weights, source(0))
    grammar = weights.params.extractor.grammar
    mute = grammar.replace(text=jnp.zeros_like(grammar.text))  # it can only stop
    params = weights.params._replace(extractor=weights.params.extractor._replace(grammar=mute))
    after, steps = episode.read(
        weights.agent.reading, params, state, segment_of(weights, source(1))
    )
    assert (steps.triggered.sum(), steps.write.rows.sum()) == (3, 0)
    assert_close(slots_of(after.memory.fast_weights), slots_of(state.memory.fast_weights), 0)


def test_the_papers_mode_samples_under_delta_with_the_task_and_earlier_pairs(reader):
    tmem, task = reader("tmem", *PAPER), [60, 61, 62]
    spans, (template, grammar, *_) = source(0, [60, 64, 50]), tmem.params.extractor
    _, (steps, *_) = run(tmem, spans, Tokens.of(task))
    prompt = take(steps.extraction.prompts, 2).to_lists()[0]
    questions, answers = (take(half, 1).to_lists() for half in steps.pairs[:2])
    lines = [
        q + a + tmem.tokenizer.encode("\n") for q, a in zip(questions, answers, strict=True) if q
    ]
    newest = next(text for n in range(2) if len(text := [*chain(*lines[n:])]) <= 16)
    assert newest
    assert prompt == task + newest + spans[1] + template.pieces[-1].to_lists()[0]

    # Replayed under the Δ of the first write, the second extraction has its recorded probabilities.
    delta = run(tmem, spans[:2], Tokens.of(task))[0].memory.fast_weights
    sampled = take(take(steps.extraction.generation, 2), 0)
    before, [ids] = template.head.to_lists()[0] + prompt, sampled.tokens.to_lists()

    def replay(delta):
        logits = jaxmem.logits(tmem.params.model, np.array([before + ids]), delta)[
            0, len(before) - 1 :
        ]
        at, log_probs = grammar.start(Tokens.of(prompt)), []
        for row, token in zip(logits, ids, strict=False):
            log_probs.append(jax.nn.log_softmax(row, where=grammar.allowed(at))[token])
            at = grammar.advance(at, token)
        return np.array(log_probs)

    assert_close(sampled.log_probs[: len(ids)], replay(delta), 1e-3)
    assert np.abs(sampled.log_probs[: len(ids)] - replay({})).max() > 0.05
    assert (sampled.chosen == (sampled.log_probs != 0)).all() and not sampled.chosen[
        : len(ids)
    ].all()


def test_the_window_keeps_the_latest_text_that_fits(reader):
    spans = source(0)
    state, _ = run(reader("window"), spans)
    assert state.context.tokens.flatten().to_lists() == [spans[4] + spans[5]]


def test_an_agent_that_retrieves_is_not_one_function(reader):
    with pytest.raises(ValueError, match="retrieves"):
        run(replace(reader("weights"), agent=jaxmem.make_agent("hybrid")), [])
