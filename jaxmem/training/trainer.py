"""`train`: runs an objective, and writes metrics, checkpoints and the trained parameters."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from jaxmem.data.hub import checkpoint_folder
from jaxmem.data.progress import Report, silent
from jaxmem.errors import require
from jaxmem.evaluation.agent_specs import make_specs
from jaxmem.evaluation.benchmarks import find_benchmark
from jaxmem.evaluation.settings import Settings
from jaxmem.models.checkpoint import load_config, load_model
from jaxmem.models.config import DecoderConfig
from jaxmem.models.export import export_model
from jaxmem.models.mesh import local, make_mesh, off_the_mesh
from jaxmem.models.processes import as_one_run, connect, from_leader, in_all, leads
from jaxmem.models.sharding import placed
from jaxmem.models.tokenizer import load_tokenizer
from jaxmem.models.toy import write_toy_checkpoint
from jaxmem.rollout.agents import seed_key
from jaxmem.rollout.params import require_fit
from jaxmem.rollout.upgrades import as_begun
from jaxmem.settings import TOY, flatten, with_defaults
from jaxmem.training.base import is_fully_sharded, make_base, starting_arrays
from jaxmem.training.checkpoints import Checkpoints
from jaxmem.training.config import Training
from jaxmem.training.extractor import extractor_objective
from jaxmem.training.folder import HEADER, checkpoints_folder, claim, require_reach
from jaxmem.training.gate import gate_objective
from jaxmem.training.grpo import grpo_objective
from jaxmem.training.logs import wandb_run
from jaxmem.training.loop import TrainingRun, optimise
from jaxmem.training.meta import meta_objective
from jaxmem.training.objective import Objective
from jaxmem.training.reader import reader_objective
from jaxmem.training.scoring import scorer_objective
from jaxmem.training.sft import sft_objective
from jaxmem.training.shares import load_once, shared
from jaxmem.training.splits import Splits, texts_of

_OBJECTIVES: dict[str, Callable[..., Objective]] = {
    "meta": meta_objective,
    "gate": gate_objective,
    "sft": sft_objective,
    "extractor": extractor_objective,
    "reader": reader_objective,
    "grpo": grpo_objective,
    "ranker": scorer_objective,
    "rubric": scorer_objective,
}


def train(
    config: Training, out: str | Path, *, steps: int | None = None, report: Report = silent
) -> dict[str, Any]:
    """Trains a write rule, a model, an extractor, a reader or a scorer. It resumes from `out`.

    SIGTERM and Ctrl-C finish the step, save, and then raise `SystemExit` and `KeyboardInterrupt`.

    Args:
        config: the objective, data, learning rates and agent settings.
        out: the folder for metrics, checkpoints and the trained parameters.
        steps: stop after this step. The learning rate still follows `config.steps`.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        A dictionary with the `step` reached, the number of steps `skipped` as not finite, and
            `held_out`, the lines of `held_out.jsonl`.
    """
    out, last = Path(out).expanduser(), config.steps if steps is None else steps
    require(last > 0, "--steps must be 1 or more.")
    require(bool(config.learn.rates), "Nothing to train. Give a rate under learn, as learn.model.")
    require(not config.extractor.url, "Training extracts with its own model. Leave extractor.url.")
    connect(config.mesh)
    if config.objective == "grpo":
        config = with_defaults(config, Settings(), find_benchmark(config.data.benchmark).settings)
    config = as_begun(config, out / HEADER)
    mesh, key = make_mesh(config.mesh), seed_key(config.seed)
    report("reading the examples", 0, 1)
    splits, checkpoints = load_once(config), checkpoints_folder(out, config.checkpoints)
    with as_one_run(out) as folder, ExitStack() as stack:
        name = from_leader(lambda: stack.enter_context(claim(out, config)))
        in_all(partial(require_reach, checkpoints, name))
        splits = stack.enter_context(shared(config, splits, checkpoints))
        project = config.wandb if leads() else ""
        wandb = stack.enter_context(wandb_run(project, name, out, flatten(config)))
        report("loading the model", 0, 1)
        source = _toy(config, splits, folder) if config.model == TOY else config.model
        _require_trainable(config, load_config(source))
        if config.learn.model:
            master = load_model(source, "float32", mesh=mesh, master=True)
        else:
            master = load_model(source, config.dtype, mesh=local(mesh))
        report("preparing", 0, 1)
        base, tokenizer = make_base(config, master), load_tokenizer(source)
        base = base if is_fully_sharded(config) else placed(base, local(mesh))
        caching = {"report": report} if config.objective in ("meta", "gate") else {}
        objective = _OBJECTIVES[config.objective](
            config, base, tokenizer, splits, folder, **caching
        )
        trainable, kept = starting_arrays(config, master, key)
        objective = objective._replace(
            trainable=trainable | objective.trainable, kept=objective.kept | kept
        )

        run = TrainingRun(config, objective, splits, folder, Checkpoints(checkpoints), mesh, wandb)
        arrays, result = optimise(run, last, key, report)
        report("exporting", 0, 1)
        objective.export(off_the_mesh({n: x for n, x in arrays.items() if n != "model"}))
        if trainable and not config.has_one_job:
            exact = master if config.learn.model else load_model(source, "float32", mesh=mesh)
            trained = base.replace(model=exact).current(arrays)
            export_model(trained, checkpoint_folder(source, weights=False), folder / "model")
        return from_leader(lambda: result)


def _require_trainable(config: Training, shape: DecoderConfig) -> None:
    """Before the weights are downloaded."""
    require(
        not (config.learn.model and shape.experts),
        "learn.model cannot train a mixture of experts: nothing would keep their loads even. "
        "Use learn.adapter on attention.",
    )
    if config.objective in ("meta", "grpo"):
        name = config.grpo.agent if config.objective == "grpo" else "weights"
        require_fit(make_specs([name], False, config)[0].agent, shape)


def _toy(config: Training, splits: Splits, out: Path) -> Path:
    folder = out / TOY
    if not (folder / "model.safetensors").exists():
        texts = (text for example in splits["train"] for text in texts_of(example))
        write_toy_checkpoint(folder, texts, config.seed)
    return folder
