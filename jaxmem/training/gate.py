"""The `gate` objective: learns the gated rule's key map, threshold θ and sharpness β.

A step writes the keys of a bank, each pair under one of its wordings at random, and asks the other
wordings and the near misses. The loss is the cross-entropy of softmax(β s₁, ..., β sₙ, β θ), whose
last entry is right for a near miss. A slot's values do not depend on the gate, so none is fitted.
The gradient is exact, through the written keys as through the asked ones, and no layer is run.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxmem.batching import stack_padded, take
from jaxmem.data.files import digest, text_files
from jaxmem.data.passages import CorpusPassage, read_passages
from jaxmem.data.progress import Report, silent
from jaxmem.envs.spans import Span, contexts_of
from jaxmem.errors import require
from jaxmem.memory.bank import Bank, Entries, Slots, bags, key_scores, question_hashes
from jaxmem.memory.factorisations import dot
from jaxmem.memory.gate import Encoder, keys_of_views, question_views
from jaxmem.memory.gated import GatedParams
from jaxmem.memory.learned import save_params
from jaxmem.memory.rows import CONTEXT
from jaxmem.models.decoder import Decoder
from jaxmem.models.sharding import mesh_of
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.params import prepare_writer
from jaxmem.rollout.relevance import as_gate_input
from jaxmem.settings import Location
from jaxmem.tokens import Tokens
from jaxmem.training.activations import CHUNK, Table, cached_activations
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.folder import fingerprint, write_settings
from jaxmem.training.objective import Arrays, Metrics, Objective, supervised

PAIRS = 128  # in one example's bank
_NEAR_MISS = PAIRS  # the softmax's entry for no slot
_NEAR_MISS_WEIGHT = 0.7  # a question that finds no slot costs more than one that opens a wrong one
Passages = list[CorpusPassage]


class GateTask(NamedTuple):
    """Every question of one example. An empty one is padding."""

    questions: Tokens
    views: Float[Array, "questions views width"]
    slots: Int[Array, "questions"]
    """The one that it should open."""
    contexts: Tokens
    """Of each slot."""


def gate_examples(path: Path) -> list[Passages]:
    """Runs of consecutive passages, so that the pairs of a bank are about the same people."""
    runs: list[Passages] = []
    for file in text_files(path):
        runs.append([])
        for passage in read_passages(file):
            if sum(len(x.facts) for x in (*runs[-1], passage)) > PAIRS:
                runs.append([])
            runs[-1].append(passage)
    examples = [run for run in runs if any(x.rewordings for p in run for x in p.facts)]
    require(bool(examples), f"{path} has no rewordings: put `  = question` lines under its pairs.")
    return examples


def _questions(example: Passages) -> list[tuple[str, int]]:
    facts = list(enumerate(fact for passage in example for fact in passage.facts))
    listed = [(fact.question, slot) for slot, fact in facts]
    for slot, fact in facts:
        listed += [(question, slot) for question in fact.rewordings]
        listed += [(question, _NEAR_MISS) for question in fact.near_misses]
    return listed


def _task(
    model: Decoder, tokenizer: Tokenizer, encoder: Encoder, about: object, example: Passages
) -> GateTask:
    def compute(some: Sequence[str]) -> Table:
        views = question_views(model, as_gate_input(tokenizer, some, CHUNK), *encoder[:2])
        return {"views": np.asarray(views)[: len(some)]}

    texts, slots = zip(*_questions(example), strict=True)
    so_far = contexts_of(Span(tokenizer.encode(passage.text), "", ()) for passage in example)
    contexts = [c for c, passage in zip(so_far, example, strict=True) for _ in passage.facts]
    task = GateTask(
        Tokens.batch([tokenizer.encode(text) for text in texts]),
        cached_activations(compute, texts, about, silent)["views"],  # type: ignore[arg-type]
        jnp.array(slots),
        Tokens.batch(contexts + [[]] * (PAIRS - len(contexts)), CONTEXT),
    )
    return jax.device_get(task)


def moved(start: GatedParams, offsets: Arrays) -> GatedParams:
    """Each view's whitening W becomes W (I + M), and θ and β are scaled."""
    scaled = offsets.keys() & {"threshold", "sharpness"}
    params = start._replace(**{x: getattr(start, x) * jnp.exp(offsets[x]) for x in scaled})
    if "key_map" not in offsets:
        return params
    return params._replace(whitenings=start.whitenings + dot(start.whitenings, offsets["key_map"]))


def measure(arrays: Arrays, start: GatedParams, task: GateTask, key: Array) -> Metrics:
    params, real = moved(start, arrays), task.questions.length > 0
    wordings = (task.slots == jnp.arange(PAIRS)[:, None]) & real
    chosen = jnp.where(wordings, jax.random.uniform(key, real.shape), -1).argmax(1)
    written = take(task.questions, chosen).where(wordings.any(1))
    keys = keys_of_views(params.encoder, task.views)
    slots = Slots(
        keys[chosen], bags(written, task.contexts), question_hashes(params.encoder, written)
    )
    no_values = Entries(jnp.zeros((0, 0)), jnp.zeros((0, 0)), jnp.zeros(0, int))
    bank = Bank(
        slots, no_values, params.encoder, params.threshold, params.sharpness, params.overlap
    )

    scores = key_scores(bank, task.questions, keys)
    scores = jnp.concatenate([scores, jnp.full((len(scores), 1), params.threshold)], 1)
    losses = optax.softmax_cross_entropy_with_integer_labels(params.sharpness * scores, task.slots)
    near = real & (task.slots == _NEAR_MISS)
    reworded = real & ~near & (chosen[task.slots] != jnp.arange(len(real)))
    right = scores.argmax(1) == task.slots
    return {
        "loss": jnp.average(losses, weights=reworded + _NEAR_MISS_WEIGHT * near),
        "recall": right.mean(where=reworded),
        "near_misses_answered": (near & ~right).sum() / jnp.maximum(near.sum(), 1),
    }


def gate_objective(
    config: Training,
    base: BaseModel,
    tokenizer: Tokenizer,
    splits: dict[str, list[Passages]],
    out: Path,
    report: Report = silent,
) -> Objective:
    model = base.model
    params = prepare_writer(config, model, tokenizer, jax.random.key(config.seed))
    start, examples = params.rule, [example for split in splits.values() for example in split]
    encoding = digest([x.tolist() for x in start.encoder[:2]])
    about, tasks = ("views", fingerprint(config, out), model.dtype_name, encoding), []
    for number, example in enumerate(examples):
        report("caching activations", number, len(examples))
        tasks.append(_task(model, tokenizer, start.encoder, about, example))
    table, rows = stack_padded(tasks), {id(example): n for n, example in enumerate(examples)}

    def encode(some: Sequence[Passages]) -> GateTask:
        return take(table, np.array([rows[id(example)] for example in some]))

    def export(arrays: Arrays) -> None:
        name, rule = Location("rule.safetensors"), config.gated
        save_params(out / name, moved(start, arrays), rule, model, params.template.head)
        write_settings(out, config, {"gated": replace(rule, learned=name)})

    like = {"key_map": start.whitenings, "threshold": start.threshold, "sharpness": start.sharpness}
    trainable = {name: jnp.zeros_like(like[name]) for name in config.rates}
    objective = supervised(start, encode, measure, mesh_of(model))
    return objective._replace(trainable=trainable, export=export)
