"""The `sft` objective: predict the assistant's side of conversations."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import optax
from jaxtyping import Array, Bool

from jaxmem.batching import bucket, take
from jaxmem.data.examples import Example
from jaxmem.errors import require
from jaxmem.models.forward import logits
from jaxmem.models.processes import in_all, my_share
from jaxmem.models.sharding import mesh_of
from jaxmem.models.template import encode_conversation
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.tokens import Tokens
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.objective import Arrays, Metrics, Objective, supervised
from jaxmem.training.splits import Splits


class SftExample(NamedTuple):
    tokens: Tokens
    targets: Bool[Array, "*rows time"]


def measure(arrays: Arrays, base: BaseModel, example: SftExample, key: Array) -> Metrics:
    scores = logits(base.current(arrays), take(example.tokens, None))[0, :-1]
    labels, learned = example.tokens.ids[1:], example.targets[1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, labels)
    return {
        "loss": losses.mean(where=learned),
        "accuracy": (scores.argmax(-1) == labels).mean(where=learned),
    }


def sft_objective(
    config: Training, base: BaseModel, tokenizer: Tokenizer, splits: Splits, out: Path
) -> Objective:
    def require_short(split: str) -> None:
        for n in my_share(len(splits[split])):
            length = len(encode_conversation(tokenizer, splits[split][n]["messages"])[0])
            require(
                length <= config.data.max_tokens,
                f"{getattr(config.data, split) or split}: example {n + 1} has {length} tokens. "
                f"Shorten it, or raise data.max_tokens from {config.data.max_tokens}.",
            )

    in_all(lambda: list(map(require_short, splits)))

    def encode(examples: Sequence[Example]) -> SftExample:
        encoded = [encode_conversation(tokenizer, example["messages"]) for example in examples]
        ids, targets = zip(*encoded, strict=True)
        width = bucket(max(map(len, ids)), 64)
        return SftExample(Tokens.batch(ids, width), Tokens.batch(targets, width).ids > 0)

    return supervised(base, encode, measure, mesh_of(base.model))
