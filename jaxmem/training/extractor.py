"""The `extractor` objective: a LoRA learns to write a passage's pairs, as extraction reads them."""

import random
from pathlib import Path

from jaxmem.data.passages import CorpusPassage, read_passages
from jaxmem.errors import require
from jaxmem.models.template import Template, compile_prompt
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.prompts import EXTRACT_TRAINED
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.lora import Demonstration, Line, LineShape, lora_objective
from jaxmem.training.objective import Objective

LINE_TOKENS, LINE_TARGETS = 384, 224
_STOP_WEIGHT = 0.5  # a fact that is left out costs more than a spare pair


def _template(tokenizer: Tokenizer) -> Template:
    return compile_prompt(EXTRACT_TRAINED, tokenizer, ["task", "earlier", "span"])


def reply_to(passage: CorpusPassage, tokenizer: Tokenizer) -> list[int]:
    """The tokens that the grammar allows for these pairs. An answer keeps its passage's tokens."""
    encode, reply = tokenizer.encode, list[int]()
    for start, answer, question, *_ in passage.facts:
        spaced = passage.text[start - 1] == " "
        copied = encode(f" {answer}") if spaced else encode(" ") + encode(answer)
        reply += encode("\n") * bool(reply) + encode("-") + copied + encode("|") + encode(question)
    return [*reply, tokenizer.end_of_turn]


def extractor_lines(path: Path, config: Training) -> list[Line]:
    """Shuffles the passages, and puts each in the first line that has room for it."""
    tokenizer, passages = load_tokenizer(config.model), read_passages(path)
    template = _template(tokenizer)
    [head], [closing] = template.head.to_lists(), template.pieces[-1].to_lists()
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
            lines.append(Line(head, []))
            rooms.append((LINE_TOKENS, LINE_TARGETS))
        lines[n].demonstrations.append(new)
        rooms[n] = rooms[n][0] - tokens, rooms[n][1] - targets
    return lines


def extractor_objective(
    config: Training, base: BaseModel, tokenizer: Tokenizer, splits: object, out: Path
) -> Objective:
    shape = LineShape(_template(tokenizer).head.width, LINE_TOKENS, LINE_TARGETS)
    weights = {tokenizer.end_of_turn: _STOP_WEIGHT}
    return lora_objective(config, base, out, "extractor", shape, weights)
