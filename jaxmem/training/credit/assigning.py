"""Gathers the inputs that the credit methods need from a step's rollouts, and runs them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmem.batching import bucket, stack_padded, take
from jaxmem.data.episodes import Episode
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark
from jaxmem.models.mesh import rows_of
from jaxmem.models.processes import arrays_from_all, from_all, largest, my_share
from jaxmem.models.sharding import mesh_of, over_mesh
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.episode import Trajectory
from jaxmem.rollout.params import Params
from jaxmem.rollout.replay import TARGET, actions_of, replay
from jaxmem.rollout.text_io import TextAgent
from jaxmem.training.config import Training
from jaxmem.training.credit import traces
from jaxmem.training.credit.base import ANSWERING, Credit, Group, Method, assign
from jaxmem.training.credit.layout import in_order
from jaxmem.training.groups import PlayedEpisode
from jaxmem.training.scorer import Scorer, load_scorer

_FROM_THE_MODEL = frozenset({"states", "last_states", "likelihood"})


def require_fit(config: Training, agent: Agent, episodes: Sequence[Episode]) -> None:
    """Requires that the agent and the episodes can give what the methods need."""
    needs, reading, name = config.credit.needs, agent.reading, config.grpo.agent
    texts = [e for e in episodes if not (e.task or e.scenario)]
    noted = reading.takes_notes and all(e.turns and not e.turns[0].pair for e in texts)
    require(
        "memory" not in needs or (noted and len(texts) == len(episodes)),
        "fine_mem needs texts to read, and an agent that takes notes on them, such as managed or "
        f"hybrid. Here it has {name} and {config.data.benchmark}.",
    )
    require(
        "progress" not in needs
        or ((noted or not texts) and all(e.task.progress for e in episodes if e.task)),
        "ctc needs progress for each turn: a dialogue, a Task with `progress`, or an agent that "
        f"takes notes on a text. Here it has {name} and {config.data.benchmark}.",
    )
    extracts = reading.extraction and noted and "extraction" in config.grpo.tokens
    require(
        "earned" not in needs or bool(extracts and texts and not agent.evidence),
        "by_pair needs texts to read, an agent that answers from its pairs in Δ, such as weights, "
        f"and extraction among grpo.tokens. Here it has {name} and {config.data.benchmark}.",
    )
    of_answers = needs & {"last_states", "likelihood"} or config.credit.rlrr.ranker
    require(
        not (of_answers and episodes[0].scenario),
        "latent, cot_flow and a ranker work on answers, and a dialogue has none.",
    )
    require(
        "likelihood" not in needs or all(part.answer for part in _asked(episodes)),
        f"cot_flow needs reference answers, and {config.data.benchmark} lacks some.",
    )


def _asked(episodes: Sequence[Episode]) -> Iterator[Any]:
    return chain.from_iterable(q.parts or (q,) for e in episodes for q in e.questions)


@partial(jax.jit, static_argnames=("agent", "mesh", "kinds", "needs"))
def _look(
    agent: Agent,
    mesh: Mesh | None,
    kinds: tuple[str, ...],
    needs: frozenset[str],
    params: Params,
    trajectories: Trajectory,
) -> dict[str, Any]:
    """A replay with no gradient. What is not needed of it is not computed."""

    def one(params: Params, trajectory: Trajectory) -> dict[str, Any]:
        replayed, found = replay(agent, params, trajectory, kinds=(*kinds, "answer")), {}
        if "states" in needs:
            found["states"] = in_order({k: x.states for k, x in replayed.items() if k in kinds})
        if "last_states" in needs:
            states = replayed["answer"].states
            assert trajectory.answers and states is not None
            lengths = trajectory.answers.generation.tokens.length
            last = states[jnp.arange(len(lengths)), lengths - 1]
            found["last_states"] = jnp.where(lengths[:, None] > 0, last, 0)
        if "likelihood" in needs:
            found["likelihood"] = replayed[TARGET].log_probs.sum()
        return found

    return over_mesh(one, mesh, params, trajectories)


@partial(jax.jit, static_argnames=("methods", "mesh"))
def assign_all(methods: tuple[Method, ...], mesh: Mesh | None, groups: Group) -> Credit:
    """Groups with a leading axis, which the rows of the mesh share out."""
    return over_mesh(lambda _, group: assign(methods, group), mesh, (), groups)


def _in_parts(f: Any, rows: Any, size: int) -> Iterator[Any]:
    """`f` of `size` rows at a time, on the host and row by row. The last part wraps around."""
    count = len(jax.tree.leaves(rows)[0])
    for first in range(0, count, size):
        results = jax.device_get(f(take(rows, np.arange(first, first + size) % count)))
        yield from (take(results, n) for n in range(min(size, count - first)))


@dataclass(frozen=True)
class CreditAssigner:
    """Runs the chosen credit methods on each step's rollouts."""

    config: Training
    benchmark: Benchmark
    ranker: Scorer | None
    answer_tokens: int
    """Of the longest right answer."""

    def with_target(self, reader: TextAgent, played: PlayedEpisode) -> Trajectory:
        if "likelihood" not in self.config.credit.needs:
            return played.trajectory
        cue, tokenizer = self.config.credit.cot_flow.cue, reader.tokenizer
        asked = _asked([played.episode])
        targets = [traces.target_ids(q.answer, cue, reader.agent, tokenizer) for q in asked]
        lengths = traces.thought_lengths(played, cue, reader.params, tokenizer)
        target = traces.right_answers(played, lengths, cue, targets, tokenizer, self.answer_tokens)
        return played.trajectory._replace(target=target)

    def __call__(
        self,
        reader: TextAgent,
        played: Sequence[PlayedEpisode],
        trajectories: Trajectory,
        scores: Sequence[Sequence[float | None]],
        rewards: np.ndarray,
        longest: int,
    ) -> tuple[Credit, np.ndarray]:
        """The credit of this process's rollouts, and whether each one's group has any.

        `rewards` are the whole step's, and `longest` is its most tokens in a rollout.
        """
        config, mesh, size = self.config, mesh_of(reader.params.model), self.config.grpo.group
        mine, needs = my_share(rewards.size), frozenset(config.credit.needs) & _FROM_THE_MODEL
        look = partial(_look, reader.agent, mesh, config.grpo.tokens, needs, reader.params)
        looks = _in_parts(look, trajectories, config.micro_batch * rows_of(mesh))
        rows = [
            self._row(
                reader,
                one._replace(trajectory=take(trajectories, n)),
                rewards.flat[mine[n]],
                scores[n],
                next(looks) if needs else {},
                bucket(longest),
            )
            for n, one in enumerate(played)
        ]
        texts = [_as_ranked(one) for one in played] if self.ranker else []
        if not (whole := len(mine) % size == 0):  # a group is spread over several processes
            rows, texts = arrays_from_all(rows)[: rewards.size], from_all(texts.copy)
        groups = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), _stacked(rows))
        if self.ranker:
            lists = (texts[first : first + size] for first in range(0, groups.rewards.size, size))
            groups = groups._replace(ranking=np.stack([self.ranker(t)[:, 0] for t in lists]))
        run = partial(assign_all, config.credit.chosen(), mesh)
        credit = stack_padded(list(_in_parts(run, groups, rows_of(mesh))))
        teaches = credit.advantages.any((1, 2)) | credit.likelihood_weight.any(1)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), credit), np.repeat(teaches, size)
        return flat if whole else take(flat, np.array(mine))

    def _row(
        self,
        reader: TextAgent,
        played: PlayedEpisode,
        reward: float,
        scores: Sequence[float | None],
        looked: dict[str, Any],
        width: int,
    ) -> Group:
        needs, params, tokenizer = self.config.credit.needs, reader.params, reader.tokenizer
        actions = actions_of(played.trajectory).items()
        sampled = {kind: x.generation for kind, x in actions if kind in self.config.grpo.tokens}
        chosen = in_order({kind: x.chosen for kind, x in sampled.items()}, np)

        def packed(values: Any) -> Any:
            kept = (in_order(values, np) if isinstance(values, dict) else values)[chosen]
            return np.pad(kept, [(0, width - len(kept))] + [(0, 0)] * (kept.ndim - 1))

        def each(of_steps: Any, of_answers: Any) -> Any:
            shapes = {kind: x.chosen.shape for kind, x in sampled.items()}
            values = {kind: of_answers if kind == "answer" else of_steps for kind in shapes}
            return packed({kind: np.broadcast_to(x, shapes[kind]) for kind, x in values.items()})

        steps = np.arange(len(played.trajectory.steps.triggered), dtype=np.int32)[:, None, None]
        if "states" in needs:
            looked["states"] = packed(looked["states"])
        if "likelihood" in needs:
            lengths = traces.thought_lengths(
                played, self.config.credit.cot_flow.cue, params, tokenizer
            )
            time = np.arange(reader.agent.answering.max_tokens)
            looked["thought"] = each(True, time < lengths[:, None])
        if "progress" in needs:
            looked["progress"] = traces.turn_progress(played, self.benchmark, params)
        if "memory" in needs:
            looked["memory"] = traces.memory_trace(played, scores, params, tokenizer)
        if "earned" in needs:
            earned = {kind: np.full(x.chosen.shape, np.nan) for kind, x in sampled.items()}
            earned["extraction"] = traces.pair_earnings(played, scores, params, tokenizer)
            looked["earned"] = packed(earned).astype(np.float32)
        log_probs = packed({kind: x.log_probs for kind, x in sampled.items()})
        numbers = each(steps, np.int32(ANSWERING))
        return Group(np.float32(reward), packed(chosen), numbers, log_probs, **looked)  # type: ignore[arg-type]


def make_assigner(
    config: Training, benchmark: Benchmark, tokenizer: Tokenizer, episodes: Sequence[Episode]
) -> CreditAssigner:
    path, needs = config.credit.rlrr.ranker, config.credit.needs
    require(not path or "ranking" in needs, 'credit.rlrr.ranker needs credit.methods = ["rlrr"].')
    answers = {q.answer for q in _asked(episodes)} if "likelihood" in needs else ()
    lengths = (len(tokenizer.encode(space + answer)) for answer in answers for space in ("", " "))
    ranker = load_scorer(path, "ranker") if path else None
    return CreditAssigner(config, benchmark, ranker, largest(lengths))


def _stacked(rows: Sequence[Group]) -> Group:
    """Episodes differ in their steps and questions. Where 0 is a value, the padding is NaN."""
    stacked = stack_padded(rows)
    if stacked.progress is not None:
        stacked = stacked._replace(progress=stack_padded([row.progress for row in rows], np.nan))
    if stacked.memory is not None:
        marked = stack_padded([row.memory for row in rows], np.nan)
        assert marked is not None
        memory = stacked.memory._replace(scores=marked.scores, formats=marked.formats)
        stacked = stacked._replace(memory=memory)
    return stacked


def _as_ranked(played: PlayedEpisode) -> tuple[str, str]:
    return "\n".join(q.text for q in played.episode.questions), "\n".join(played.replies)
