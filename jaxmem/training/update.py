"""One step of the outer optimiser, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxmem.batching import select
from jaxmem.models.sharding import shardings
from jaxmem.training.base import narrowed
from jaxmem.training.config import Training
from jaxmem.training.gradient import ShardedBatch, mean_gradient
from jaxmem.training.objective import Arrays, Measure, Metrics


class TrainState(NamedTuple):
    """The state that an update changes and a checkpoint saves."""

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
    settings, rates = config.optimizer, config.rates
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


def update(
    measure: Measure,
    optimizer: optax.GradientTransformation,
    micro_batch: int,
    state: TrainState,
    frozen: Any,
    batch: ShardedBatch,
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = jnp.float32,
    fully_sharded: bool = False,
) -> tuple[TrainState, Metrics]:
    """A step that is not finite changes neither the parameters nor the optimiser."""
    key, step_key = jax.random.split(state.key)

    def with_kept(trainable: Arrays, constants: tuple[Arrays, Any], *rest: Any) -> Metrics:
        return measure(constants[0] | trainable, constants[1], *rest)

    working, constants = narrowed(state.trainable, dtype), (state.kept, frozen)
    gradient, metrics = mean_gradient(
        with_kept, micro_batch, working, constants, batch, step_key, mesh, fully_sharded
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
    state = select(finite, taken, skipped)
    if mesh:
        state = jax.lax.with_sharding_constraint(state, shardings(state, mesh, master=True))
    return state, metrics | {"gradient_norm": norm, "skipped": ~finite}
