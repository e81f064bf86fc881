"""Playing episodes together under `vmap`, each with its own Δ. Text is handled between calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxmem.batching import bucket, take
from jaxmem.data.episodes import Episode
from jaxmem.evaluation.entrants import Entrant
from jaxmem.evaluation.panel import Material
from jaxmem.evaluation.rows import joined_reply, material_for
from jaxmem.host.progress import silent
from jaxmem.models.sharding import mesh_of, over_mesh
from jaxmem.parallel.mesh import rows_of
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.episode import State, Step, Trajectory, answer, answer_prefix
from jaxmem.rollout.params import Params
from jaxmem.rollout.scanning import run_scans
from jaxmem.rollout.text_io import Posed, Recollection, TextAgent
from jaxmem.sampling.sampler import Sampler
from jaxmem.text.tokenizer import Tokenizer
from jaxmem.tokens import Tokens, padded
from jaxmem.training.config import Training


class Room(NamedTuple):
    """The shape of an episode's questions. One serves a whole run, which then compiles once."""

    questions: int
    tokens: int
    notes: int


class Played(NamedTuple):
    episode: Episode
    trajectory: Trajectory
    """On the host, without the steps in which nothing was sampled or written."""
    replies: list[str]
    pairs: list[str]
    actions: Sequence[str]
    summary: str


def room_for(agent: Agent, tokenizer: Tokenizer, episodes: Sequence[Episode], most: int) -> Room:
    """`most` questions of an episode are asked."""
    parts = [question.parts or (question,) for e in episodes for question in e.questions]
    count = min(max(len(e.questions) for e in episodes), most) * max(map(len, parts))
    # A template may put a space before the question, which changes its tokens.
    texts = {space + q.text.strip() for q in chain(*parts) for space in ("", " ")}
    prefaces = {f"{q.preface}\n" for q in chain(*parts) if q.preface}
    longest, preface = (
        max((len(tokenizer.encode(text)) for text in some), default=0) for some in (texts, prefaces)
    )
    return Room(count, longest, preface + agent.answering.evidence_tokens * bool(agent.evidence))


def played_together(config: Training, mesh: Mesh | None) -> int:
    """One device takes at least a group. A mesh is for episodes that may be too large for that."""
    if mesh is None:
        return max(config.grpo.group, config.episode_batch)
    return config.episode_batch * rows_of(mesh)


def sampling_with(agent: Agent, sampler: Sampler) -> Agent:
    def changed(part: Any) -> Any:
        return part and replace(part, sampler=sampler)

    parts = {n: changed(getattr(agent.reading, n)) for n in ("extraction", "summary", "acting")}
    return replace(
        agent, reading=replace(agent.reading, **parts), answering=changed(agent.answering)
    )


def play(
    reader: TextAgent, episodes: Sequence[Episode], keys: Array, size: int, room: Room
) -> Iterator[Played]:
    """A rollout for each episode and key, `size` at a time. No label reaches the agent."""
    for first in range(0, len(episodes), size):
        mine = slice(first, first + size)
        yield from _play_together(reader, episodes[mine], keys[mine], size, room)


def _play_together(
    reader: TextAgent, episodes: Sequence[Episode], keys: Array, size: int, room: Room
) -> Iterator[Played]:
    materials = [material_for(Entrant(reader.agent), episode) for episode in episodes]
    known = _read(reader, materials, keys, size)
    posed = [
        reader.pose(recollection, [query for _, parts in m.questions for query in parts])
        for recollection, m in zip(known, materials, strict=True)
    ]
    each = [_arrays(p, room) for p in posed + posed[:1] * (size - len(posed))]
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *each)
    mesh = mesh_of(reader.params.model)
    prefixes, answers = jax.device_get(answer_group(reader.agent, mesh, reader.params, *stacked))
    for n, (episode, had) in enumerate(zip(episodes, known, strict=True)):
        trajectory = Trajectory(_without_idle(had.steps), *take((answers, prefixes), n))
        texts = (
            reader.tokenizer.decode(ids).strip()
            for ids in trajectory.answers.generation.tokens.to_lists()
        )
        replies = [
            joined_reply(q, [next(texts) for _ in q.parts or [q]]) for q in episode.questions
        ]
        pairs = [f"{note.question} {note.answer}" for note in had.notes]
        yield Played(episode, trajectory, replies, pairs, had.actions, had.summary)


def _read(
    reader: TextAgent, materials: Sequence[Material], keys: Array, size: int
) -> list[Recollection]:
    scans: list[Any] = []
    for n, (material, key) in enumerate(zip(materials, keys, strict=True)):
        if n == 0 or material != materials[n - 1]:  # a group's text is tokenised once
            scan = reader.scan(material.source, key, material.questions[0][0], None)
        scans.append(scan._replace(start=scan.start._replace(key=key)))
    ends = run_scans(reader.params, scans, size, silent)
    return list(map(reader.recollect, (m.source for m in materials), scans, ends))


def _arrays(posed: Posed, room: Room) -> tuple[State, Any, Any]:
    padding: list[list[int]] = [[]] * (room.questions - len(posed.questions))
    questions = Tokens(*padded(posed.questions + padding, room.tokens))  # type: ignore[arg-type]
    notes = Tokens(*padded(posed.notes + padding, room.notes))  # type: ignore[arg-type]
    # Answers do not need these, and their shapes vary.
    return posed.state._replace(task=None, actions=None), questions, notes  # type: ignore[arg-type]


@partial(jax.jit, static_argnames=("agent", "mesh"))
def answer_group(
    agent: Agent, mesh: Mesh | None, params: Params, states: State, questions: Tokens, notes: Tokens
) -> Any:
    def one(params: Params, state: State, questions: Tokens, notes: Tokens) -> Any:
        return answer_prefix(agent, params, state), answer(agent, params, state, questions, notes)

    return over_mesh(one, mesh, params, states, questions, notes)


def _without_idle(steps: Step) -> Step:
    """Idle steps are all zeros, so some stay at the end to make one of a few lengths."""
    busy = steps.triggered
    if steps.action is not None:
        busy = busy | steps.action.prompts.mask.any((1, 2))
    count = int(busy.sum())

    def kept(x: np.ndarray) -> np.ndarray:
        return np.pad(x[busy], [(0, bucket(count, 1) - count)] + [(0, 0)] * (x.ndim - 1))

    return jax.tree.map(kept, steps)
