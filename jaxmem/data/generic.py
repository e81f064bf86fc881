"""The ordinary text that a write rule is calibrated on."""

from itertools import zip_longest
from typing import NamedTuple

from jaxmem.data.bundled import calibration_pairs, general_knowledge, reworded_questions, rewordings
from jaxmem.data.recall import training_wordings

_TRIVIA_RUN = 3  # about as many tokens as one question in all its wordings


class GenericPair(NamedTuple):
    """A calibration pair, with the group of its rewordings."""

    question: str
    answer: str
    group: int
    """The same for all wordings of a question."""


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def generic_pairs() -> list[GenericPair]:
    """Trivia and reworded questions in turn, so that however few are used, they are a mixture."""
    # Calibration protects its own questions best, so those that measure damage stay out.
    general = [*general_knowledge(held_out=False), *general_knowledge(held_out=True)]
    controls = {_letters(question) for question, _ in general}
    trivia = [([q], a) for q, a in calibration_pairs() if _letters(q) not in controls]
    runs = [trivia[first::_TRIVIA_RUN] for first in range(_TRIVIA_RUN)]
    rounds = zip_longest(rewordings(), training_wordings(), *runs)
    groups = [group for round_ in rounds for group in round_ if group is not None]
    # These have no answers, so they come last, where only a calibration of questions reaches.
    groups += [(wordings, "unknown") for wordings in reworded_questions()]
    return [
        GenericPair(question, answer, number)
        for number, (wordings, answer) in enumerate(groups)
        for question in wordings
    ]
