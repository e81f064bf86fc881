"""One episode as pure functions: `read` is the scan, `answer` follows it, `rollout` is both.

Everything here is written for one episode. `vmap` makes a group, each member with its own Δ.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool

from jaxmem.batching import run_if, take
from jaxmem.envs.base import Spans
from jaxmem.memory.rows import Pairs, make_lesson
from jaxmem.memory.rule import MemoryState, WriteReport, write
from jaxmem.rollout.agents import Agent, Reading
from jaxmem.rollout.extraction import Action, extract, with_newest
from jaxmem.rollout.params import Params
from jaxmem.sampling.decode import generate, prefill
from jaxmem.tokens import Tokens, join


class State(NamedTuple):
    """The scan's carry. The paper's names are in brackets."""

    environment: Any
    task: Tokens
    """[q] Shown to question-aware extraction."""
    context: Spans
    """[h] The text since the last trigger, oldest first."""
    earlier: Tokens
    """[m] The newest pairs, as text."""
    memory: MemoryState
    """[Δ]"""
    key: Array


class Step(NamedTuple):
    """What one step did. A field is None where the agent has no such part."""

    triggered: Bool[Array, ""]
    extraction: Action | None
    pairs: Pairs | None
    write: WriteReport | None


class Trajectory(NamedTuple):
    steps: Step
    answers: Action


def start(
    reading: Reading, params: Params, segment: Any, key: Array, task: Tokens | None = None
) -> State:
    """An empty context and Δ = 0. Only the shapes of `segment` are used."""
    environment = reading.environment.reset()
    _, seen = jax.eval_shape(reading.environment.step, environment, take(segment, 0))
    rule, extraction = reading.rule, reading.extraction
    return State(
        environment=environment,
        task=Tokens.empty(0) if task is None else task,
        context=jax.tree.map(jnp.zeros_like, seen.spans),
        earlier=Tokens.empty(extraction.earlier_tokens if extraction else 0),
        memory=rule.init(params.model, params.rule) if rule else MemoryState({}),
        key=key,
    )


def step(reading: Reading, params: Params, state: State, inputs: Any) -> tuple[State, Step]:
    """Observe. If the context would overflow, extract from it, write, and clear it."""
    environment, seen = reading.environment.step(state.environment, inputs)
    context, overflowed = _admit(state.context, seen.spans, reading.shape.context_budget)
    if reading.extraction is None:
        state = state._replace(environment=environment, context=context)
        return state, Step(overflowed, None, None, None)

    triggered = overflowed | (seen.done & reading.final_write & state.context.real.any())
    pairs, action = run_if(triggered, partial(_extract, reading, params), state)

    memory, report = state.memory, None
    if reading.rule is not None:
        flat = jax.tree.map(lambda x: rearrange(x, "spans pairs ... -> (spans pairs) ..."), pairs)
        lesson = make_lesson(params.template, params.end, flat)
        memory, report = write(reading.rule, params.model, params.rule, memory, lesson)

    assert params.extractor is not None
    earlier = with_newest(state.earlier, pairs, params.extractor.grammar)
    kept = state.context.where(~triggered)
    context, _ = _admit(kept, seen.spans, reading.shape.context_budget)
    state = state._replace(environment=environment, context=context, earlier=earlier, memory=memory)
    return state, Step(triggered, action, pairs, report)


def _extract(reading: Reading, params: Params, state: State) -> tuple[Pairs, Action | None]:
    context = state.context
    if context.pairs is not None:
        return context.pairs.where(context.real[:, None]), None
    assert reading.extraction is not None and params.extractor is not None
    return extract(
        reading.extraction,
        params.extractor,
        params.model,
        state.memory.fast_weights,
        context,
        task=state.task,
        earlier=state.earlier,
        key=jax.random.fold_in(state.key, 0),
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


@partial(jax.jit, static_argnames="reading")
def read(reading: Reading, params: Params, state: State, segment: Any) -> tuple[State, Step]:
    """Scans a segment of the input. Call it again with the new state to read on."""
    return jax.lax.scan(partial(step, reading, params), state, segment)


def answer_prefix(agent: Agent, params: Params, state: State) -> Tokens:
    """What every question of the episode follows."""
    if not agent.shows_context:
        return params.template.head
    context = state.context.tokens.flatten().pack(agent.reading.shape.context_budget)
    return join(params.template.head, context)


@partial(jax.jit, static_argnames="agent")
def answer(
    agent: Agent,
    params: Params,
    state: State,
    questions: Tokens,
    evidence: Tokens | None = None,
    numbers: Array | None = None,
) -> Action:
    """Answers a batch of questions under θ₀+Δ. An empty question is padding.

    Args:
        evidence: text to put before each question, [questions, time].
        numbers: each question's number, which seeds its sample. The default counts from 0.
    """
    model, delta = params.model, state.memory.fast_weights
    prompts = params.template.fill(notes=evidence, question=questions).where(questions.length > 0)
    numbers = jnp.arange(len(prompts.ids)) if numbers is None else numbers
    generation = generate(
        model,
        prompts,
        jax.vmap(partial(jax.random.fold_in, jax.random.fold_in(state.key, 1)))(numbers),
        max_tokens=agent.answering.max_tokens,
        constraint=params.stop,
        sampler=agent.answering.sampler,
        fast_weights=delta,
        prefix=prefill(model, answer_prefix(agent, params, state), delta),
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
    """A whole episode as one compiled function, for an agent that does not retrieve."""
    if agent.evidence:
        raise ValueError(
            f"{agent.name} retrieves on the host: call `read`, retrieve, and `answer`."
        )
    state = start(agent.reading, params, segment, key, task)
    state, steps = read(agent.reading, params, state, segment)
    return state, Trajectory(steps, answer(agent, params, state, questions))
