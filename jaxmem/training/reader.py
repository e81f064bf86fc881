"""The `reader` objective: a LoRA learns to answer from evidence, and to decline."""

from pathlib import Path

from jaxmem.data.readings import read_readings
from jaxmem.errors import require
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.reader import FOUND, UNKNOWN, reader_prompt, reader_template
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.lora import Demonstration, Line, LineShape, lora_objective
from jaxmem.training.objective import Objective

SHAPE = LineShape(prefix=304, tokens=176, targets=72)
_VERDICT_WEIGHT = 2.0  # it is one token of a reply, and the hardest to learn


def reader_lines(path: Path, config: Training) -> list[Line]:
    """The evidence is the prefix, so it is read once for all the questions that fit a line."""
    tokenizer = load_tokenizer(config.model)
    template, lines = reader_template(tokenizer), list[Line]()
    for evidence, questions in read_readings(path):
        tokens, targets = SHAPE.tokens, SHAPE.targets
        for question, answer in questions:
            prefix, prompt = reader_prompt(template, tokenizer, evidence, question)
            reply = tokenizer.encode(f" {FOUND} {answer}\n" if answer else f" {UNKNOWN}\n")
            size = len(prompt + reply)
            require(
                len(prefix) <= SHAPE.prefix
                and size <= SHAPE.tokens
                and len(reply) <= SHAPE.targets,
                f"{path}: {question!r} is too long, or its evidence is over {SHAPE.prefix} tokens.",
            )
            tokens, targets = tokens + size, targets + len(reply)
            if tokens > SHAPE.tokens or targets > SHAPE.targets:
                lines.append(Line(prefix, []))
                tokens, targets = size, len(reply)
            lines[-1].demonstrations.append(Demonstration(prompt, reply))
    return lines


def reader_objective(
    config: Training, base: BaseModel, tokenizer: Tokenizer, splits: object, out: Path
) -> Objective:
    weights = {tokenizer.encode(f" {word}")[0]: _VERDICT_WEIGHT for word in (FOUND, UNKNOWN)}
    return lora_objective(config, base, out, "reader", SHAPE, weights)
