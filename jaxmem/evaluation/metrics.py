"""Scores of one prediction, from 0 to 1."""

import operator
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from jaxmem.data.episodes import Question
from jaxmem.data.locomo import ADVERSARIAL
from jaxmem.data.terms import stem

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PUNCTUATION_AS_SPACE = str.maketrans(string.punctuation, " " * len(string.punctuation))
_MULTI_HOP, _OPEN_DOMAIN = 1, 3


def _plain(text: str) -> str:
    return text.lower().translate(_NO_PUNCTUATION)


def token_f1(predicted: Sequence[str], gold: Sequence[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold)) if shared else 0.0


def exact_match(prediction: str, question: Question) -> float:
    """TMEM's: equal after lower-casing and removing punctuation."""
    return float(_plain(prediction).split() == _plain(question.answer).split() != [])


def _squad_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", _plain(text)).split()


def _golds(question: Question) -> list[list[str]]:
    return [_squad_words(gold) for gold in (question.answer, *question.aliases)]


def squad_f1(prediction: str, question: Question) -> float:
    """SQuAD's official score: against the best answer, without case, punctuation or articles."""
    return max(token_f1(_squad_words(prediction), gold) for gold in _golds(question))


def squad_exact_match(prediction: str, question: Question) -> float:
    return float(_squad_words(prediction) in _golds(question))


def contains(prediction: str, question: Question) -> float:
    """An answer's words are in the prediction, in a row. Unlike F1, it does not pay to be brief."""
    said = f" {' '.join(_squad_words(prediction))} "
    return float(any(gold and f" {' '.join(gold)} " in said for gold in _golds(question)))


def locomo_f1(prediction: str, question: Question) -> float:
    """LoCoMo's official score, which depends on the category."""

    def stems(text: str) -> list[str]:
        return [stem(word) for word in re.sub(r"\b(a|an|the|and)\b", " ", _plain(text)).split()]

    def f1(predicted: str, gold: str) -> float:
        return token_f1(stems(predicted), stems(gold))

    if question.category == ADVERSARIAL:
        said = prediction.lower()
        return float("not mentioned" in said or "no information available" in said)
    if question.category == _MULTI_HOP:
        parts = question.answer.split(",")
        return sum(max(f1(p, gold) for p in prediction.split(",")) for gold in parts) / len(parts)
    if question.category == _OPEN_DOMAIN:
        return f1(prediction, question.answer.partition(";")[0])
    return f1(prediction, question.answer)


def tmem_f1(prediction: str, question: Question) -> float:
    """TMEM's: token F1 after lower-casing and removing punctuation."""
    return token_f1(_plain(prediction).split(), _plain(question.answer).split())


def _by_position(
    score: Callable[[list[str], list[str]], float], prediction: str, question: Question
) -> float:
    """MEM1's: the mean over answers that semicolons separate. A wrong count scores 0."""
    predicted, gold = (
        [part.lower().translate(_PUNCTUATION_AS_SPACE).split() for part in text.split(";")]
        for text in (prediction, question.answer)
    )
    return sum(map(score, predicted, gold)) / len(gold) if len(predicted) == len(gold) else 0.0


search_f1 = partial(_by_position, lambda words, gold: token_f1([*{*words}], [*{*gold}]))
search_exact_match = partial(_by_position, operator.eq)
