"""The `meta` objective: write some pairs, ask others, and go back through the writes."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmem.data.examples import Example
from jaxmem.errors import require
from jaxmem.host.files import write_text
from jaxmem.memory.calibration import calibrate, whitening
from jaxmem.memory.chain import quiz, write_all
from jaxmem.memory.learned import load_params, save_params
from jaxmem.memory.rows import encode_pairs, make_lesson
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Site
from jaxmem.rollout.agents import OF_THE_RUN, Settings, make_agent
from jaxmem.rollout.params import Params, prepare
from jaxmem.settings import Location, to_toml
from jaxmem.text.tokenizer import Tokenizer
from jaxmem.training.config import Training
from jaxmem.training.datasets import Splits
from jaxmem.training.objective import Metrics, Objective, Trainable
from jaxmem.training.tasks import Task, TaskEncoder


class Frozen(NamedTuple):
    params: Params
    """With the rule's parameters as they start."""
    basis: dict[Site, Array]
    """If there is one, the subspace moves by basis · offset."""


def moved(rule: Any, frozen: Frozen, offsets: Trainable) -> Any:
    """The rule's parameters after training: a positive one is scaled, and any other shifted."""
    start = frozen.params.rule

    def move(name: str, offset: Any) -> Any:
        if name in rule.positive:
            return jax.tree.map(lambda x, dx: x * jnp.exp(dx), getattr(start, name), offset)
        if name == "subspace" and frozen.basis:
            offset = jax.tree.map(jnp.matmul, frozen.basis, offset)
        return jax.tree.map(jnp.add, getattr(start, name), offset)

    return start._replace(**{n: move(n, dx) for n, dx in offsets.items() if n != "model"})


def _starting_point(
    config: Training, model: Decoder, tokenizer: Tokenizer, examples: Sequence[Example], path: Path
) -> Frozen:
    agent, rule, basis = make_agent("weights", config), config.write_rule, {}
    writer = replace(agent, reading=replace(agent.reading, extraction=None))
    params = prepare(writer, model, tokenizer, jax.random.key(config.seed))
    start, head = params.rule, params.template.head
    if tokens := config.meta.whitening_tokens:
        pairs = [(p["question"], p["answer"]) for e in examples for p in e["taught"]][:tokens]
        lesson = make_lesson(params.template, params.end, encode_pairs(tokenizer, pairs))
        moments = calibrate(model, list(start.subspace), lesson, tokens, prompt_weight=0).moments
        basis = {site: whitening(c, config.meta.whitening_damping) for site, c in moments.items()}
        start = start._replace(subspace=jax.tree.map(jnp.matmul, basis, start.subspace))
    # A checkpoint holds offsets from the start, and another machine's SVD may flip its signs.
    if not path.exists():
        save_params(path, start, rule, model, head)
    return Frozen(params._replace(rule=load_params(path, type(start), rule, model, head)), basis)


def meta_objective(
    config: Training, model: Decoder, tokenizer: Tokenizer, splits: Splits, out: Path
) -> Objective:
    rule = config.write_rule
    names = ["model", *rule.learnable]
    for name in config.learn.rates:
        require(
            name in names,
            f"learn.{name} is not a parameter of the rule {config.rule}, which has "
            f"{', '.join(rule.learnable)}. Did you mean to set `rule`?",
        )
    frozen = _starting_point(config, model, tokenizer, splits["train"], out / "start.safetensors")
    params = frozen.params

    def measure(trainable: Trainable, frozen: Frozen, task: Task, key: Array) -> Metrics:
        model, template = trainable.get("model", frozen.params.model), frozen.params.template
        taught, asked = (make_lesson(template, frozen.params.end, pairs) for pairs in task)
        meta, rule_params = config.meta, moved(rule, frozen, trainable)
        memory, reports = write_all(
            rule, model, rule_params, taught, meta.rows_per_write, meta.unrolling
        )
        result = quiz(model, memory.fast_weights, asked)
        return {
            "loss": result.loss,
            "recall": result.right.mean(where=asked.rows.real),
            "rejected_writes": reports.rejected.mean(),
        }

    def export(trainable: Trainable) -> None:
        learned = moved(rule, frozen, trainable)
        save_params(out / "rule.safetensors", learned, rule, model, params.template.head)
        kept = [f.name for f in fields(Settings) if f.name not in OF_THE_RUN]
        settings = {name: getattr(config, name) for name in kept}
        settings[config.rule] = replace(rule, learned=Location("rule.safetensors"))
        settings["context_spans"] = config.context_spans or config.meta.rows_per_write
        name = "model/, beside this file" if "model" in trainable else config.model
        text = f"# For the model {name}.\n" + to_toml(Settings(**settings))
        write_text(out / "settings.toml", text)

    trainable = {
        name: model if name == "model" else jax.tree.map(jnp.zeros_like, getattr(params.rule, name))
        for name in config.learn.rates
    }
    encode = TaskEncoder(tokenizer, [example for split in splits.values() for example in split])
    return Objective(trainable, frozen, encode, measure, export)
