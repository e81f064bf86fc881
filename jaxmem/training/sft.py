"""The `sft` objective: predict the assistant's side of conversations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import optax
from jaxtyping import Array, Bool

from jaxmem.batching import bucket, take
from jaxmem.data.examples import Example
from jaxmem.errors import require
from jaxmem.models.forward import logits
from jaxmem.models.sharding import mesh_of
from jaxmem.text.template import MARK
from jaxmem.text.tokenizer import Tokenizer
from jaxmem.tokens import Tokens
from jaxmem.training.base import Base
from jaxmem.training.config import Training
from jaxmem.training.datasets import Splits
from jaxmem.training.objective import Arrays, Metrics, Objective, supervised


class Conversation(NamedTuple):
    tokens: Tokens
    targets: Bool[Array, "*rows time"]


def encode_conversation(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]]
) -> tuple[list[int], list[bool]]:
    """Token ids, and which are to be learned: each reply, and the token that ends it.

    The template sees a number in place of each text, so that no text can become markup.
    """
    numbered = [{"role": m["role"], "content": f"{MARK}{n}{MARK}"} for n, m in enumerate(messages)]
    opening, *parts = tokenizer.chat(numbered, reply=False).split(MARK)
    ids = tokenizer.encode_markup(opening)
    targets = [False] * len(ids)
    for number, markup in zip(parts[::2], parts[1::2], strict=True):
        message, closing = messages[int(number)], tokenizer.encode_markup(markup)
        text = tokenizer.encode(message["content"])
        ends = (n for n, token in enumerate(closing, 1) if token in tokenizer.stop_tokens)
        learned = (len(text) + next(ends, 0)) * (message["role"] == "assistant")
        ids += text + closing
        targets += [n < learned for n in range(len(text) + len(closing))]
    return ids, targets


def measure(arrays: Arrays, base: Base, example: Conversation, key: Array) -> Metrics:
    scores = logits(base.current(arrays), take(example.tokens, None))[0, :-1]
    labels, learned = example.tokens.ids[1:], example.targets[1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, labels)
    return {
        "loss": losses.mean(where=learned),
        "accuracy": (scores.argmax(-1) == labels).mean(where=learned),
    }


def sft_objective(
    config: Training, base: Base, tokenizer: Tokenizer, splits: Splits, out: Path
) -> Objective:
    for split, examples in splits.items():
        for number, example in enumerate(examples, 1):
            length = len(encode_conversation(tokenizer, example["messages"])[0])
            require(
                length <= config.data.max_tokens,
                f"{getattr(config.data, split)}: example {number} has {length} tokens. Shorten it, "
                f"or raise data.max_tokens from {config.data.max_tokens}.",
            )

    def encode(examples: Sequence[Example]) -> Conversation:
        encoded = [encode_conversation(tokenizer, example["messages"]) for example in examples]
        ids, targets = zip(*encoded, strict=True)
        width = bucket(max(map(len, ids)), 64)
        return Conversation(Tokens.batch(ids, width), Tokens.batch(targets, width).ids > 0)

    return supervised(base, encode, measure, mesh_of(base.model))
