"""Generates a simulator's turn: with a local model constrained to a form, or on a server."""

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import jax
import optax
from jaxtyping import Array

from jaxmem.batching import bucket, take
from jaxmem.data.endpoint import without_thinking
from jaxmem.errors import require
from jaxmem.models.checkpoint import load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.forward import logits
from jaxmem.models.template import Prompt, compile_prompt, encode_conversation
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.sampling.decode import generate
from jaxmem.sampling.form import Form, Lines, Option, make_form
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens, join
from jaxmem.users.settings import User

Speaker = Callable[[str, Lines, int], str]
"""From a prompt, the form that its reply should have, and a seed, to the reply."""


@jax.jit
def _mean_log_probability(model: Decoder, tokens: Tokens, targets: Array) -> Array:
    scores = logits(model, take(tokens, None))[0, :-1]
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, tokens.ids[1:])
    return -losses.mean(where=targets[1:])


class LocalSpeaker:
    """A local model, which is loaded at its first turn."""

    def __init__(self, name: str, sampler: Sampler, dtype: str) -> None:
        self._name, self._sampler, self._dtype = name, sampler, dtype
        self._form = cache(self._make_form)

    @cached_property
    def _loaded(self) -> tuple[Decoder, Tokenizer]:
        return load_model(self._name, self._dtype), load_tokenizer(self._name)

    def _make_form(self, lines: Lines) -> Form:
        model, tokenizer = self._loaded
        return make_form(lines, tokenizer, model.config.vocab_size)

    def __call__(self, text: str, lines: Lines, seed: int) -> str:
        (model, tokenizer), form = self._loaded, self._form(tuple(map(tuple, lines)))
        template = compile_prompt(Prompt("", (), "{text}"), tokenizer, ["text"])
        ids = template.encode(tokenizer, "text", text)
        self._require_room(len(ids))
        shown = template.fill(text=Tokens.of(ids, bucket(len(ids), 512)))
        generation = generate(
            model,
            take(join(template.head, shown), None),
            jax.random.key(seed),
            max_tokens=form.longest,
            constraint=form,
            sampler=self._sampler,
        )
        return tokenizer.decode(generation.tokens.to_lists()[0]).strip()

    def log_likelihood(self, text: str, reply: str) -> float:
        """Of `reply` after the prompt `text`, for each token."""
        model, tokenizer = self._loaded
        chat = [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        ids, targets = encode_conversation(tokenizer, chat)
        self._require_room(len(ids))
        tokens, learned = (Tokens.of(x, bucket(len(ids), 192)) for x in (ids, targets))
        return float(_mean_log_probability(model, tokens, learned.ids > 0))

    def _require_room(self, tokens: int) -> None:
        limit = self._loaded[0].config.max_positions
        require(tokens <= limit, f"{tokens} tokens are more than {self._name} can read.")


def _layout(lines: Lines) -> str:
    def shown(options: Sequence[Option]) -> str:
        ends = options if len(options) < 3 else (options[0], options[-1])
        words = (option.words + " ..." * bool(option.text) for option in ends)
        return (" | " if ends is options else " up to ").join(words)

    return "\nLay it out like this:\n" + "\n".join(map(shown, lines)) if len(lines) > 1 else ""


def make_speaker(user: User, dtype: str = "auto") -> Speaker:
    """A server cannot be held to a form, so it is shown one. A small model would copy that."""

    def remote(text: str, lines: Lines, seed: int) -> str:
        text += _layout(lines)
        reply = user.complete(text, user.temperature)
        return without_thinking(reply).strip()

    return remote if user.url else LocalSpeaker(user.model, Sampler(user.temperature), dtype)


def read_fields(reply: str, *names: str) -> dict[str, str]:
    """The lines of a form, in any case, numbered or not, and with any Markdown.

    A value is one line. What follows it may be an aside that is not meant to be heard.
    """
    label = rf"^(?:[^\w\n]|[\d_])*(?:private )?({'|'.join(names)})(?: change)?[*_ ]*[:：][*_]*"
    _, *parts = re.split(label, reply.replace("```", ""), flags=re.IGNORECASE | re.MULTILINE)
    values = (" ".join(text.strip().partition("\n")[0].split()) for text in parts[1::2])
    # If the model goes on to invent later turns, the first is its own.
    return dict(reversed(list(zip(map(str.lower, parts[::2]), values, strict=True))))
