"""One step of the outer optimiser, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from jaxmem.batching import in_batches, select, take
from jaxmem.training.config import Training
from jaxmem.training.objective import Arrays, Measure, Metrics


class TrainState(NamedTuple):
    trainable: Arrays
    optimizer_state: optax.OptState
    key: Array
    skips_in_a_row: Int[Array, ""]
    kept: Arrays
    """Not trained, but saved with the rest."""

    @property
    def arrays(self) -> Arrays:
        return self.kept | self.trainable


def make_optimizer(config: Training) -> optax.GradientTransformation:
    """Each parameter has its own rate and its own clipping: their gradients differ in scale."""
    settings, rates = config.optimizer, config.learn.rates
    decay = optax.cosine_decay_schedule(1.0, config.steps, settings.final_share)

    def adamw(peak: float) -> optax.GradientTransformation:
        def rate(updates: Array) -> Array:
            step = updates // settings.updates
            return peak * jnp.minimum((step + 1) / (settings.warmup_steps + 1), 1) * decay(step)

        return optax.chain(
            optax.clip_by_global_norm(settings.clip),
            optax.adamw(rate, weight_decay=settings.weight_decay),
        )

    labels = {name: name for name in rates}
    return optax.partition({name: adamw(peak) for name, peak in rates.items()}, labels)


def mean_gradient(
    measure: Measure, micro_batch: int, trainable: Arrays, frozen: Any, batch: Any, key: Array
) -> tuple[Arrays, Metrics]:
    """The gradient of the loss, and the metrics, each as a mean over the batch's examples."""
    count = len(jax.tree.leaves(batch)[0])

    def share(trainable: Arrays, examples: Any, numbers: Array) -> tuple[Array, Metrics]:
        def one(example: Any, number: Array) -> Metrics:
            return measure(trainable, frozen, example, jax.random.fold_in(key, number))

        if micro_batch == 1:  # with no `vmap`, a `cond` can still skip its padding
            metrics = take(one(*take((examples, numbers), 0)), None)
        else:
            metrics = jax.vmap(one)(examples, numbers)
        shares = jax.tree.map(lambda x: x.sum() / count, metrics)
        return shares["loss"], shares

    def add(total: Arrays, inputs: tuple[Any, Array]) -> tuple[Arrays, Metrics]:
        gradient, shares = jax.grad(share, has_aux=True)(trainable, *inputs)
        return jax.tree.map(jnp.add, total, gradient), shares

    zeros = jax.tree.map(jnp.zeros_like, trainable)
    gradient, shares = jax.lax.scan(add, zeros, in_batches((batch, jnp.arange(count)), micro_batch))
    return gradient, jax.tree.map(jnp.sum, shares)


def update(
    measure: Measure,
    optimizer: optax.GradientTransformation,
    micro_batch: int,
    state: TrainState,
    frozen: Any,
    batch: Any,
) -> tuple[TrainState, Metrics]:
    """A step that is not finite changes neither the parameters nor the optimiser."""
    key, step_key = jax.random.split(state.key)

    def with_kept(trainable: Arrays, *rest: Any) -> Metrics:
        return measure(state.kept | trainable, *rest)

    gradient, metrics = mean_gradient(
        with_kept, micro_batch, state.trainable, frozen, batch, step_key
    )
    decaying = dict(state.trainable)
    if "adapter_start" in state.kept:  # an adapter changes nothing at its start, and not at 0
        decaying["adapter"] = optax.tree.sub(decaying["adapter"], state.kept["adapter_start"])
    steps, optimizer_state = optimizer.update(gradient, state.optimizer_state, decaying)
    norm = optax.tree.norm(gradient)
    finite = jnp.isfinite(metrics["loss"] + norm + optax.tree.norm(steps))
    taken = TrainState(
        optax.apply_updates(state.trainable, steps), optimizer_state, key, jnp.int32(0), state.kept
    )
    skipped = state._replace(key=key, skips_in_a_row=state.skips_in_a_row + 1)
    return select(finite, taken, skipped), metrics | {"gradient_norm": norm, "skipped": ~finite}
