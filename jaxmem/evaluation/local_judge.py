"""A checkpoint as a judge. It compares the probabilities of yes and no, so no reply is parsed."""

from itertools import takewhile
from operator import eq

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmem.batching import bucket, take
from jaxmem.data.endpoint import EndpointError
from jaxmem.models.checkpoint import load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.forward import Cache, empty_cache, forward
from jaxmem.models.template import encode_conversation
from jaxmem.models.tokenizer import load_tokenizer
from jaxmem.tokens import Tokens


@jax.jit
def _read_from(
    model: Decoder, cache: Cache, start: int, tokens: Tokens
) -> tuple[Cache, Float[Array, "vocab"]]:
    """Replaces all that the cache holds from slot `start`, and gives the next token's logits."""
    cache = cache._replace(mask=cache.mask & (jnp.arange(cache.mask.shape[1]) < start))
    after = forward(model, take(tokens, None), {}, cache=cache, start=start)
    return after.cache, model.unembed(after.hidden[0, tokens.length - 1])


class LocalJudge:
    """Questions on one response start alike, so it keeps the last question's KV cache."""

    def __init__(self, name: str) -> None:
        self._model, self._tokenizer = load_model(name), load_tokenizer(name)
        words = (("yes", "Yes"), ("no", "No"))
        self._words = jnp.array([[self._tokenizer.encode(w)[0] for w in x] for x in words])
        self._last: list[int] = []
        self._cache = empty_cache(self._model.runs, 1, 0, None)

    def log_odds(self, text: str) -> float:
        """log p(yes) − log p(no)"""
        model, message = self._model, {"role": "user", "content": text}
        ids, _ = encode_conversation(self._tokenizer, [message], reply=True)
        if len(ids) > model.config.max_positions:
            raise EndpointError(f"{len(ids)} tokens are more than the judge can read.")
        start = sum(takewhile(bool, map(eq, self._last, ids[:-1])))
        fits = start + bucket(len(ids) - start, 32) <= self._cache.mask.shape[1]
        if not fits or model.config.delta_net:  # a recurrent state cannot go back
            start, self._cache = 0, empty_cache(model.runs, 1, bucket(len(ids), 512), None)
        rest = Tokens.of(ids[start:], bucket(len(ids) - start, 32))
        (self._cache, logits), self._last = _read_from(model, self._cache, start, rest), ids
        yes, no = jax.nn.logsumexp(logits[self._words], 1)
        return float(yes - no)

    def __call__(self, text: str) -> bool:
        return self.log_odds(text) > 0
