"""The programs of one GRPO step, compiled for a mesh from shapes alone."""

import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxmem.envs.stream import stream_segments
from jaxmem.evaluation.sizes import QUESTION_TOKENS
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder, random_model
from jaxmem.models.mesh import DATA, filling
from jaxmem.models.sharding import shardings
from jaxmem.models.tokenizer import load_tokenizer
from jaxmem.models.toy import write_toy_tokenizer
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.episode import Trajectory, start
from jaxmem.rollout.params import Params, generic_lesson, prepare
from jaxmem.rollout.scanning import read_group
from jaxmem.settings import flatten
from jaxmem.tokens import Tokens
from jaxmem.training.base import is_fully_sharded, make_base, starting_arrays
from jaxmem.training.config import Training
from jaxmem.training.gradient import ShardedBatch
from jaxmem.training.groups import answer_group, played_together
from jaxmem.training.grpo_loss import GrpoConstants, Rollout, measure
from jaxmem.training.loop import update_step
from jaxmem.training.update import TrainState, make_optimizer

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\((.*)"
)


def _params(agent: Agent, model: Decoder) -> Params:
    """A token for each word of the prompts makes them about as long as a real tokenizer does."""
    with tempfile.TemporaryDirectory() as folder:
        write_toy_tokenizer(Path(folder), map(str, flatten(agent.prompts).values()))
        tokenizer = load_tokenizer(folder)
    key, rule = jax.random.key(0), agent.reading.rule
    prompts = replace(agent.prompts, read=agent.prompts.recall) if rule else agent.prompts
    unwritten = replace(agent, reading=replace(agent.reading, rule=None), prompts=prompts)
    params = prepare(unwritten, model, tokenizer, key)
    if rule is None:
        return params
    generic = generic_lesson(params.template, params.end, tokenizer)
    return params._replace(rule=jax.eval_shape(lambda m: rule.prepare(m, generic, key), model))


def _shaped(tree: Any, to: Any) -> Any:
    return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, to)


def _rows(tree: Any, count: int, mesh: Mesh) -> Any:
    """`count` of what `tree` is one of, split over `data`."""
    split = NamedSharding(mesh, jax.P(DATA))
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype, sharding=split), tree
    )


def bytes_on_a_device(tree: Any) -> int:
    local = (
        jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype)
        for x in jax.tree.leaves(tree)
    )
    return sum(x.size * x.dtype.itemsize for x in local)


def lowered_programs(
    config: Training, agent: Agent, shape: DecoderConfig, mesh: Mesh, writes: int
) -> Iterator[tuple[str, Any, int]]:
    """Each program by name, and the bytes that a device holds meanwhile for the others."""
    key, reading = jax.random.key(0), agent.reading

    def master() -> Decoder:
        return random_model(shape, key, jnp.float32)

    base = jax.eval_shape(lambda: make_base(config, master()))
    params = _params(agent, base.model)

    def train_state(rule: Any) -> TrainState:
        trainable, kept = starting_arrays(config, master(), key)
        moments = make_optimizer(config).init(trainable)
        return TrainState(trainable, moments, key, jnp.int32(0), kept | {"rule": rule})

    training = jax.eval_shape(train_state, params.rule)
    training = _shaped(training, shardings(training, mesh, master=True))
    frozen = GrpoConstants(base, params._replace(model=None, rule=None))  # type: ignore[arg-type]
    frozen = _shaped(frozen, shardings(frozen, mesh, master=is_fully_sharded(config)))
    params = _shaped(params, shardings(params, mesh))
    first = bytes_on_a_device(training.trainable)  # the trainer keeps them as they started
    held = first + bytes_on_a_device((training, frozen))

    [segment] = stream_segments([[0]], reading.shape, max(reading.segment_steps, 2))
    segment = jax.tree.map(lambda x: x[: reading.segment_steps], segment)
    task = Tokens.empty(2 * QUESTION_TOKENS * reading.question_aware)
    state = jax.eval_shape(lambda p: start(reading, p, segment, key, task), params)
    size = played_together(config, mesh if mesh.size > 1 else None)
    read = read_group.lower(reading, mesh, params, *_rows((state, segment), size, mesh))
    yield "read", read, held

    count = 1 if reading.question_aware else config.grpo.questions
    notes = Tokens.empty(count, agent.answering.evidence_tokens * bool(agent.evidence))
    posed = state._replace(task=None, actions=None), Tokens.empty(count, QUESTION_TOKENS), notes
    answer = answer_group.lower(agent, mesh, params, *_rows(posed, size, mesh))
    yield "answer", answer, held

    def one(tree: Any, skipped: int, *leading: int) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[skipped:]), x.dtype), tree
        )

    prefix, answers = one(answer.out_info, 1)
    trajectory = Trajectory(one(read.out_info[1], 2, writes), answers, prefix, questions=posed[1])
    row = ShardedBatch(Rollout(trajectory, *[jnp.zeros(())] * 3), jnp.int32(0))
    batch = _rows(row, filling(mesh, config.rows, config.micro_batch), mesh)
    step = update_step(config, partial(measure, agent, config.grpo), mesh)
    yield "update", step.lower(training, frozen, batch), first


def collectives(text: str) -> dict[str, int]:
    """How many of each kind are in a compiled program, and among how many devices."""

    def named(kind: str, rest: str) -> str:
        if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", rest):
            return f"{kind} among {listed[1].count(',') + 1}"
        if along := re.search(r"replica_groups=mesh\[(.*?)\].*?\{([\w',]+)\}", rest):
            sizes = dict(axis.split("=") for axis in along[1].split(","))
            return f"{kind} among {math.prod(int(sizes[axis]) for axis in along[2].split(','))}"
        counted = re.search(r"replica_groups=\[\d+,(\d+)\]", rest)
        return f"{kind} among {counted[1]}" if counted else kind

    return dict(Counter(named(*found) for found in _COLLECTIVE.findall(text)))
