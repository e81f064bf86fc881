"""Measures a pruned model's perplexity and decoding speed."""

import itertools
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxmem.batching import take
from jaxmem.errors import require
from jaxmem.models.decoder import Decoder
from jaxmem.models.forward import forward
from jaxmem.sampling.constraints import StopAt
from jaxmem.sampling.decode import generate
from jaxmem.sampling.score import LOGIT_BLOCK
from jaxmem.tokens import Tokens

ROWS, DECODED, _REPEATS = 8, 64, 7


@jax.jit
def _total_loss(model: Decoder, tokens: Tokens) -> Float[Array, ""]:
    def loss(token: tuple[Array, Array]) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.unembed(token[0]), token[1])

    hidden = forward(model, take(tokens, None), {}).hidden[0]
    losses = jax.lax.map(loss, (hidden[:-1], tokens.ids[1:]), batch_size=LOGIT_BLOCK)
    return losses.sum(where=tokens.mask[1:])


def perplexity(model: Decoder, windows: Sequence[Sequence[int]]) -> float:
    """The perplexity of every token of each window but its first."""
    width = max(map(len, windows))
    total = sum(float(_total_loss(model, Tokens.of(ids, width))) for ids in windows)
    require(math.isfinite(total), "The model's logits are not finite, so it has no perplexity.")
    return float(np.exp(total / sum(len(ids) - 1 for ids in windows)))


def decoding_speed(whole: Decoder, pruned: Decoder) -> dict[str, Any]:
    """Median tokens per second. The models alternate, so that changes in load affect both."""
    never = StopAt(jnp.zeros(whole.config.vocab_size, bool))
    decode = partial(generate, key=jax.random.key(0), max_tokens=DECODED, constraint=never)
    prompts, seconds = Tokens.batch([[row] for row in range(ROWS)]), []
    for _, model in itertools.product(range(1 + _REPEATS), (whole, pruned)):
        began = time.perf_counter()
        jax.block_until_ready(decode(model, prompts))
        seconds.append(time.perf_counter() - began)
    speeds = ROWS * DECODED / np.reshape(seconds, (-1, 2))[1:]  # the first of each compiles
    (before, after), ratios = np.median(speeds, 0).tolist(), speeds[:, 1] / speeds[:, 0]
    return {
        "tokens_per_second_before": before,
        "tokens_per_second": after,
        "speedup": after / before,
        "speedup_range": [float(ratios.min()), float(ratios.max())],
    }
