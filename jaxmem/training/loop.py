"""The training loop: draw a batch, update, log, save, and stop cleanly on a signal."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmem.data.progress import Report
from jaxmem.errors import require
from jaxmem.models.checkpoint import resolve_dtype
from jaxmem.models.mesh import compiler_options, local, off_the_mesh
from jaxmem.models.processes import from_all
from jaxmem.models.sharding import placed
from jaxmem.training.base import is_fully_sharded, narrowed
from jaxmem.training.checkpoints import Checkpoints
from jaxmem.training.config import Training
from jaxmem.training.gradient import deal
from jaxmem.training.held_out import HeldOut
from jaxmem.training.logs import MetricsLog, plot_curves
from jaxmem.training.objective import Arrays, Measure, Metrics, Objective
from jaxmem.training.shares import Selection
from jaxmem.training.splits import Splits
from jaxmem.training.update import TrainState, make_optimizer, update

_log = logging.getLogger(__name__)


class TrainingRun(NamedTuple):
    config: Training
    objective: Objective
    splits: Splits
    out: Path
    checkpoints: Checkpoints
    mesh: Mesh | None
    wandb: Any = None


def batches(count: int, size: int, seed: int) -> grain.DatasetIterator:
    """Endless lists of indices, reshuffled for each epoch. The iterator's state can be saved."""
    in_turn = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    endless = grain.MapDataset.range(count).shuffle(seed).repeat().to_iter_dataset(in_turn)
    return iter(endless.batch(size, batch_fn=list))


def update_step(config: Training, measure: Measure, mesh: Mesh | None) -> Any:
    """`update`, compiled. The new state takes the memory of the old."""
    fixed = measure, make_optimizer(config), config.micro_batch
    dtype, fully_sharded = resolve_dtype(config.dtype), is_fully_sharded(config)
    step = partial(update, *fixed, mesh=mesh, dtype=dtype, fully_sharded=fully_sharded)
    return jax.jit(step, donate_argnums=0, compiler_options=compiler_options(mesh))


def optimise(
    run: TrainingRun, last: int, key: jax.Array, report: Report
) -> tuple[Arrays, dict[str, Any]]:
    config, objective, splits, out, checkpoints, mesh, wandb = run

    def owned(tree: Any) -> Any:
        """A copy, since an update overwrites its state."""
        return jax.tree.map(jnp.copy, placed(tree, mesh, master=True))

    def here() -> Arrays:
        """The arrays on this process's own rows of the mesh."""
        return placed(narrowed(state.arrays, resolve_dtype(config.dtype)), local(mesh))

    take_update, frozen = (
        update_step(config, objective.measure, mesh),
        placed(objective.frozen, mesh, master=is_fully_sharded(config)),
    )
    data = batches(len(splits["train"]), config.batch, config.seed)
    state = TrainState(*owned((objective.trainable, (), key, jnp.int32(0), objective.kept)))
    state = state._replace(
        optimizer_state=placed(make_optimizer(config).init(state.trainable), mesh, master=True)
    )
    if step := checkpoints.step:
        state = checkpoints.restore(state, data)

    with (
        closing(MetricsLog(out / "metrics.jsonl", step, config.tensorboard, wandb)) as metrics,
        closing(MetricsLog(out / "held_out.jsonl", step, config.tensorboard, wandb)) as scores,
        closing(MetricsLog(out / "samples.jsonl", step, tensorboard=False)) as samples,
        _deferred_signals() as signals,
    ):
        held_out = HeldOut(objective, splits.get("held_out", ()), key, scores)

        def stopping() -> bool:
            """A signal to one process stops them all, after the same step."""
            received = from_all(signals.copy)
            signals.extend(set(received) - set(signals))
            return bool(received)

        def evaluate_if_due() -> None:
            if step % config.evaluate_every == 0 or step == last:
                with checkpoints.saving_on_error(step, state, data):
                    held_out.evaluate(step, here(), report, stopped=lambda: bool(signals))
                plot_curves(out / "curves.png", metrics.lines, scores.lines)

        evaluate_if_due()
        stage = "training"
        while not stopping() and step < last:
            report(stage, step, last)
            arrays, for_draw = here(), jax.random.fold_in(off_the_mesh(state.key), 2)
            fresh = objective.refresh(arrays, step)
            state = state._replace(kept=state.kept | owned(fresh))
            with checkpoints.saving_on_error(step, state, data):
                examples = Selection(splits["train"], next(data))
                drawn = objective.draw(arrays | fresh, examples, for_draw)
            del arrays  # the update needs their memory
            batch, updates = deal(drawn.batch, config.rows, config.micro_batch, mesh), []
            for _ in range(config.optimizer.updates):
                state, measured = take_update(state, frozen, batch)
                updates.append(jax.device_get(measured))
            step += 1
            line = metrics.add(step, drawn.metrics | _over_updates(updates))
            if drawn.sample:
                samples.add(step, drawn.sample)
            if line["skipped"]:
                _log.warning("Step %d was not finite, and was skipped.", step)
            else:
                stage = f"training, {objective.headline} {line[objective.headline]:.3f}"
            require(
                int(state.skips_in_a_row) < config.optimizer.max_skips,
                f"{state.skips_in_a_row} steps in a row were not finite. Try lower learning rates, "
                "in another --out. For Adam inside a write, use jaxmem.memory.sgd:adam.",
            )
            if step % config.save_every == 0:
                checkpoints.save(step, state, data)
            evaluate_if_due()
        if step > checkpoints.step:
            checkpoints.save(step, state, data)
        if signals:
            _log.warning("Stopped after step %d. Run the same command again to resume.", step)
    skipped = sum(line["skipped"] for line in metrics.lines)
    return state.arrays, {"step": step, "skipped": skipped, "held_out": scores.lines}


def _over_updates(updates: list[Metrics]) -> dict[str, Any]:
    means = jax.tree.map(lambda *values: np.mean(values), *updates)
    return means | {"skipped": means["skipped"] > 0}


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes SIGTERM and Ctrl-C in a list, and acts on them when the block is over."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        received.append(number)

    previous = {n: signal.signal(n, note) for n in (signal.SIGTERM, signal.SIGINT) if is_main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signal.SIGTERM in received:
        raise SystemExit(128 + signal.SIGTERM)
    if received:
        raise KeyboardInterrupt
