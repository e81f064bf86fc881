"""The `meta` objective: writes some pairs, asks others, and differentiates through the writes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import broadcast_one_to_all
from jaxtyping import Array

from jaxmem.data.examples import Example
from jaxmem.errors import require
from jaxmem.memory.calibration import calibrate, whitening
from jaxmem.memory.chain import quiz, write_all
from jaxmem.memory.learned import load_like, save_params
from jaxmem.memory.rows import Pairs, encode_pairs, make_lesson
from jaxmem.models.fast_weights import Site
from jaxmem.models.mesh import off_the_mesh
from jaxmem.models.sharding import mesh_of
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import make_agent, rule_key
from jaxmem.rollout.params import Params, prepare
from jaxmem.settings import Location
from jaxmem.tokens import Tokens
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.folder import write_settings
from jaxmem.training.objective import Arrays, Metrics, Objective, supervised
from jaxmem.training.splits import Splits


class MetaTask(NamedTuple):
    """One meta-learning example: rows to write, and rows to ask."""

    taught: Pairs
    asked: Pairs


class TaskEncoder:
    """Pads every task to the largest in the data, and no further: one shape, with little waste."""

    def __init__(self, tokenizer: Tokenizer, examples: Sequence[Example]) -> None:
        self._counts = {part: max(len(e[part]) for e in examples) for part in MetaTask._fields}
        pairs = [pair for example in examples for part in example.values() for pair in part]
        self._ids = {
            half: {text: tokenizer.encode(space + text) for text in {pair[half] for pair in pairs}}
            for half, space in (("question", ""), ("answer", " "))
        }
        self._widths = {half: max(map(len, ids.values())) for half, ids in self._ids.items()}

    def __call__(self, examples: Sequence[Example]) -> MetaTask:
        def pairs(example: Example, part: str) -> Pairs:
            padding: list[list[int]] = [[]] * (self._counts[part] - len(example[part]))
            questions, answers = (
                Tokens.batch([ids[p[half]] for p in example[part]] + padding, self._widths[half])
                for half, ids in self._ids.items()
            )
            return Pairs(questions, answers, jnp.arange(self._counts[part]))

        tasks = [
            MetaTask(*(pairs(example, part) for part in MetaTask._fields)) for example in examples
        ]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *tasks)


class MetaConstants(NamedTuple):
    """The arrays that the meta-loss needs but does not train."""

    base: BaseModel
    params: Params
    """With the rule's parameters as they start."""
    basis: dict[Site, Array]
    """If there is one, the subspace moves by basis · offset."""


def moved(rule: Any, frozen: MetaConstants, offsets: Arrays) -> Any:
    """The rule's parameters after training: a positive one is scaled, and any other shifted."""
    start = frozen.params.rule

    def move(name: str, offset: Any) -> Any:
        if name in getattr(rule, "positive", ()):
            return jax.tree.map(lambda x, dx: x * jnp.exp(dx), getattr(start, name), offset)
        if name == "subspace" and frozen.basis:
            offset = jax.tree.map(jnp.matmul, frozen.basis, offset)
        return jax.tree.map(jnp.add, getattr(start, name), offset)

    names = offsets.keys() & getattr(rule, "learnable", ())
    return start._replace(**{name: move(name, offsets[name]) for name in names}) if names else start


def _starting_point(
    config: Training, base: BaseModel, tokenizer: Tokenizer, examples: Sequence[Example], path: Path
) -> MetaConstants:
    model = base.model
    agent, rule, basis = make_agent("weights", config), config.write_rule, {}
    writer = replace(agent, reading=replace(agent.reading, extraction=None))
    params = prepare(writer, model, tokenizer, jax.random.key(config.seed))
    start, head = params.rule, params.template.head
    if tokens := config.meta.whitening_tokens:
        pairs = [(p["question"], p["answer"]) for e in examples for p in e["taught"]][:tokens]
        lesson = make_lesson(params.template, params.end, encode_pairs(tokenizer, pairs))
        measured = calibrate(model, list(start.subspace), lesson, tokens, prompt_weight=0)
        moments = off_the_mesh(measured.moments)
        basis = {site: whitening(c, config.meta.whitening_damping) for site, c in moments.items()}
        start = start._replace(subspace=jax.tree.map(jnp.matmul, basis, start.subspace))
    # A checkpoint holds offsets from the start, and another machine's SVD may flip its signs.
    if not path.exists():
        save_params(path, start, rule, model, head)
    stored = jax.device_put(broadcast_one_to_all(load_like(path, start, rule, model, head)))
    return MetaConstants(base, params._replace(rule=stored), basis)


def meta_objective(
    config: Training, base: BaseModel, tokenizer: Tokenizer, splits: Splits, out: Path
) -> Objective:
    rule: Any = config.write_rule
    trained = [name for name in config.rates if name not in ("model", "adapter")]
    for name in trained:
        require(
            name in config.learnable,
            f"learn.{name} is not a parameter of the rule {config.rule}, which has "
            f"{', '.join(config.learnable) or 'no `learnable`'}. Did you mean to set `rule`?",
        )
    require(
        hasattr(rule, "learned") or not trained,
        f'To be trained, {config.rule} needs the field `learned: str = ""`, for its result.',
    )
    frozen = _starting_point(config, base, tokenizer, splits["train"], out / "start.safetensors")
    params = frozen.params
    for name in trained:
        require(
            name in getattr(params.rule, "_fields", ()),
            f"{config.rule}.prepare must return a NamedTuple with the field {name}, to train that.",
        )

    def measure(arrays: Arrays, frozen: MetaConstants, task: MetaTask, key: Array) -> Metrics:
        model, template = frozen.base.current(arrays), frozen.params.template
        taught, asked = (make_lesson(template, frozen.params.end, pairs) for pairs in task)
        meta, rule_params = config.meta, moved(rule, frozen, arrays)
        memory, reports = write_all(
            rule, model, rule_params, taught, meta.rows_per_write, meta.unrolling
        )
        result = quiz(model, memory.fast_weights, asked)
        return {
            "loss": result.loss,
            "recall": result.right.mean(where=asked.rows.real),
            "rejected_writes": reports.rejected.mean(),
        }

    def export(arrays: Arrays) -> None:
        changes: dict[str, Any] = {
            "context_spans": config.context_spans or config.meta.rows_per_write
        }
        if hasattr(rule, "learned"):
            learned = moved(rule, frozen, arrays)
            save_params(out / "rule.safetensors", learned, rule, base.model, params.template.head)
            changes[rule_key(config.rule)] = replace(rule, learned=Location("rule.safetensors"))
        write_settings(out, config, changes)

    trainable = {name: jax.tree.map(jnp.zeros_like, getattr(params.rule, name)) for name in trained}
    encode = TaskEncoder(tokenizer, [example for split in splits.values() for example in split])
    objective = supervised(frozen, encode, measure, mesh_of(base.model))
    return objective._replace(trainable=trainable, export=export)
