"""An LLM judge of predictions: a local checkpoint, or a model on a server."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
from jaxtyping import Array

from jaxmem.batching import bucket, take
from jaxmem.data import longmemeval
from jaxmem.data.endpoint import CutOffError, Endpoint, EndpointError, without_thinking
from jaxmem.data.episodes import Question
from jaxmem.data.files import digest, read_json, write_text
from jaxmem.errors import InputError, require
from jaxmem.evaluation import prompts
from jaxmem.models.checkpoint import load_config, load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.forward import forward
from jaxmem.models.template import Prompt, compile_prompt
from jaxmem.models.tokenizer import load_tokenizer
from jaxmem.tokens import Tokens, join

Checks = Callable[[str, Question], Sequence[str]]
Verdict = Callable[[str], bool]
"""Answers a question with yes or no, or raises `EndpointError`."""

_GIVE_UP = 10  # failures in a row
# A yes or no that stands alone: as the first word, as the last sentence, or behind a label.
_VERDICTS = (
    re.compile(r"\A\W*(yes|no)(?=\s*(?:[^\w\s]|$))", re.MULTILINE),
    re.compile(r"[:.!\n]\W*(yes|no)\W*\Z"),
    re.compile(r"\b(?:answer|verdict)(?: is)?\W+(yes|no)(?=\s*(?:[^\w\s]|$))", re.MULTILINE),
)


def _filled(prompt: str, prediction: str, question: Question) -> str:
    gold = " or ".join((question.answer, *question.aliases))
    return prompt.format(question=question.text, gold=gold, prediction=prediction)


def answer_checks(prediction: str, question: Question) -> list[str]:
    prompt = prompts.JUDGE_ANSWER if question.answer else prompts.JUDGE_ABSTENTION
    return [_filled(prompt, prediction, question)]


def longmemeval_checks(prediction: str, question: Question) -> list[str]:
    by_category = {
        longmemeval.PREFERENCE: prompts.JUDGE_PREFERENCE,
        longmemeval.TEMPORAL: prompts.JUDGE_TIME,
        longmemeval.UPDATE: prompts.JUDGE_UPDATE,
    }
    prompt = by_category.get(question.category, prompts.JUDGE_ANSWER)
    abstains = longmemeval.ABSTENTION in question.groups
    return [_filled(prompts.JUDGE_ABSTENTION if abstains else prompt, prediction, question)]


def rubric_checks(prediction: str, question: Question) -> list[str]:
    """One check for each rubric, because a verdict of one word is seldom cut off."""
    return [prompts.JUDGE_RUBRIC.format(prediction=prediction, gold=r) for r in question.rubrics]


def _remote_verdict(endpoint: Endpoint, text: str) -> bool:
    reply = endpoint.complete(text)
    said = without_thinking(reply).strip().lower()
    found = {word for pattern in _VERDICTS for word in pattern.findall(said)}
    if len(found) == 1:
        return "yes" in found
    raise EndpointError(f"The judge said neither yes nor no, but {reply[:80]!r}.")


@jax.jit
def _next_logits(model: Decoder, tokens: Tokens) -> Array:
    hidden = forward(model, take(tokens.pack(), None), {}).hidden
    return model.unembed(hidden[0, tokens.length - 1])


def _local_verdict(name: str) -> Verdict:
    """Compares the probabilities of yes and no, so there is no reply to parse."""
    model, tokenizer = load_model(name), load_tokenizer(name)
    template = compile_prompt(Prompt("", (), "{text}"), tokenizer, ["text"])
    words = (("yes", "Yes"), ("no", "No"))
    yes, no = (jax.numpy.array([tokenizer.encode(w)[0] for w in forms]) for forms in words)

    def verdict(text: str) -> bool:
        ids = template.encode(tokenizer, "text", text)
        if len(ids) > model.config.max_positions:
            raise EndpointError(f"{len(ids)} tokens are more than the judge can read.")
        shown = template.fill(text=Tokens.of(ids, bucket(len(ids), 128)))
        logits = _next_logits(model, join(template.head, shown))
        return bool(jax.nn.logsumexp(logits[yes]) > jax.nn.logsumexp(logits[no]))

    return verdict


def require_usable(endpoint: Endpoint, role: str = "judge") -> None:
    """Tests the model, so that a wrong name or key fails before hours of reading."""
    if endpoint.url:
        try:
            with suppress(CutOffError):
                endpoint.complete("Reply with yes.")
        except EndpointError as error:
            raise InputError(f"The {role} cannot be used. {error}") from error
    elif endpoint.model:
        load_config(endpoint.model)


@dataclass
class Judge:
    """Judges predictions, and caches the verdicts in `folder`."""

    endpoint: Endpoint
    folder: Path
    _verdict: Verdict | None = None
    _failures: int = 0

    def __call__(self, checks: Sequence[str]) -> float | None:
        """1 if every verdict is yes, and None if the judge failed."""
        require(bool(checks), "The benchmark has nothing to ask a judge about a question.")
        try:
            right, self._failures = all(map(self._ask, checks)), 0
            return float(right)
        except EndpointError as error:
            self._failures += 1
            if self._failures in (1, _GIVE_UP):
                stop = " It has failed too often, and is not asked again." * (self._failures > 1)
                logging.getLogger(__name__).warning("%s%s", error, stop)
            return None

    def _ask(self, text: str) -> bool:
        endpoint = self.endpoint
        path = self.folder / digest(endpoint.url, endpoint.model, text)
        with suppress(InputError):
            return bool(read_json(path))
        if self._failures >= _GIVE_UP:
            raise EndpointError
        if self._verdict is None:
            remote = partial(_remote_verdict, endpoint)
            self._verdict = remote if endpoint.url else _local_verdict(endpoint.model)
        verdict = self._verdict(text)
        write_text(path, str(int(verdict)))
        return verdict
