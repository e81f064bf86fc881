"""A learned reward: a small head on a decoder's last state, for ranking or for rubrics."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmem.batching import bucket
from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.errors import InputError, require
from jaxmem.models.checkpoint import load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.forward import forward
from jaxmem.models.template import encode_conversation
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.tokens import Tokens

FORMAT = 1
_HIDDEN = 64


class Head(NamedTuple):
    """The weights of a scorer's head."""

    reads: Float[Array, "width hidden"]
    compares: Float[Array, "hidden hidden"]
    """Takes how a reply differs from the mean of its list."""
    gives: Float[Array, "hidden outputs"]
    bias: Float[Array, "outputs"]

    @classmethod
    def initial(cls, width: int, outputs: int, key: Array) -> "Head":
        reads = jax.random.normal(key, (width, _HIDDEN)) * width**-0.5
        zeros = (jnp.zeros(shape) for shape in ((_HIDDEN, _HIDDEN), (_HIDDEN, outputs), outputs))
        return cls(reads, *zeros)


@jax.jit
def score_list(model: Decoder, head: Head, texts: Tokens) -> Float[Array, "replies outputs"]:
    """Logits for a list of replies, in any order. An empty row is padding."""
    hidden = forward(model, texts, {}).hidden[jnp.arange(len(texts.ids)), texts.length - 1]
    x = jax.nn.standardize(model.norm(hidden)) @ head.reads
    apart = x - x.mean(0, where=texts.length[:, None] > 0)
    return jax.nn.gelu(x + apart @ head.compares) @ head.gives + head.bias


def encode_reply(tokenizer: Tokenizer, context: str, reply: str, most: int) -> list[int]:
    """Tokenises a reply in its context, and keeps the end of a text that is too long."""
    messages = [{"role": "user", "content": context}, {"role": "assistant", "content": reply}]
    return encode_conversation(tokenizer, messages)[0][-most:]


def save_scorer(path: Path, head: Head, kind: str, model: str, max_tokens: int) -> None:
    """`model` is an id, or a folder, which may be relative to the file."""
    about = {"format": FORMAT, "kind": kind, "model": model, "max_tokens": max_tokens}
    save_arrays(path, head._asdict(), {"jaxmem": json.dumps(about)})


@dataclass(frozen=True)
class Scorer:
    """A trained scorer: a decoder and its head."""

    model: Decoder
    tokenizer: Tokenizer
    head: Head
    max_tokens: int

    def __call__(self, replies: Sequence[tuple[str, str]]) -> np.ndarray:
        """Logits for (context, reply) pairs that are one list. Equal pairs get equal scores."""
        ids = [encode_reply(self.tokenizer, *pair, self.max_tokens) for pair in replies]
        texts = Tokens.batch(ids, bucket(max(map(len, ids)), min(self.max_tokens, 256)))
        scores = np.asarray(score_list(self.model, self.head, texts))
        return scores[list(map(ids.index, ids))]


def load_scorer(path: str | Path, kind: str) -> Scorer:
    """`kind` is the objective that must have trained it: `ranker` or `rubric`."""
    path = Path(path).expanduser()
    try:
        arrays, metadata = load_arrays(path)
        about = json.loads(metadata["jaxmem"])
        version, trained_as = about["format"], about["kind"]
    except (InputError, KeyError) as error:
        raise InputError(f"{path} is not the scorer.safetensors of a {kind} run.") from error
    require(version == FORMAT, f"{path} needs a newer jaxmem.")
    require(trained_as == kind, f"{path} is a {trained_as}, and not a {kind}.")
    head = Head(*(jnp.asarray(arrays[name]) for name in Head._fields))
    model = beside if (beside := path.parent / about["model"]).is_dir() else about["model"]
    return Scorer(load_model(model), load_tokenizer(model), head, about["max_tokens"])
