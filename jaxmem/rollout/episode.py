"""One episode as pure functions: `read` is the scan, `answer` follows it, `rollout` is both.

Everything here is written for one episode. `vmap` makes a group, each member with its own Δ.
"""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Int

from jaxmem.batching import run_if, select, take
from jaxmem.envs.base import Cue, Observation, Spans
from jaxmem.envs.stream import Chunk, Exchange
from jaxmem.memory.bank import Bank, open_gate
from jaxmem.memory.rows import CONTEXT, Pairs, WriteBatch, make_lesson, text_lesson
from jaxmem.memory.rule import MemoryState, WriteReport, empty_memory, write
from jaxmem.models.fast_weights import Delta
from jaxmem.rollout.agents import Agent, DecodeConfig, ReadConfig
from jaxmem.rollout.composing import compose
from jaxmem.rollout.extraction import Action, extract, with_newest
from jaxmem.rollout.managing import Edits, Notebook, manage
from jaxmem.rollout.params import Params
from jaxmem.sampling.decode import generate, prefill
from jaxmem.sampling.flow import Guide
from jaxmem.tokens import Tokens, join


class State(NamedTuple):
    """The scan's carry. The paper's names are in brackets."""

    environment: Any
    task: Tokens
    """[q] Shown to question-aware extraction."""
    context: Spans
    """[h] The text since the last trigger, oldest first."""
    earlier: Tokens
    """[m] The text memory: the newest pairs, or a summary."""
    memory: MemoryState
    """[Δ]"""
    key: Array
    actions: Tokens
    """A row for each turn of a task."""
    notebook: Notebook | None = None
    before: Tokens | None = None
    """The last tokens before the context, for the keys of a bank."""


class Step(NamedTuple):
    """What one step did. A field is None where the agent has no such part."""

    triggered: Bool[Array, ""]
    extraction: Action | None = None
    pairs: Pairs | None = None
    write: WriteReport | None = None
    summary: Action | None = None
    action: Action | None = None
    text: Tokens | None = None
    """What is written where there are no pairs: a summary, or the context itself."""
    last_span: Int[Array, ""] | None = None
    """The number of the last span that it consolidated."""
    edit: Action | None = None
    edits: Edits | None = None
    valid: Bool[Array, "edits"] | None = None
    question: Tokens | None = None
    """What opened the gate for the action."""


class Trajectory(NamedTuple):
    """All that an episode sampled: its reading steps and its answers."""

    steps: Step
    answers: Action | None
    """A dialogue has none."""
    prefix: Tokens
    """What the answers' prompts follow."""
    target: Action | None = None
    """The right answers, as if they had been sampled, for an objective on their likelihood."""
    questions: Tokens | None = None
    """What opened the gate for the answers."""


def start(
    reading: ReadConfig,
    params: Params,
    segment: Any,
    key: Array,
    task: Tokens | None = None,
    turns: int | None = None,
) -> State:
    """An empty context and Δ = 0. A bank has room for all that `segment` can write.

    Args:
        turns: the most actions. The default is one for each cue of the segment.
    """
    if turns is None:
        turns = len(segment.turn) if isinstance(segment, Cue) else 0
    environment, actions = reading.environment.reset(), Tokens.empty(turns, reading.acting.tokens)
    _, seen = jax.eval_shape(reading.environment.step, environment, take(segment, 0), actions)
    rule = reading.rule
    state = State(
        environment=environment,
        task=Tokens.empty(0) if task is None else task,
        context=jax.tree.map(jnp.zeros_like, seen.spans),
        earlier=Tokens.empty(reading.memory_tokens),
        memory=empty_memory(rule, params.model, params.rule) if rule else MemoryState({}),
        key=key,
        actions=actions,
        notebook=Notebook.empty(reading.managing) if reading.managing else None,
    )
    if isinstance(state.memory.fast_weights, Bank):
        state = state._replace(before=Tokens.empty(CONTEXT))
    return make_room(reading, state, segment)


def room_for(reading: ReadConfig, ready: Pairs | None, steps: int) -> tuple[int, int]:
    """The most pairs and answer tokens that are written: those of `ready`, or else by `steps`."""
    if ready is None:  # answers are copied from the context, though they may overlap
        each = reading.extraction.pairs if reading.extraction else 1
        return steps * reading.shape.spans * each, steps * 2 * reading.shape.context_budget
    mask = ready.answers.mask
    known = np.ones(mask.shape, bool) if isinstance(mask, jax.core.Tracer) else np.asarray(mask)
    pairs = int(known.any(-1).sum())
    return pairs, pairs + int(known.sum())


def make_room(reading: ReadConfig, state: State, segment: Any) -> State:
    """Grows a bank before a scan, within which no shape can change."""
    steps, held = len(jax.tree.leaves(segment)[0]), state.context.pairs
    room = room_for(reading, None, steps)
    if isinstance(segment, Chunk) and segment.pairs is not None and held is not None:
        new, old = room_for(reading, segment.pairs, steps), room_for(reading, held, 1)
        room = new[0] + old[0], new[1] + old[1]
    elif held is not None:  # the environment makes pairs
        room = steps * held.sources.size, steps * (held.sources.size + held.answers.mask.size)
    return state._replace(memory=state.memory.with_room(*room))


def step(reading: ReadConfig, params: Params, state: State, inputs: Any) -> tuple[State, Step]:
    """Act and observe. If the context would overflow, consolidate it and clear it."""
    action, question = None, None
    if isinstance(inputs, Cue):
        (state, action), question = _act(reading, params, state, inputs), inputs.text
    elif isinstance(inputs, Exchange):
        action = _reply(reading, params, state, inputs)
        question, inputs = inputs.newest, inputs.heard
    environment, seen = reading.environment.step(state.environment, inputs, state.actions)
    if isinstance(inputs, Cue) and reading.shape.spans == 1:
        state, seen = _as_one_span(state, seen)
    context, overflowed = _admit(state.context, seen.spans, reading.shape.context_budget)
    record = Step(overflowed)
    if reading.consolidates:
        triggered = overflowed | (seen.done & reading.final_write & state.context.real.any())
        state, record = _consolidate(reading, params, state, triggered)
        kept = state.context.where(~triggered)
        context, _ = _admit(kept, seen.spans, reading.shape.context_budget)
    gated = reading.acting.under_fast_weights and isinstance(state.memory.fast_weights, Bank)
    record = record._replace(action=action, question=take(question, None) if gated else None)
    return state._replace(environment=environment, context=context), record


def _consolidate(
    reading: ReadConfig, params: Params, state: State, triggered: Bool[Array, ""]
) -> tuple[State, Step]:
    """Turns the context into pairs, a summary or edits, and writes what the rule takes into Δ."""
    last_span = jnp.where(state.context.real & triggered, state.context.numbers, 0).max()
    record, earlier, memory = Step(triggered, last_span=last_span), state.earlier, state.memory
    if reading.extraction:
        assert params.extractor is not None
        pairs, action = run_if(triggered, partial(_extract, reading, params), state)
        if state.before is not None and pairs.contexts is None:
            pairs, last = _with_contexts(pairs, state.before, state.context.tokens)
            state = state._replace(before=select(triggered, last, state.before))
        record = record._replace(extraction=action, pairs=pairs)
        earlier = with_newest(earlier, pairs, params.extractor.grammar)
    elif reading.summary:
        summary, action = run_if(triggered, partial(_summarise, reading, params), state)
        record = record._replace(summary=action, text=summary)
        if reading.memory_tokens:
            earlier = select(summary.length > 0, summary, earlier)
    elif reading.managing:
        notebook, action, edits, valid = run_if(triggered, partial(_edit, reading, params), state)
        record = record._replace(edit=action, edits=edits, valid=valid)
        state = state._replace(notebook=select(triggered, notebook, state.notebook))
    else:
        record = record._replace(text=_context_text(reading, state).where(triggered))

    if reading.rule is not None:
        lesson = lesson_of(params, record)
        memory, report = write(reading.rule, params.model, params.rule, memory, lesson)
        record = record._replace(write=report)
    return state._replace(earlier=earlier, memory=memory), record


def _with_contexts(pairs: Pairs, before: Tokens, spans: Tokens) -> tuple[Pairs, Tokens]:
    """Gives each pair the text up to the end of its span. Also returns the last such text."""
    text, ends = join(before, spans.flatten()).pack(), before.length + spans.length.cumsum()
    places = jnp.maximum(ends - CONTEXT, 0)[:, None] + jnp.arange(CONTEXT)
    contexts = Tokens(text.ids[places], places < ends[:, None])
    each = jax.tree.map(lambda x: jnp.repeat(x[:, None], pairs.sources.shape[1], 1), contexts)
    return pairs._replace(contexts=each), take(contexts, -1)


def lesson_of(params: Params, record: Step) -> WriteBatch:
    """The `WriteBatch` that a step writes."""
    if record.text is not None:
        return text_lesson(params.template.head, record.text)
    flat = jax.tree.map(lambda x: rearrange(x, "spans n ... -> (spans n) ..."), record.pairs)
    return make_lesson(params.template, params.end, flat)


def _act(reading: ReadConfig, params: Params, state: State, cue: Cue) -> tuple[State, Action]:
    """Fills this turn's row of the actions, unless an empty action has closed this cue."""
    taken = state.actions.length > 0

    def sample(state: State) -> tuple[Tokens, Action]:
        return _sample_action(
            reading,
            params,
            state,
            cue.turn,
            cue.text,
            notes=_in_view(reading, params, state),
            actions=join(state.actions, params.newline).where(taken).flatten(),
            task=cue.text,
        )

    text, action = run_if((cue.fresh | taken[cue.turn - 1]) & (cue.text.length > 0), sample, state)
    actions = jax.tree.map(lambda x, new: x.at[cue.turn].set(new, mode="drop"), state.actions, text)
    return state._replace(actions=actions), action


def _reply(reading: ReadConfig, params: Params, state: State, exchange: Exchange) -> Action:
    def sample(state: State) -> Action:
        notes = join(exchange.evidence, _in_view(reading, params, state))
        slots = {"brief": exchange.brief, "notes": notes, "newest": exchange.newest}
        return _sample_action(reading, params, state, exchange.turn, exchange.newest, **slots)[1]

    return run_if(exchange.brief.length > 0, sample, state)


def _sample_action(
    reading: ReadConfig,
    params: Params,
    state: State,
    turn: Array,
    question: Tokens,
    **slots: Tokens,
) -> tuple[Tokens, Action]:
    acting, key = reading.acting, jax.random.fold_in(jax.random.fold_in(state.key, 2), turn)
    delta = state.memory.fast_weights if acting.under_fast_weights else {}
    delta = open_gate(params.model, delta, take(question, None))
    return compose(params.actor, params.model, delta, key, acting.tokens, acting.sampler, **slots)


def _edit(
    reading: ReadConfig, params: Params, state: State
) -> tuple[Notebook, Action, Edits, Array]:
    assert reading.managing and params.manager and state.notebook
    text = _context_text(reading, state)
    key = jax.random.fold_in(jax.random.fold_in(state.key, 4), state.context.numbers[0])
    return manage(
        reading.managing, params.manager, params.model, state.notebook, text, params.newline, key
    )


def _summarise(reading: ReadConfig, params: Params, state: State) -> tuple[Tokens, Action]:
    assert reading.summary is not None
    return compose(
        params.summariser,
        params.model,
        open_gate(params.model, state.memory.fast_weights, None),
        jax.random.fold_in(jax.random.fold_in(state.key, 3), state.context.numbers[0]),
        reading.summary.tokens,
        reading.summary.sampler,
        task=state.task,
        earlier=state.earlier,
        span=_context_text(reading, state),
    )


def _context_text(reading: ReadConfig, state: State) -> Tokens:
    return state.context.tokens.flatten().pack(reading.shape.context_budget)


def _in_view(reading: ReadConfig, params: Params, state: State) -> Tokens:
    """Any summary, then the context."""
    context = _context_text(reading, state)
    if not reading.summary:
        return context
    return join(join(state.earlier, params.newline).where(state.earlier.length > 0), context)


def _extract(reading: ReadConfig, params: Params, state: State) -> tuple[Pairs, Action | None]:
    context = state.context
    if context.pairs is not None:
        return context.pairs.where(context.real[:, None]), None
    assert reading.extraction is not None and params.extractor is not None
    return extract(
        reading.extraction,
        params.extractor,
        params.model,
        open_gate(params.model, state.memory.fast_weights, None),
        context,
        task=state.task,
        earlier=state.earlier,
        key=jax.random.fold_in(state.key, 0),
    )


def _as_one_span(state: State, seen: Observation) -> tuple[State, Observation]:
    """Where one extraction reads the whole context, a reply joins the earlier ones if it fits."""
    old, new = state.context, seen.spans
    both = join(old.tokens, new.tokens)
    joins = new.real & (both.length <= new.tokens.width)
    tokens = select(joins[0], both.pack(new.tokens.width), new.tokens)
    return state._replace(context=old.where(~joins)), seen._replace(
        spans=new._replace(tokens=tokens)
    )


def _admit(context: Spans, new: Spans, budget: int) -> tuple[Spans, Bool[Array, ""]]:
    """The newest spans that fit the context, and whether any had to be left out."""
    capacity = len(context.real)
    both = jax.tree.map(lambda old, added: jnp.concatenate([old, added]), context, new)
    tokens_from_here = jax.lax.cumsum(both.tokens.length, reverse=True)
    spans_from_here = jax.lax.cumsum(both.real.astype(jnp.int32), reverse=True)
    fits = both.real & (tokens_from_here <= budget) & (spans_from_here <= capacity)
    kept = take(both.where(fits), jnp.argsort(~fits, stable=True)[:capacity])
    return kept, (both.real & ~fits).any()


def read(reading: ReadConfig, params: Params, state: State, segment: Any) -> tuple[State, Step]:
    """Scans one segment of the input. Call it again with the new state to continue.

    Each step acts and observes. When the context would overflow, the agent consolidates it
    (extracts, summarises or writes to Δ) and clears it, or else drops its oldest text.

    A bank first grows to hold the segment. Under `jit` or `vmap` its use is unknown, so there call
    `make_room` beforehand: a write that finds no room is rejected.

    Args:
        reading: the agent's `reading`.
        params: θ₀, the prompts and the rule's parameters, as in `TextAgent.params`.
        state: from `start`, or from the previous segment.
        segment: the environment's inputs with a leading axis of steps, as from `stream_segments`.

    Returns:
        The new state, and a `Step` whose arrays have a leading axis of steps.
    """
    return scan(reading, params, make_room(reading, state, segment), segment)


@partial(jax.jit, static_argnames="reading")
def scan(reading: ReadConfig, params: Params, state: State, segment: Any) -> tuple[State, Step]:
    return jax.lax.scan(partial(step, reading, params), state, segment)


def answer_prefix(agent: Agent, params: Params, state: State) -> Tokens:
    """What every question of the episode follows."""
    if not agent.shows_context:
        return params.template.head
    return join(params.template.head, _in_view(agent.reading, params, state))


def answer(
    agent: Agent,
    params: Params,
    state: State,
    questions: Tokens,
    evidence: Tokens | None = None,
    numbers: Array | None = None,
) -> Action:
    """Answers a batch of questions under θ₀+Δ.

    Args:
        agent: gives the decoding settings, and whether the context is shown.
        params: θ₀ and the prompts, as in `TextAgent.params`.
        state: the state after `read`.
        questions: [questions, time]. An empty one is padding.
        evidence: text to put before each question, [questions, time].
        numbers: each question's number, which seeds its sample. The default counts from 0.

    Returns:
        The `prompts` that follow the shared prefix, [questions, time], and their `generation`,
            [questions, max_tokens].
    """
    chex.assert_rank(questions.ids, 2, custom_message="questions must be [questions, time]")
    config, prefix = agent.answering, answer_prefix(agent, params, state)
    # So that agents which differ in nothing that answers share one compilation.
    config = DecodeConfig(config.max_tokens, sampler=config.sampler, flow=config.flow)
    params = params._replace(rule=None, extractor=None, manager=None)
    delta, key = state.memory.fast_weights, state.key
    return _answer(config, params, delta, key, prefix, questions, evidence, numbers)


@partial(jax.jit, static_argnames="config")
def _answer(
    config: DecodeConfig,
    params: Params,
    fast_weights: Bank | Delta,
    key: Array,
    prefix: Tokens,
    questions: Tokens,
    evidence: Tokens | None,
    numbers: Array | None,
) -> Action:
    def asking(*after: Tokens) -> Tokens:
        filled = params.template.fill(notes=evidence, question=join(questions, *after))
        return filled.where(questions.length > 0)

    prompts, guide = asking(), None
    if config.flow:
        guide = Guide(asking(params.posterior), config.flow)
        prompts = asking(Tokens.empty(params.posterior.width))
    delta = open_gate(params.model, fast_weights, questions)
    numbers = jnp.arange(len(prompts.ids)) if numbers is None else numbers
    generation = generate(
        params.model,
        prompts,
        jax.vmap(partial(jax.random.fold_in, jax.random.fold_in(key, 1)))(numbers),
        max_tokens=config.max_tokens,
        constraint=params.stop,
        sampler=config.sampler,
        fast_weights=delta,
        prefix=prefill(params.model, prefix, delta),
        guide=guide,
    )
    return Action(prompts, generation)


@partial(jax.jit, static_argnames="agent")
def rollout(
    agent: Agent,
    params: Params,
    segment: Any,
    questions: Tokens,
    key: Array,
    task: Tokens | None = None,
) -> tuple[State, Trajectory]:
    """Runs a whole episode as one compiled function: `start`, `read`, then `answer`.

    Args:
        agent: an agent that does not retrieve. It is static under `jit`.
        params: θ₀, the prompts and the rule's parameters, as in `TextAgent.params`.
        segment: the whole input as one segment, with a leading axis of steps.
        questions: [questions, time]. An empty one is padding.
        key: the episode's PRNG key.
        task: the text shown to question-aware extraction, [time].

    Returns:
        The final state, and the trajectory with its `steps`, `answers` and their `prefix`.

    Raises:
        ValueError: if the agent retrieves, which needs the host.
    """
    if agent.evidence:
        raise ValueError(
            f"{agent.name} retrieves on the host: call `read`, retrieve, and `answer`."
        )
    state = start(agent.reading, params, segment, key, task)
    state, steps = scan(agent.reading, params, state, segment)
    answers = answer(agent, params, state, questions)
    prefix = answer_prefix(agent, params, state)
    return state, Trajectory(steps, answers, prefix, questions=questions)
