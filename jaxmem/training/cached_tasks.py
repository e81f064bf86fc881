"""The tasks of `meta.cached`: each answer token is a row in one table of activations."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmem.batching import stack_padded, take
from jaxmem.data.examples import Example, pairs_of
from jaxmem.data.progress import Report
from jaxmem.errors import require
from jaxmem.memory.last_layer import Activations, activations, last_down, write_then_fit
from jaxmem.memory.objective import split_model
from jaxmem.memory.rows import encode_pairs, make_lesson, pack_rows
from jaxmem.memory.sgd import SgdParams
from jaxmem.models.decoder import Decoder
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.params import Params
from jaxmem.settings import flatten
from jaxmem.tokens import Tokens
from jaxmem.training.activations import CHUNK, Table, cached_activations
from jaxmem.training.config import Training
from jaxmem.training.objective import Metrics

_LINE = 256  # tokens that go through the model at once
_SAMPLE = 1024  # tokens whose predictions choose the shortlist
Pair = tuple[str, str]


class CachedTask(NamedTuple):
    """Rows of the table."""

    taught: Tokens
    """[writes, batches, tokens]"""
    asked: Tokens


class TokenTable(NamedTuple):
    """Every answer token of the data, with the rows of the head that its loss is over."""

    tokens: Activations
    pairs: Int[Array, "tokens"]
    """The pair that each is from."""
    head: Float[Array, "shortlist width"]


def _in_groups(items: Sequence[Pair], size: int) -> list[Sequence[Pair]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


class CachedTasks:
    """Runs the model once on each pair of the examples, and then encodes them as indices."""

    def __init__(
        self,
        config: Training,
        params: Params,
        tokenizer: Tokenizer,
        examples: Sequence[Example],
        fingerprint: str,
        report: Report,
    ) -> None:
        model, site = params.model, last_down(params.model.config)
        require(
            list(params.rule.subspace) == [site] and not model.config.output_norms,
            'meta.cached needs sgd.layers = [-1] and sgd.projections = ["down"], in a model '
            "that does not normalise its MLP's output.",
        )
        split = split_model(model, [site], params.template.head)

        def compute(pairs: Sequence[Pair]) -> Table:
            encoded = encode_pairs(tokenizer, (list(pairs) * CHUNK)[:CHUNK])
            encoded = encoded.where(jnp.arange(CHUNK) < len(pairs))
            lesson = make_lesson(params.template, params.end, encoded)
            size = max(_LINE, lesson.rows.tokens.width)
            lines = pack_rows(lesson, size, max(size // 4, lesson.longest_answer))
            found = jax.device_get(activations(split, lines))
            lengths = np.asarray(lesson.rows.targets.sum(1))[: len(pairs)]
            return take(found, found.real)._asdict() | {"lengths": lengths}

        pairs = list(
            dict.fromkeys(p for e in examples for part in e.values() for p in pairs_of(part))
        )
        about = fingerprint, model.dtype_name, flatten(config.prompts.recall)
        table = cached_activations(compute, pairs, about, report)
        lengths = table.pop("lengths")
        places = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
        self._places, self._config = dict(zip(pairs, places, strict=True)), config
        owners = jnp.asarray(np.repeat(np.arange(len(pairs)), lengths))
        head = model.head_table().astype(model.memory_dtype)
        self.table = TokenTable(Activations(**jax.device_put(table)), owners, head)
        self._largest = take(stack_padded(list(map(self._task, examples))), 0)

    def places(self, pairs: Sequence[Pair]) -> np.ndarray:
        return np.concatenate([self._places[pair] for pair in pairs])

    def _task(self, example: Example) -> CachedTask:
        def tokens(pairs: Sequence[Pair]) -> Tokens:
            places = self.places(pairs)
            return Tokens(places, np.ones(len(places), bool))  # type: ignore[arg-type]

        writes = _in_groups(pairs_of(example["taught"]), self._config.meta.rows_per_write)
        batches = (map(tokens, _in_groups(write, self._config.sgd.batch)) for write in writes)
        taught = stack_padded([stack_padded(list(some)) for some in batches])
        return CachedTask(taught, tokens(pairs_of(example["asked"])))

    def __call__(self, examples: Sequence[Example]) -> CachedTask:
        """All in one shape."""
        return take(stack_padded([self._largest, *map(self._task, examples)]), slice(1, None))

    def taught_keys(self, examples: Sequence[Example]) -> Float[Array, "tokens mlp_width"]:
        taught = list(chain.from_iterable(pairs_of(example["taught"]) for example in examples))
        return self.table.tokens.keys[self.places(taught)]


def with_shortlist(model: Decoder, table: TokenTable, size: int) -> TokenTable:
    """Keeps the head's rows for the targets, and for the `size` tokens that θ₀ most expects."""
    tokens = table.tokens
    sample = tokens.hidden[:: -(-len(tokens.hidden) // _SAMPLE)]
    expected = jnp.argsort(-jax.nn.softmax(model.unembed(sample)).sum(0))[:size]
    ids = jnp.union1d(expected, tokens.targets)
    targets = jnp.searchsorted(ids, tokens.targets)
    return table._replace(tokens=tokens._replace(targets=targets), head=table.head[ids])


def measure_cached(
    config: Training, model: Decoder, params: SgdParams, table: TokenTable, task: CachedTask
) -> Metrics:
    taught, asked = (take(table.tokens, ids)._replace(real=mask) for ids, mask in task)
    unrolling = config.meta.unrolling
    loss, missed = write_then_fit(config.sgd, model, table.head, params, taught, asked, unrolling)
    pairs = table.pairs[task.asked.ids]
    opens = asked.real & (jnp.diff(pairs, prepend=-1) != 0)
    wrong = ((pairs[:, None] == pairs) & missed).any(1)
    return {"loss": loss, "recall": (~wrong).mean(where=opens)}
