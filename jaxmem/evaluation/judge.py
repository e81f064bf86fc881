"""An LLM judge of predictions: a local checkpoint, or a model on a server."""

import logging
import math
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jaxmem.data import bundled, longmemeval
from jaxmem.data.endpoint import CutOffError, Endpoint, EndpointError, without_thinking
from jaxmem.data.episodes import Question
from jaxmem.data.files import digest, read_json, write_text
from jaxmem.data.progress import Report, silent
from jaxmem.errors import InputError, require
from jaxmem.evaluation import prompts
from jaxmem.evaluation.local_judge import LocalJudge
from jaxmem.evaluation.settings import JudgeSettings
from jaxmem.models.checkpoint import load_config

Checks = Callable[[str, Question], Sequence[str]]
Verdict = Callable[[str], bool]
"""Answers a question with yes or no, or raises `EndpointError`."""
Cases = Callable[[], Sequence[tuple[str, bool]]]
"""Gives questions for a judge, each with its right verdict. Half are yes."""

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


def answer_cases() -> list[tuple[str, bool]]:
    return [
        (answer_checks(x["response"], Question("", x["question"], x["reference"]))[0], x["good"])
        for x in bundled.judge_checks("answer")
    ]


def rubric_cases() -> list[tuple[str, bool]]:
    return [
        (prompts.JUDGE_RUBRIC.format(prediction=x["response"], gold=x["requirement"]), x["good"])
        for x in bundled.judge_checks("rubric")
    ]


def _remote_verdict(endpoint: Endpoint, text: str) -> bool:
    reply = endpoint.complete(text)
    said = without_thinking(reply).strip().lower()
    found = {word for pattern in _VERDICTS for word in pattern.findall(said)}
    if len(found) == 1:
        return "yes" in found
    raise EndpointError(f"The judge said neither yes nor no, but {reply[:80]!r}.")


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
            self._verdict = remote if endpoint.url else LocalJudge(endpoint.model)
        verdict = self._verdict(text)
        write_text(path, str(int(verdict)))
        return verdict


def check_judge(settings: JudgeSettings, cases: Cases, report: Report = silent) -> float | None:
    """The percentage of clear cases that the judge gets right, or None if it is not checked.

    Raises:
        InputError: if that is too low for its scores to mean anything.
    """
    require_usable(settings)
    if not (settings.model and settings.least_agreement):
        return None
    (texts, labels), verdicts = zip(*cases(), strict=True), []
    with tempfile.TemporaryDirectory() as folder:  # nothing is kept: a server's model may change
        judge = Judge(settings, Path(folder))
        for number, text in enumerate(texts):
            report("checking the judge", number, len(texts))
            verdicts.append(judge([text]))
    agreed = [verdict for verdict, good in zip(verdicts, labels, strict=True) if verdict == good]
    needed = math.ceil(round(settings.least_agreement * len(labels), 6))
    require(
        len(agreed) + verdicts.count(None) >= needed,
        f"The judge {settings.model} cannot tell good from bad. It is right on {agreed.count(1)} "
        f"of {labels.count(True)} clearly good cases and {agreed.count(0)} of "
        f"{labels.count(False)} clearly bad ones, and needs {needed}. Name a stronger judge.model.",
    )
    require(
        len(agreed) >= needed,
        f"The judge {settings.model} gave too few verdicts to be checked: the warning says why.",
    )
    return 100 * len(agreed) / len(labels)
