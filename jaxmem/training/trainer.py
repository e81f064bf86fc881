"""`train`: from a configuration to a folder of metrics, checkpoints and what was learned."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.batching import take
from jaxmem.errors import require
from jaxmem.host.hub import checkpoint_folder
from jaxmem.host.progress import Report, silent
from jaxmem.models.checkpoint import load_model
from jaxmem.models.export import export_model
from jaxmem.models.toy import write_toy_checkpoint
from jaxmem.rollout.agents import seed_key
from jaxmem.settings import TOY
from jaxmem.text.tokenizer import load_tokenizer
from jaxmem.training.checkpoints import Checkpoints
from jaxmem.training.config import Training
from jaxmem.training.datasets import Splits, batches, load_examples, prepare_datasets
from jaxmem.training.folder import claim
from jaxmem.training.logs import Log
from jaxmem.training.meta import meta_objective
from jaxmem.training.objective import Objective, Trainable
from jaxmem.training.sft import sft_objective
from jaxmem.training.update import TrainState, make_optimizer, update

_OBJECTIVES = {"meta": meta_objective, "sft": sft_objective}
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
        base = _toy(config, splits, out) if config.model == TOY else config.model
        model = load_model(base, "float32" if config.learn.model else config.dtype)
        report("preparing", 0, 1)
        objective = _OBJECTIVES[config.objective](config, model, load_tokenizer(base), splits, out)
        datasets = prepare_datasets(splits, out / "tfds")

        trainable, result = _optimise(config, objective, datasets, out, last, key, report)
        report("exporting", 0, 1)
        objective.export(trainable)
        if "model" in trainable:
            export_model(trainable["model"], checkpoint_folder(base, weights=False), out / "model")
    return result


def _toy(config: Training, splits: Splits, out: Path) -> Path:
    folder = out / TOY
    if not (folder / "model.safetensors").exists():
        records = (
            record for example in splits["train"] for part in example.values() for record in part
        )
        texts = (" ".join(record.values()) for record in records)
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
) -> tuple[Trainable, dict[str, Any]]:
    optimizer = make_optimizer(config)
    take_step = jax.jit(partial(update, objective.measure, optimizer, config.micro_batch))
    measure, began = jax.jit(objective.measure), time.monotonic()
    data = batches(datasets["train"], config.batch, config.seed, objective.encode)
    state = TrainState(objective.trainable, optimizer.init(objective.trainable), key, jnp.int32(0))
    checkpoints = Checkpoints(out / "checkpoints")
    if step := checkpoints.step:
        state = checkpoints.restore(state, data)

    with (
        closing(Log(out / "metrics.jsonl", step, config.tensorboard)) as metrics,
        closing(Log(out / "held_out.jsonl", step, config.tensorboard)) as held_out,
        _deferred_signals() as signals,
    ):
        began -= held_out.lines[-1]["seconds"] if held_out.lines else 0

        def evaluate_if_due() -> None:
            done = held_out.lines and held_out.lines[-1]["step"] == step
            if done or (step % config.evaluate_every and step != last):
                return
            each = []
            for number in range(count := len(datasets.get("held_out", ()))):
                if signals:
                    return
                report(f"evaluating step {step}", number, count)
                example = take(objective.encode([datasets["held_out"][number]]), 0)
                each.append(
                    jax.device_get(measure(state.trainable, objective.frozen, example, key))
                )
            if each:
                means = jax.tree.map(lambda *values: np.mean(values), *each)
                held_out.add(step, means | {"seconds": time.monotonic() - began})

        evaluate_if_due()
        stage = "training"
        while step < last and not signals:
            report(stage, step, last)
            state, measured = take_step(state, objective.frozen, next(data))
            step += 1
            line = metrics.add(step, measured)
            if line["skipped"]:
                _log.warning("Step %d was not finite, and was skipped.", step)
            else:
                stage = f"training, loss {line['loss']:.3f}"
            require(
                state.skips_in_a_row < config.optimizer.max_skips,
                f"{state.skips_in_a_row} steps in a row were not finite. Try lower learning rates, "
                "in another --out. For Adam inside a write, use jaxmem.memory.sgd:adam.",
            )
            evaluate_if_due()
            if step % config.save_every == 0:
                checkpoints.save(step, state, data)
        if step > checkpoints.step:
            checkpoints.save(step, state, data)
        if signals:
            _log.warning("Stopped after step %d. Run the same command again to resume.", step)
    skipped = sum(line["skipped"] for line in metrics.lines)
    return state.trainable, {"step": step, "skipped": skipped, "held_out": held_out.lines}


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
