"""Ranks lines of evidence by a sum of standardised scores.

    z(words + ½ words of the line before) + 2 z(Δ) + 3 [the question names the speaker]

The line before counts where this one answers or amends it, and so may lack its words. A later
correction often lacks them too, so each line after the best gains ¼ z(words shared with that one).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmem.data.retrieval import Ranker, scores_of
from jaxmem.data.terms import query_terms, terms

BEFORE, DELTA, SPEAKER, FEEDBACK = 0.5, 2.0, 3.0, 0.25
NEAR = 0.75  # the score from Δ, as a share of θ, at which a line that shares no word may be shown
_FOLLOW_UPS = 2  # lines that may be shown for their likeness to the best alone


class Candidate(NamedTuple):
    """A line, with all that it can be found by."""

    text: str
    """Its words, and those of its pairs."""
    body: str = ""
    """Its own words, without its time and speaker, to find later lines by."""
    notes: Sequence[int] = ()
    """The numbers of those pairs."""
    speaker: str = ""
    follows: int | None = None
    """The number of the line that it answers or amends."""


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean()) / (x.std() or 1)


def _descending(scores: np.ndarray) -> list[int]:
    """Ties go to the later."""
    return np.argsort(scores, kind="stable")[::-1].tolist()


class Ranking:
    """Orders a fixed list of candidates, which come oldest first, for any question."""

    def __init__(
        self, candidates: Sequence[Candidate], index: Callable[[Sequence[str]], Ranker]
    ) -> None:
        self._texts = [candidate.text for candidate in candidates]
        self._bodies = [candidate.body for candidate in candidates]
        self._index = index(self._texts)
        self._follows = np.array([-1 if c.follows is None else c.follows for c in candidates], int)
        owned = [(row, note) for row, c in enumerate(candidates) for note in c.notes]
        self._rows, self._notes = np.array(owned, int).reshape(-1, 2).T
        self._names, self._speakers = np.unique(
            [c.speaker for c in candidates], return_inverse=True
        )

    def __call__(self, question: str, of_notes: np.ndarray | None = None) -> list[int]:
        """The numbers of those that match at all, the best first."""
        if not self._texts:
            return []
        own = scores_of(self._index, question, self._texts, related=True)
        words, delta = own + BEFORE * np.append(own, 0)[self._follows], np.zeros(len(own))
        if of_notes is not None:
            np.maximum.at(delta, self._rows, of_notes[self._notes])
        matches = (words > 0) | (delta >= NEAR)
        if of_notes is not None and len(of_notes):  # a line with no pair is not known to be far
            delta = np.where(np.isin(np.arange(len(own)), self._rows), delta, np.median(of_notes))
        asked = set(query_terms(question))
        named = np.array([bool(name) and asked.issuperset(terms(name)) for name in self._names])
        total = (
            _standardised(words) + DELTA * _standardised(delta) + SPEAKER * named[self._speakers]
        )
        if not matches.any():
            return []
        if body := self._bodies[best := _descending(np.where(matches, total, -np.inf))[0]]:
            later = scores_of(self._index, body, self._texts, related=False)
            later[: best + 1] = 0
            matches[[n for n in _descending(later)[:_FOLLOW_UPS] if later[n]]] = True
            total += FEEDBACK * _standardised(later)
        return [best, *(n for n in _descending(total) if matches[n] and n != best)]
