"""Actions, summaries and the other things that `tmem` can write."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem import Task, Turn
from jaxmem.batching import take
from jaxmem.envs import host
from jaxmem.envs.host import HostEnvironment, cue_segments
from jaxmem.envs.spans import cut_spans
from jaxmem.memory.rows import text_lesson
from jaxmem.memory.rule import write
from jaxmem.rollout import episode
from jaxmem.sampling.constraints import StopAt
from jaxmem.tokens import Tokens
from tests.helpers import assert_close, stack

KEY = jax.random.key(0)
CALLS = []
TURNS = [Turn(f"{name} keeps {n} bees and a red kayak.") for n, name in enumerate("ABCDEFGH")]


def tool(number, actions):
    CALLS.append((number, actions))
    return [Turn(f"Reply {len(actions)} is about a kayak and some bees.", f"T{number}")]


@pytest.fixture(autouse=True)
def _forget_replies():
    CALLS.clear()
    host._reply.cache_clear()


def greedy(agent, ids, count, stops):
    """The model's continuation, by whole forward passes."""
    reply = []
    for _ in range(count):
        logits = jaxmem.logits(agent.params.model, Tokens.batch([ids + reply], 512))
        token = int(logits[0, len(ids + reply) - 1].argmax())
        if stops[token]:
            break
        reply.append(token)
    return reply


def test_a_task_is_read_as_its_transcript_would_be_and_resumes(reader, tmp_path):
    weights, task = reader("weights"), Task(tool, 7, ("Who?", "Where?", "When?", "Why?"))
    known = weights.act(task, KEY)
    assert [(7, known.actions[:n]) for n in (1, 2, 3, 4)] == CALLS
    assert known.turns == [tool(7, known.actions[:n])[0] for n in (1, 2, 3, 4)]
    assert known.steps.triggered.sum() > 1 and known.notes == weights.read(known.turns, KEY).notes

    head, shown = weights.params.actor.template.head, take(known.steps.action.prompts, 1)
    prompt = head.to_lists()[0] + shown.to_lists()[0]
    assert all(
        text in weights.tokenizer.decode(prompt) for text in ("Reply 1", "Where?", known.actions[0])
    )
    assert (
        greedy(weights, prompt, 4, weights.params.actor.constraint.stops)
        == known.state.actions.to_lists()[1]
    )

    def interrupt(stage, done, total):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        weights.act(task, KEY, snapshot=tmp_path / "s", report=interrupt)
    host._reply.cache_clear()
    resumed = weights.act(task, KEY, snapshot=tmp_path / "s")
    assert resumed.turns == known.turns
    assert_close(resumed.state, known.state, 0)


def test_a_group_of_tasks_equals_each_alone_and_an_empty_action_closes_its_cue(reader):
    window = reader("window")
    environment = HostEnvironment(tool, window.tokenizer, window.agent.reading.shape)
    agent = replace(window.agent, reading=replace(window.agent.reading, environment=environment))
    cues = {1: [[40], [40], [42]], 2: [[50], [], [52]]}
    segments = [cue_segments(Task(tool, n, ()), c, 4)[0] for n, c in cues.items()]

    def run(segment, params=window.params):
        return episode.rollout(agent, params, segment, Tokens.batch([[60]]), KEY)

    together = jax.vmap(run)(stack(segments))
    assert sorted((n, len(actions)) for n, actions in CALLS) == [
        (1, 1),
        (1, 2),
        (1, 3),
        (2, 1),
        (2, 2),
    ]
    for index, segment in enumerate(segments):
        assert_close(take(together, index), run(segment), 1e-3)
    actor = window.params.actor
    mute = window.params._replace(
        actor=actor._replace(constraint=StopAt(jnp.ones_like(actor.constraint.stops)))
    )
    state, (steps, *_) = run(segments[0], mute)
    assert steps.action.prompts.mask.any((1, 2)).tolist() == [True, False, True, False]
    assert not state.actions.mask.any() and not state.context.real.any()


def test_in_the_papers_mode_replies_fill_the_context_before_one_extraction(reader):
    notes = reader("notes", "context_budget=64", "span_tokens=64", "join_turns=true")
    known = notes.act(Task(tool, 7, ("Who?",) * 3), KEY)
    assert known.steps.triggered.tolist() == [False, False, True, True]
    read = [notes.tokenizer.decode(ids) for ids in known.steps.extraction.prompts.to_lists() if ids]
    assert [[f"Reply {n}" in text for n in (1, 2, 3)] for text in read] == [[1, 1, 0], [0, 0, 1]]


def test_a_window_is_nearly_full_whatever_one_extraction_reads(tokenizer):
    settings = jaxmem.override(jaxmem.Settings(), ["context_budget=4096", "span_tokens=4096"])
    shape = jaxmem.make_agent("window", settings).reading.shape
    lengths = [len(span.ids) for span in cut_spans(TURNS * 50, tokenizer, shape)]
    kept = np.cumsum(lengths[::-1][: shape.spans])
    assert kept[kept <= 4096].max() > 4096 * 7 / 8


def test_the_summary_is_rewritten_from_the_last_one_and_shares_the_budget(reader):
    summary = reader("summary")
    known, (template, stop) = summary.read(TURNS, KEY), summary.params.summariser
    before, last = np.flatnonzero(known.steps.triggered)[-2:]
    prompt = take(known.steps.summary.prompts, last).to_lists()[0]
    old = take(known.steps.summary.generation.tokens, before).to_lists()[0]
    assert prompt[: len(old)] == old != []
    expected = greedy(summary, template.head.to_lists()[0] + prompt, 12, stop.stops)
    assert known.state.earlier.to_lists() == [expected]
    shown = episode.answer_prefix(summary.agent, summary.params, known.state).to_lists()[0]
    shown = shown[summary.params.template.head.width :]
    assert shown[:12] == expected and len(shown) <= 64 + 1
    assert "H keeps 7" in summary.tokenizer.decode(shown)


@pytest.mark.parametrize("length", [0, 1, 5, 9, 11])
def test_every_token_of_a_text_but_the_first_is_a_target_once(length):
    rows = text_lesson(Tokens.empty(0), Tokens.of(list(range(1, length + 1)), 11), width=5).rows
    assert rows.tokens.ids[rows.targets].tolist() == list(range(2, length + 1))
    assert (jnp.roll(rows.tokens.ids, 1, 1) == rows.tokens.ids - 1)[rows.targets].all()


@pytest.mark.parametrize("supervision", ["text", "summary"])
def test_tmem_can_write_the_text_or_a_summary_and_train_a(reader, supervision):
    tmem = reader("tmem", f"supervision={supervision}", "sgd.train_a=true")
    known, params, rule = tmem.read(TURNS[:4], KEY), tmem.params, tmem.agent.reading.rule
    assert known.steps.triggered.tolist().count(True) == 1 and not known.summary
    if supervision == "summary":
        [ids] = take(known.steps.summary.generation.tokens, 1).to_lists()
    else:
        kept = known.state.context.tokens.flatten().to_lists()[0]
        ids = [t for turn in TURNS[:4] for t in tmem.tokenizer.encode(f" {turn.text}\n")][
            : -len(kept)
        ]
    start, lesson = (
        rule.init(params.model, params.rule),
        text_lesson(params.template.head, Tokens.of(ids, 64)),
    )
    expected, _ = write(rule, params.model, params.rule, start, lesson)
    assert_close(known.state.memory, expected, 1e-3)
    assert all(
        (a != start.fast_weights[site].a).any() for site, (a, _) in expected.fast_weights.items()
    )
