"""GRPO on a `StepTask` as one compiled loop, so that a run takes seconds.

It uses the trainer's decoder, sampler, credit methods and adapters, but no text and no Δ.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from einops import rearrange
from jaxtyping import Array, Float, Int

from experiments.credit.tasks import VOCABULARY, StepTask
from jaxmem.models.adapter import Adapter
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder, random_model
from jaxmem.models.forward import forward
from jaxmem.sampling.constraints import StopAt
from jaxmem.sampling.decode import generate
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens
from jaxmem.training.credit.base import Credit, Group, Method, assign

CONFIG = DecoderConfig(
    VOCABULARY, 48, 96, layers=2, heads=2, kv_heads=2, head_width=24, rope_theta=100.0
)
EPISODES, GROUP, HELD_OUT, DEMONSTRATION_STEPS = 4, 8, 512, 600
_WARM_UP = 5


class Arm(NamedTuple):
    """One side of a comparison. With no adapter, all weights are trained."""

    methods: tuple[Method, ...] = ()
    adapter: Adapter | None = None


def _unpadded(ids: Array) -> Tokens:
    return Tokens(ids, jnp.ones(ids.shape, bool))


def _replay(
    model: Decoder, prompts: Array, replies: Int[Array, "rows time"]
) -> tuple[Array, Array]:
    """The log-probability of each token of the replies, and the last layer's state at it."""
    hidden = forward(model, _unpadded(jnp.concatenate([prompts, replies], 1)), {}).hidden
    logits = model.unembed(hidden[:, prompts.shape[1] - 1 : -1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, replies)
    return -losses, model.norm(hidden[:, prompts.shape[1] :])


def _descend(loss: Any, start: Any, rate: Any, steps: Any, key: Array) -> Any:
    """Adam with the trainer's clipping and schedule. `loss` takes the parameters and a key."""

    def schedule(step: Array) -> Array:
        decay = 0.55 + 0.45 * jnp.cos(jnp.pi * step / steps)
        return rate * jnp.minimum((step + 1) / _WARM_UP, decay)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def step(number: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        gradient = jax.grad(loss)(carry[0], jax.random.fold_in(key, number))
        updates, state = optimizer.update(gradient, carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]


@partial(jax.jit, static_argnames="task")
def partly_right_model(task: StepTask, key: Array) -> Decoder:
    def loss(model: Decoder, key: Array) -> Array:
        for_prompts, for_replies = jax.random.split(key)
        prompts = task.prompts(for_prompts, 32)
        return -_replay(model, prompts, task.demonstrations(for_replies, prompts))[0].mean()

    untrained = random_model(CONFIG, key, scan_layers=False)
    return _descend(loss, untrained, 1e-2, DEMONSTRATION_STEPS, key)


def _play(
    task: StepTask, model: Decoder, key: Array, episodes: int, group: int
) -> tuple[Array, Array, dict[str, Any]]:
    """The prompts, replies and signals of episodes × group rollouts."""
    for_prompts, for_replies, for_episodes, for_rollouts = jax.random.split(key, 4)
    prompts = task.prompts(for_prompts, episodes).repeat(group, 0)
    replies = generate(
        model,
        _unpadded(prompts),
        for_replies,
        max_tokens=task.reply_tokens,
        constraint=StopAt(jnp.zeros(VOCABULARY, bool)),
        sampler=Sampler(1.0),
    ).tokens.ids
    keys = (
        jnp.repeat(jax.random.split(for_episodes, episodes), group),
        jax.random.split(for_rollouts, len(prompts)),
    )
    return prompts, replies, jax.vmap(task.scored)(prompts, replies, *keys)


def _likelihood(
    task: StepTask, model: Decoder, prompts: Array, replies: Array
) -> Float[Array, "rows"]:
    """Of the right answer, after each rollout's own thought."""
    thoughts = jnp.concatenate([prompts, replies[:, : task.steps]], 1)
    return _replay(model, thoughts, 2 * task.right_steps(prompts))[0].sum(1)


def _credit(
    task: StepTask,
    arm: Arm,
    model: Decoder,
    prompts: Array,
    replies: Array,
    signals: dict[str, Any],
) -> Credit:
    """XLA leaves out whatever the arm's methods do not read."""
    log_probs, states = _replay(model, prompts, replies)
    steps = jnp.broadcast_to(jnp.arange(task.reply_tokens), replies.shape)
    rows = Group(
        mask=steps >= 0,
        steps=steps,
        log_probs=log_probs,
        states=states,
        last_states=states[:, -1:],
        likelihood=_likelihood(task, model, prompts, replies),
        thought=steps < task.steps,
        **signals,
    )
    groups = jax.tree.map(lambda x: rearrange(x, "(e g) ... -> e g ...", g=GROUP), rows)
    credit = jax.vmap(partial(assign, arm.methods))(groups)
    return jax.tree.map(lambda x: rearrange(x, "e g ... -> (e g) ..."), credit)


@partial(jax.jit, static_argnames=("task", "arm"))
def trained(
    task: StepTask, arm: Arm, start: Decoder, rate: float, steps: int, key: Array
) -> Decoder:
    """One update for each batch, so the probability ratio is 1 and nothing is clipped."""
    first = arm.adapter.init(start, key) if arm.adapter else start

    def current(trainable: Any) -> Decoder:
        return arm.adapter.merged(start, trainable, first) if arm.adapter else trainable

    def loss(trainable: Any, key: Array) -> Array:
        model = current(trainable)
        fixed = jax.lax.stop_gradient(model)
        prompts, replies, signals = _play(task, fixed, key, EPISODES, GROUP)
        credit = _credit(task, arm, fixed, prompts, replies, signals)
        gain = (credit.advantages * _replay(model, prompts, replies)[0]).sum()
        if any("likelihood" in getattr(method, "needs", ()) for method in arm.methods):
            gain += credit.likelihood_weight @ _likelihood(task, model, prompts, replies)
        return -gain / replies.size

    return current(_descend(loss, first, rate, steps, key))


@partial(jax.jit, static_argnames="task")
def held_out_score(task: StepTask, model: Decoder, key: Array) -> Float[Array, ""]:
    """The mean reward in percent, of one sampled reply to each of many new prompts."""
    return 100 * _play(task, model, key, HELD_OUT, 1)[2]["rewards"].mean()
