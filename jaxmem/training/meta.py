"""The `meta` objective: writes some pairs, asks others, and differentiates through the writes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import broadcast_one_to_all
from jaxtyping import Array

from jaxmem.data.examples import Example, pairs_of
from jaxmem.data.progress import Report, silent
from jaxmem.errors import require
from jaxmem.memory.calibration import calibrate, whitening
from jaxmem.memory.chain import quiz, write_all
from jaxmem.memory.factorisations import dot
from jaxmem.memory.learned import load_like, save_params
from jaxmem.memory.rows import Pairs, encode_pairs, make_lesson
from jaxmem.models.fast_weights import Site
from jaxmem.models.mesh import off_the_mesh
from jaxmem.models.sharding import mesh_of
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import rule_key
from jaxmem.rollout.params import Params, prepare_writer
from jaxmem.settings import Location
from jaxmem.tokens import Tokens
from jaxmem.training.base import BaseModel
from jaxmem.training.cached_tasks import (
    CachedTask,
    CachedTasks,
    TokenTable,
    measure_cached,
    with_shortlist,
)
from jaxmem.training.config import Training
from jaxmem.training.folder import fingerprint, write_settings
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
    table: TokenTable | None = None
    """With `meta.cached`."""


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


def _key_moments(
    config: Training,
    params: Params,
    tokenizer: Tokenizer,
    examples: Sequence[Example],
    cache: CachedTasks | None,
) -> dict[Site, Array]:
    """The mean of k kᵀ over the first answer tokens that are taught."""
    tokens, sites = config.meta.whitening_tokens, list(params.rule.subspace)
    if cache:
        keys = cache.taught_keys(examples)[:tokens]
        return {sites[0]: dot(keys.T, keys) / len(keys)}
    pairs = pairs_of(pair for example in examples for pair in example["taught"])[:tokens]
    lesson = make_lesson(params.template, params.end, encode_pairs(tokenizer, pairs))
    return off_the_mesh(calibrate(params.model, sites, lesson, tokens, prompt_weight=0).moments)


def _starting_point(
    config: Training, base: BaseModel, params: Params, moments: dict[Site, Array], path: Path
) -> MetaConstants:
    model, rule, start, head = base.model, config.write_rule, params.rule, params.template.head
    basis = {site: whitening(c, config.meta.whitening_damping) for site, c in moments.items()}
    if basis:
        start = start._replace(subspace=jax.tree.map(jnp.matmul, basis, start.subspace))
    # A checkpoint holds offsets from the start, and another machine's SVD may flip its signs.
    if not path.exists():
        save_params(path, start, rule, model, head)
    stored = jax.device_put(broadcast_one_to_all(load_like(path, start, rule, model, head)))
    return MetaConstants(base, params._replace(rule=stored), basis)


def meta_objective(
    config: Training,
    base: BaseModel,
    tokenizer: Tokenizer,
    splits: Splits,
    out: Path,
    report: Report = silent,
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
    params = prepare_writer(config, base.model, tokenizer, jax.random.key(config.seed))
    for name in trained:
        require(
            name in getattr(params.rule, "_fields", ()),
            f"{config.rule}.prepare must return a NamedTuple with the field {name}, to train that.",
        )
    examples, cache, moments = [e for split in splits.values() for e in split], None, {}
    if config.meta.cached:
        cache = CachedTasks(config, params, tokenizer, examples, fingerprint(config, out), report)
    if config.meta.whitening_tokens:
        moments = _key_moments(config, params, tokenizer, splits["train"], cache)
    frozen = _starting_point(config, base, params, moments, out / "start.safetensors")

    def from_cache(arrays: Arrays, frozen: MetaConstants, task: CachedTask, key: Array) -> Metrics:
        assert frozen.table is not None
        rule_params = moved(rule, frozen, arrays)
        return measure_cached(config, frozen.base.model, rule_params, frozen.table, task)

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
    mesh = mesh_of(base.model)
    if cache:  # held-out scores are over the whole vocabulary
        whole = supervised(frozen._replace(table=cache.table), cache, from_cache, mesh)
        table = with_shortlist(base.model, cache.table, config.meta.shortlist)
        objective = whole._replace(frozen=frozen._replace(table=table))
    else:
        objective = supervised(frozen, TaskEncoder(tokenizer, examples), measure, mesh)
    return objective._replace(trainable=trainable, export=export)
