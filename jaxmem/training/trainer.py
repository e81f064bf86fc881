"""`train`: from a configuration to a folder of metrics, checkpoints and what was learned."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.errors import require
from jaxmem.host.hub import checkpoint_folder
from jaxmem.host.progress import Report, silent
from jaxmem.models.checkpoint import load_model
from jaxmem.models.export import export_model
from jaxmem.models.toy import write_toy_checkpoint
from jaxmem.rollout.agents import seed_key
from jaxmem.settings import TOY
from jaxmem.text.tokenizer import load_tokenizer
from jaxmem.training.base import make_base, starting_arrays
from jaxmem.training.checkpoints import Checkpoints
from jaxmem.training.config import Training
from jaxmem.training.curves import plot_curves
from jaxmem.training.datasets import Splits, batches, load_examples, prepare_datasets, texts_of
from jaxmem.training.folder import claim
from jaxmem.training.grpo import grpo_objective
from jaxmem.training.held_out import HeldOut
from jaxmem.training.logs import Log
from jaxmem.training.meta import meta_objective
from jaxmem.training.objective import Arrays, Metrics, Objective
from jaxmem.training.sft import sft_objective
from jaxmem.training.update import TrainState, make_optimizer, update

_OBJECTIVES = {"meta": meta_objective, "sft": sft_objective, "grpo": grpo_objective}
_log = logging.getLogger(__name__)


def train(
    config: Training, out: str | Path, *, steps: int | None = None, report: Report = silent
) -> dict[str, Any]:
    """Trains until step `steps`, or the configuration's last. If `out` has a checkpoint, resumes.

    SIGTERM and Ctrl-C finish the step, save, and then raise `SystemExit` and `KeyboardInterrupt`.

    Returns:
        The `step` reached, how many were `skipped`, and the lines of `held_out` evaluation.
    """
    out, last = Path(out), config.steps if steps is None else steps
    require(last > 0, "--steps must be 1 or more.")
    require(bool(config.learn.rates), "Nothing to train. Give a rate under learn, as learn.model.")
    key = seed_key(config.seed)
    report("reading the examples", 0, 1)
    splits = load_examples(config)
    with claim(out, config):
        report("loading the model", 0, 1)
        source = _toy(config, splits, out) if config.model == TOY else config.model
        master = load_model(source, "float32" if config.learn.model else config.dtype)
        report("preparing", 0, 1)
        base, tokenizer = make_base(config, master), load_tokenizer(source)
        objective = _OBJECTIVES[config.objective](config, base, tokenizer, splits, out)
        datasets = prepare_datasets(splits, out / "tfds")
        trainable, kept = starting_arrays(config, master, key)
        objective = objective._replace(
            trainable=objective.trainable | trainable, kept=objective.kept | kept
        )

        arrays, result = _optimise(config, objective, datasets, out, last, key, report)
        report("exporting", 0, 1)
        objective.export(arrays)
        if trainable:
            exact = base.replace(
                model=master if config.learn.model else load_model(source, "float32")
            )
            export_model(
                exact.current(arrays), checkpoint_folder(source, weights=False), out / "model"
            )
    return result


def _toy(config: Training, splits: Splits, out: Path) -> Path:
    folder = out / TOY
    if not (folder / "model.safetensors").exists():
        texts = (text for example in splits["train"] for text in texts_of(example))
        write_toy_checkpoint(folder, texts, config.seed)
    return folder


def _optimise(
    config: Training,
    objective: Objective,
    datasets: dict[str, grain.MapDataset],
    out: Path,
    last: int,
    key: jax.Array,
    report: Report,
) -> tuple[Arrays, dict[str, Any]]:
    optimizer, trainable = make_optimizer(config), objective.trainable
    take_update = jax.jit(partial(update, objective.measure, optimizer, config.micro_batch))
    data = batches(datasets["train"], config.batch, config.seed)
    state = TrainState(trainable, optimizer.init(trainable), key, jnp.int32(0), objective.kept)
    checkpoints = Checkpoints(out / "checkpoints")
    if step := checkpoints.step:
        state = checkpoints.restore(state, data)

    with (
        closing(Log(out / "metrics.jsonl", step, config.tensorboard)) as metrics,
        closing(Log(out / "held_out.jsonl", step, config.tensorboard)) as scores,
        closing(Log(out / "samples.jsonl", step, tensorboard=False)) as samples,
        _deferred_signals() as signals,
    ):
        held_out = HeldOut(objective, list(datasets.get("held_out", ())), key, scores)

        def evaluate_if_due() -> None:
            if step % config.evaluate_every == 0 or step == last:
                with checkpoints.saving_on_error(step, state, data):
                    held_out.evaluate(step, state.arrays, report, stopped=lambda: bool(signals))
                plot_curves(out / "curves.png", metrics.lines, scores.lines)

        evaluate_if_due()
        stage = "training"
        while step < last and not signals:
            report(stage, step, last)
            state = state._replace(kept=state.kept | objective.refresh(state.arrays, step))
            with checkpoints.saving_on_error(step, state, data):
                drawn = objective.draw(state.arrays, next(data), jax.random.fold_in(state.key, 2))
            updates = []
            for _ in range(config.optimizer.updates):
                state, measured = take_update(state, objective.frozen, drawn.batch)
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
