"""Scoring an episode again: each token under θ₀+Δ_t, with the Δ of the step that sampled it.

No Δ is stored. It is a function of θ₀ and of what the episode wrote, so the writes are run again.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Literal, NamedTuple, get_args

import jax
from jaxtyping import Array, Bool, Float

from jaxmem.batching import map_batches, run_if, take
from jaxmem.memory.bank import Bank, open_gate
from jaxmem.memory.rule import MemoryState, write
from jaxmem.memory.unrolling import EXACT, Unrolling
from jaxmem.models.adapter import Factors, with_factors
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.forward import forward
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.episode import Step, Trajectory, lesson_of, room_for
from jaxmem.rollout.extraction import Action
from jaxmem.rollout.params import Params
from jaxmem.sampling.constraints import Constraint
from jaxmem.sampling.sampler import GREEDY, Sampler
from jaxmem.sampling.score import Scores, score
from jaxmem.tokens import Tokens

Kind = Literal["action", "extraction", "summary", "edit", "answer"]
KINDS: tuple[Kind, ...] = get_args(Kind)
"""In the order in which they are sampled."""
TARGET = "target"


class Replayed(NamedTuple):
    """The tokens of one kind, shaped as in the trajectory. Scores are 0 where none was chosen."""

    chosen: Bool[Array, "*tokens"]
    sampled: Float[Array, "*tokens"]
    """Log-probabilities, as they were when the tokens were drawn."""
    log_probs: Float[Array, "*tokens"]
    """As they are now. Only these have a gradient."""
    reference: Float[Array, "*tokens"]
    """Under the reference model, with the same Δ."""
    entropies: Float[Array, "*tokens"]
    states: Float[Array, "*tokens width"] | None = None
    """The last layer's, of forced tokens too."""


class _Setting(NamedTuple):
    """All that tokens of one kind were sampled under, apart from their prompts and θ₀."""

    head: Tokens
    constraint: Constraint
    sampler: Sampler
    fast_weights: FastWeights | Bank
    batch: int = 1
    adapter: Factors | None = None


def actions_of(trajectory: Trajectory) -> dict[str, Action]:
    steps = trajectory.steps
    actions = {
        "action": steps.action,
        "extraction": steps.extraction,
        "summary": steps.summary,
        "edit": steps.edit,
        "answer": trajectory.answers,
    }
    return {kind: action for kind, action in actions.items() if action is not None}


def _settings(
    agent: Agent, params: Params, delta: FastWeights | Bank, prefix: Tokens
) -> dict[str, _Setting]:
    reading, acting, answering = agent.reading, agent.reading.acting, agent.answering
    actor, summariser = params.actor, params.summariser
    acts_under = delta if acting.under_fast_weights else {}
    answers_under = {} if agent.evidence else delta
    settings = {
        "action": _Setting(actor.template.head, actor.constraint, acting.sampler, acts_under),
        "answer": _Setting(prefix, params.stop, answering.sampler, answers_under, answering.batch),
    }
    settings[TARGET] = settings["answer"]._replace(sampler=GREEDY)
    if reading.managing and params.manager:
        template, form = params.manager.composer
        settings["edit"] = _Setting(template.head, form, reading.managing.sampler, {})
    if summary := reading.summary:
        head = summariser.template.head
        settings["summary"] = _Setting(head, summariser.constraint, summary.sampler, delta)
    if (extraction := reading.extraction) and params.extractor:
        template, grammar, adapter, _ = params.extractor
        under = delta if extraction.under_fast_weights else {}
        settings["extraction"] = _Setting(
            template.head, grammar, extraction.sampler, under, extraction.batch, adapter
        )
    return settings


def _replay_action(
    model: Decoder,
    reference: Decoder | None,
    remat: bool,
    setting: _Setting,
    action: Action,
    questions: Tokens | None,
) -> Replayed:
    chosen = action.generation.chosen

    def scorer(model: Decoder, fast_weights: FastWeights | Bank) -> Callable[..., Scores]:
        model = with_factors(model, setting.adapter or {})
        head, unasked = take(setting.head, None), open_gate(model, fast_weights, None)
        return partial(
            score,
            model,
            constraint=setting.constraint,
            sampler=setting.sampler,
            prefix=forward(model, head, unasked, remat=remat).cache,
            remat=remat,
        )

    def scores(asked: tuple[Action, Tokens | None]) -> list[Scores]:
        # The two passes go side by side, so that XLA runs the layers that they share once.
        now = scorer(model, setting.fast_weights)
        fixed = jax.lax.stop_gradient(setting.fast_weights)
        then = None if reference is None else scorer(reference, fixed)

        def of(rows: tuple[Action, Tokens | None]) -> list[Scores]:
            delta = open_gate(model, setting.fast_weights, rows[1])
            constant = [then(*rows[0], fast_weights=jax.lax.stop_gradient(delta))] if then else []
            return [now(*rows[0], fast_weights=delta), *constant]

        if len(chosen) <= setting.batch:
            return of(asked)
        return map_batches(of, asked, chosen.any(1), setting.batch)

    # What a `cond` keeps for the backward pass is copied out of it, with its slices of θ₀.
    each = run_if(chosen.any(), jax.checkpoint(scores) if remat else scores, (action, questions))
    now, constant = each[0], jax.lax.stop_gradient(each[-1].log_probs)
    sampled = action.generation.log_probs
    return Replayed(chosen, sampled, now.log_probs, constant, now.entropies, now.states)


def replay(
    agent: Agent,
    params: Params,
    trajectory: Trajectory,
    *,
    kinds: Collection[str] | None = None,
    reference: Decoder | None = None,
    through_writes: Unrolling | None = None,
    remat: bool = False,
) -> dict[str, Replayed]:
    """The tokens of one episode, scored under `params`. So is its `target`, if it has one.

    Args:
        kinds: which to score. The default is all that the episode has.
        through_writes: how the gradient passes through Δ. Without it Δ is a constant, as in TMEM.
        remat: keep each layer's input alone for the backward pass.
    """
    rule, unrolling = agent.reading.rule, through_writes or EXACT
    writer = params if through_writes else jax.lax.stop_gradient(params)
    wanted = [kind for kind in actions_of(trajectory) if kinds is None or kind in kinds]
    wanted.append(TARGET)
    replay_action = partial(_replay_action, params.model, reference, remat)

    def replayed(
        memory: MemoryState, actions: dict[str, Action], questions: dict[str, Tokens | None]
    ) -> dict[str, Replayed]:
        settings = _settings(agent, params, memory.fast_weights, trajectory.prefix)
        return {
            kind: replay_action(settings[kind], actions[kind], questions.get(kind))
            for kind in wanted
            if kind in actions
        }

    def step(memory: MemoryState, record: Step) -> tuple[MemoryState, dict[str, Replayed]]:
        actions = actions_of(trajectory._replace(steps=record, answers=None))
        scored = replayed(memory, actions, {"action": record.question})
        if rule is not None:
            lesson = lesson_of(writer, record)
            memory, _ = write(rule, writer.model, writer.rule, memory, lesson, unrolling)
        return memory, scored

    empty = rule.init(writer.model, writer.rule) if rule else MemoryState({})
    steps = trajectory.steps
    ready = steps.pairs if steps.extraction is None else None
    empty = empty.with_room(*room_for(agent.reading, ready, len(steps.triggered)))
    memory, of_steps = unrolling.scan(step, empty, steps)
    last = {"answer": trajectory.answers, TARGET: trajectory.target}
    asked = {name: x for name, x in last.items() if x is not None}
    return of_steps | replayed(memory, asked, dict.fromkeys(asked, trajectory.questions))
