"""Statistics of a rollout that credit methods need, computed on the host."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean

import jax
import numpy as np

from jaxmem.evaluation.benchmarks import Benchmark
from jaxmem.evaluation.scoring import share_held
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.extraction import Action
from jaxmem.rollout.params import Params
from jaxmem.sampling.decode import Generation
from jaxmem.tokens import Tokens, padded
from jaxmem.training.credit.base import MemoryTrace
from jaxmem.training.credit.quizzes import answered
from jaxmem.training.groups import PlayedEpisode


def turn_progress(played: PlayedEpisode, benchmark: Benchmark, params: Params) -> np.ndarray:
    """By step. For a text, it is the share of the answers that a write's notes first hold."""
    steps, task, known = played.trajectory.steps, played.episode.task, played.known
    progress = np.full(len(steps.triggered), np.nan, np.float32)
    if steps.action is None:
        texts = [
            [note.text for note in known.notes if note.step < step]
            for step in range(int(steps.triggered.sum()) + 1)
        ]
        held = [fmean(share_held(benchmark, t, q) for q in played.episode.questions) for t in texts]
        progress[steps.triggered] = np.diff(held)
        return progress
    ids, mask = steps.action.generation.tokens
    turns = mask.any((1, 2))
    if played.result is not None:
        made = np.asarray(played.result.progress)  # it ends early if the simulator failed
        progress[np.flatnonzero(turns)[: len(made)]] = made
    elif task and task.progress:
        said = (mask & ~np.asarray(params.actor.constraint.stops)[ids]).any((1, 2))
        progress[turns] = 0
        progress[said] = task.progress(task.number, known.actions)
    return progress


def memory_trace(
    played: PlayedEpisode, scores: Sequence[float | None], params: Params, tokenizer: Tokenizer
) -> MemoryTrace:
    steps, known, questions = played.trajectory.steps, played.known, played.episode.questions
    cited, each = np.zeros((len(questions), len(steps.triggered))), iter(played.cited)
    for row, question in zip(cited, questions, strict=True):
        for notes in islice(each, len(question.parts) or 1):
            np.add.at(row, [note.step for note in notes], 1)
    if steps.edits is not None and steps.valid is not None:
        tried, kept = (steps.edits.operations > 0).sum(1), steps.valid.sum(1)
    else:
        assert steps.extraction and steps.pairs and params.extractor
        ids, mask = steps.extraction.generation.tokens
        tried = (mask & (ids == int(params.extractor.grammar.bar))).sum((1, 2))
        kept = steps.pairs.real.sum((1, 2))
    formats = np.where(steps.triggered, np.where(tried, kept / np.maximum(tried, 1), 1), np.nan)
    chunks = np.zeros(len(formats))
    chunks[steps.triggered] = [
        fmean(answered(*pair) for pair in quiz) if quiz else 0 for quiz in played.quizzes
    ]
    size = sum(len(tokenizer.encode(note.text)) for note in known.notes)
    parts = scores, cited, formats, chunks, size / max(sum(len(s.ids) for s in known.spans), 1)
    return MemoryTrace(*(np.array(x, np.float32) for x in parts))  # type: ignore[arg-type]


def pair_earnings(
    played: PlayedEpisode, scores: Sequence[float | None], params: Params, tokenizer: Tokenizer
) -> np.ndarray:
    """For each extraction token. A reply's score is shared by the pairs that have it as answer."""
    steps = played.trajectory.steps
    assert steps.extraction and steps.pairs and params.extractor
    real, grammar = np.asarray(steps.pairs.real), params.extractor.grammar
    rows = jax.tree.map(lambda x: x.reshape(real.size, -1), steps.pairs.answers).to_lists()
    answers = np.array([tokenizer.decode(ids).strip() for ids in rows]).reshape(real.shape)
    earned = np.zeros(real.shape, np.float32)
    for reply, score in zip(played.replies, scores, strict=True):
        repeated = real & (answers == reply)
        earned += repeated * (score or 0) / max(repeated.sum(), 1)
    ids = np.asarray(steps.extraction.generation.tokens.ids)
    between = (ids == int(grammar.newline)) | np.asarray(grammar.stops)[ids]
    ends_line = between | np.asarray(grammar.closes_line)[ids]
    pair = np.minimum(ends_line.cumsum(-1) - ends_line, grammar.pairs - 1)
    return np.where(between, np.nan, np.take_along_axis(earned, pair, -1))


def thought_lengths(
    played: PlayedEpisode, cue: str, params: Params, tokenizer: Tokenizer
) -> np.ndarray:
    """The tokens of each answer before the cue or, if it has none, before its end."""

    def length(ids: list[int]) -> int:
        ids = ids[: -1 if ids and np.asarray(params.stop.stops)[ids[-1]] else None]
        if (at := tokenizer.decode(ids).find(cue)) < 0:
            return len(ids)
        return max(n for n in range(len(ids) + 1) if len(tokenizer.decode(ids[:n])) <= at) * (
            at > 0
        )

    assert played.trajectory.answers is not None
    return np.array(list(map(length, played.trajectory.answers.generation.tokens.to_lists())))


def target_ids(answer: str, cue: str, agent: Agent, tokenizer: Tokenizer) -> list[int]:
    """With a space, as after a cue and as a rule writes it, unless it opens a chat's reply."""
    opens = agent.prompts.read.chat and not (cue or agent.reading.rule)
    return tokenizer.encode(" " * (not opens) + answer)


def right_answers(
    played: PlayedEpisode,
    lengths: np.ndarray,
    cue: str,
    targets: list[list[int]],
    tokenizer: Tokenizer,
    width: int,
) -> Action:
    """`targets`, each behind its question's prompt, the rollout's own thought and the cue."""
    assert played.trajectory.answers is not None
    prompts, generation = played.trajectory.answers
    rows, time = generation.tokens.ids.shape
    thoughts = generation.tokens.to_lists()
    bare, on_a_line = tokenizer.encode(cue), tokenizer.encode("\n" * bool(cue) + cue)
    after = [
        ids[:n] + (on_a_line if n and not tokenizer.decode(ids[:n])[-1:].isspace() else bare)
        for ids, n in zip(thoughts, lengths, strict=True)
    ]
    more = padded(after, (time + len(on_a_line) + len(bare)) * bool(cue))
    context = Tokens(*(np.concatenate(both, 1) for both in zip(prompts, more, strict=True)))  # type: ignore[arg-type]
    gold = Tokens(*padded(targets + [[]] * (rows - len(targets)), width))  # type: ignore[arg-type]
    scored = Generation(gold, np.zeros(gold.ids.shape, np.float32), gold.mask)  # type: ignore[arg-type]
    return Action(context.where(prompts.mask.any(1)), scored)
