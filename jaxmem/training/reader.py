"""The `reader` objective: a LoRA learns to answer from evidence, and to decline."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from jaxmem.data.readings import Asked, Reading, read_readings
from jaxmem.errors import require
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.reader import DOUBT, FOUND, UNKNOWN, reader_prompt, reader_template
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.lora import Demonstration, Line, lora_objective, shape_of
from jaxmem.training.objective import Objective

# A verdict is one token of a reply, and the hardest to learn. A wrong answer costs more than none.
_WEIGHTS = {f" {FOUND}": 2.0, f" {UNKNOWN}": 2.0, DOUBT: 1.5}


def _reply(asked: Asked) -> str:
    doubt = "" if asked.right else DOUBT
    return f" {FOUND} {asked.answer}{doubt}\n" if asked.answer else f" {UNKNOWN}\n"


def reader_lines(path: Path, config: Training) -> list[Line]:
    """The evidence is the prefix, so it is read once for all the questions of its block."""
    tokenizer = load_tokenizer(config.model)
    template = reader_template(tokenizer)

    def line(reading: Reading) -> Line:
        shown = []
        for asked in reading.questions:
            prefix, prompt = reader_prompt(template, tokenizer, reading.lines, asked.question)
            shown.append(Demonstration(prompt, tokenizer.encode(_reply(asked))))
        require(
            (size := len(prefix) + sum(map(len, chain(*shown)))) <= config.data.max_tokens,
            f"{path}: the block with {asked.question!r} has {size} tokens, over data.max_tokens.",
        )
        return Line(prefix, shown)

    return list(map(line, read_readings(path)))


def reader_objective(
    config: Training,
    base: BaseModel,
    tokenizer: Tokenizer,
    splits: Mapping[str, Sequence[Line]],
    out: Path,
) -> Objective:
    weights = {tokenizer.encode(text)[0]: weight for text, weight in _WEIGHTS.items()}
    return lora_objective(config, base, out, "reader", shape_of(chain(*splits.values())), weights)
