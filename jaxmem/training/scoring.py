"""The `ranker` and `rubric` objectives, which train a scorer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxmem.batching import bucket
from jaxmem.data.examples import Example
from jaxmem.models.sharding import mesh_of
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import seed_key
from jaxmem.settings import TOY
from jaxmem.tokens import Tokens, padded
from jaxmem.training.base import BaseModel
from jaxmem.training.config import Training
from jaxmem.training.objective import Arrays, Metrics, Objective, supervised
from jaxmem.training.scorer import Head, encode_reply, save_scorer, score_list
from jaxmem.training.splits import Splits


class Labelled(NamedTuple):
    texts: Tokens
    labels: Float[Array, "*lists replies outputs"]
    """NaN for padding."""


def plackett_luce(scores: Float[Array, "replies"], labels: Float[Array, "replies"]) -> Array:
    """The mean of −log p(each reply is picked before all that are worse). Ties are not compared."""
    worse = labels < labels[:, None]
    rivals = jax.nn.logsumexp(
        jnp.where(worse | jnp.eye(len(labels), dtype=bool), scores, -jnp.inf), 1
    )
    return (rivals - scores).sum() / jnp.maximum(worse.any(1).sum(), 1)


def _ranking(arrays: Arrays, base: BaseModel, example: Labelled, key: Array) -> Metrics:
    scores = score_list(base.current(arrays), arrays["head"], example.texts)[:, 0]
    labels = example.labels[:, 0]
    in_order = (1 + jnp.sign(scores[:, None] - scores)) / 2
    accuracy = in_order.mean(where=labels < labels[:, None])
    return {"loss": plackett_luce(scores, labels), "accuracy": accuracy}


def _rubrics(arrays: Arrays, base: BaseModel, example: Labelled, key: Array) -> Metrics:
    scores = score_list(base.current(arrays), arrays["head"], example.texts)
    loss = optax.sigmoid_binary_cross_entropy(scores, example.labels).mean()
    return {"loss": loss, "accuracy": ((scores > 0) == (example.labels > 0.5)).mean()}


def scorer_objective(
    config: Training, base: BaseModel, tokenizer: Tokenizer, splits: Splits, out: Path
) -> Objective:
    most = config.data.max_tokens
    size = max(len(example["replies"]) for split in splits.values() for example in split)
    outputs = len(json.loads(splits["train"][0]["replies"][0]["labels"]))

    def encode(examples: Sequence[Example]) -> Labelled:
        labels, ids = np.full((len(examples), size, outputs), np.nan, np.float32), []
        for row, replies in zip(labels, (example["replies"] for example in examples), strict=True):
            row[: len(replies)] = [json.loads(reply["labels"]) for reply in replies]
            ids += [encode_reply(tokenizer, r["context"], r["reply"], most) for r in replies]
            ids += [[]] * (size - len(replies))
        texts = padded(ids, bucket(max(map(len, ids)), 32))
        return Labelled(
            Tokens(*(jnp.reshape(x, (len(examples), size, -1)) for x in texts)), jnp.asarray(labels)
        )

    def export(arrays: Arrays) -> None:
        folder = Path(config.model).expanduser()
        model = str(folder.resolve()) if config.model != TOY and folder.is_dir() else config.model
        changed = config.learn.model or config.learn.adapter
        path = out / "scorer.safetensors"
        save_scorer(path, arrays["head"], config.objective, "model" if changed else model, most)

    measure = _ranking if config.objective == "ranker" else _rubrics
    head = Head.initial(base.model.config.width, outputs, seed_key(config.seed))
    objective = supervised(base, encode, measure, mesh_of(base.model))
    return objective._replace(trainable={"head": head}, export=export)
