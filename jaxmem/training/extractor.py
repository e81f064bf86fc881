"""The `extractor` objective: a LoRA learns to write a passage's pairs, as extraction reads them."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmem.batching import take
from jaxmem.data.passages import CorpusPassage, read_passages
from jaxmem.errors import require
from jaxmem.memory.objective import measure_fit, run_trunk, split_model
from jaxmem.memory.rows import Rows, as_batch
from jaxmem.models.sharding import mesh_of
from jaxmem.models.template import Template, compile_prompt
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.extractors import save_adapter
from jaxmem.rollout.prompts import EXTRACT_TRAINED
from jaxmem.tokens import Tokens
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.objective import Arrays, Metrics, Objective, supervised

LINE_TOKENS, LINE_TARGETS = 384, 224
_STOP_WEIGHT = 0.5  # a fact that is left out costs more than a spare pair


class Demonstration(NamedTuple):
    """A passage as the extractor is prompted with it, and what it should then write."""

    prompt: list[int]
    reply: list[int]


Line = list[Demonstration]
"""One example: passages laid end to end, so that a step has little padding."""


class PackedLine(NamedTuple):
    tokens: Tokens
    targets: Bool[Array, "*rows time"]
    segments: Int[Array, "*rows time"]


def _template(tokenizer: Tokenizer) -> Template:
    return compile_prompt(EXTRACT_TRAINED, tokenizer, ["task", "earlier", "span"])


def reply_to(passage: CorpusPassage, tokenizer: Tokenizer) -> list[int]:
    """The tokens that the grammar allows for these pairs. An answer keeps its passage's tokens."""
    encode, reply = tokenizer.encode, list[int]()
    for start, answer, question in passage.facts:
        spaced = passage.text[start - 1] == " "
        copied = encode(f" {answer}") if spaced else encode(" ") + encode(answer)
        reply += encode("\n") * bool(reply) + encode("-") + copied + encode("|") + encode(question)
    return [*reply, tokenizer.end_of_turn]


def read_lines(path: Path, config: Training) -> list[Line]:
    """Shuffles the passages, and puts each in the first line that has room for it."""
    tokenizer, passages = load_tokenizer(config.model), read_passages(path)
    [closing] = _template(tokenizer).pieces[-1].to_lists()
    random.Random(config.seed).shuffle(passages)
    lines: list[Line] = []
    rooms: list[tuple[int, int]] = []
    for passage in passages:
        new = Demonstration(tokenizer.encode(passage.text) + closing, reply_to(passage, tokenizer))
        tokens, targets = len(new.prompt + new.reply), len(new.reply)
        require(
            tokens <= LINE_TOKENS and targets <= LINE_TARGETS,
            f"{path}: the passage {passage.text[:40]!r} is too long with its pairs. Split it.",
        )
        fitting = (n for n, room in enumerate(rooms) if tokens <= room[0] and targets <= room[1])
        if (n := next(fitting, len(lines))) == len(lines):
            lines.append([])
            rooms.append((LINE_TOKENS, LINE_TARGETS))
        lines[n].append(new)
        rooms[n] = rooms[n][0] - tokens, rooms[n][1] - targets
    return lines


def _packed(lines: Sequence[Line]) -> PackedLine:
    each = [
        [(t, i >= len(p), n) for n, (p, reply) in enumerate(line) for i, t in enumerate(p + reply)]
        for line in lines
    ]
    tokens, targets, segments = (
        Tokens.batch([[token[part] for token in line] for line in each], LINE_TOKENS)
        for part in range(3)
    )
    return PackedLine(tokens, targets.ids > 0, segments.ids)


def extractor_objective(
    config: Training, base: BaseModel, tokenizer: Tokenizer, splits: object, out: Path
) -> Objective:
    head, end = _template(tokenizer).head, tokenizer.end_of_turn

    def measure(arrays: Arrays, base: BaseModel, line: PackedLine, key: Array) -> Metrics:
        tokens, targets, segments = take(line, None)
        ones = jnp.ones(LINE_TOKENS)
        batch = as_batch(Rows(tokens, targets, ones, ones), LINE_TARGETS, segments)
        batch = batch._replace(weights=jnp.where(batch.targets.ids == end, _STOP_WEIGHT, 1))
        lora = base.adapter.unmerged(base.model, arrays["adapter"])
        split = split_model(base.model, lora, head)
        fit = measure_fit(split, batch, run_trunk(split, batch), lora)
        return {
            "loss": batch.mean(fit.losses),
            "accuracy": fit.likeliest.mean(where=batch.targets.mask),
        }

    def export(arrays: Arrays) -> None:
        scale = config.adapter.alpha / config.adapter.rank
        factors = {name: x._replace(b=scale * x.b) for name, x in arrays["adapter"].items()}
        save_adapter(out / "extractor.safetensors", jax.device_get(factors), base.model)

    return supervised(base, _packed, measure, mesh_of(base.model))._replace(export=export)
