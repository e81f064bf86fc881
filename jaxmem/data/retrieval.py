"""BM25 over the terms of lines of text."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, reduce
from types import ModuleType
from typing import Protocol

import numpy as np

from jaxmem.data.related import in_meaning, in_spelling
from jaxmem.data.terms import query_terms, terms


@cache
def _bm25s() -> ModuleType:
    """Importing it starts JAX's devices, and after that no other process could be joined."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets its own to DEBUG
    return bm25s


class Ranker(Protocol):
    """A search index over lines of text."""

    def search(self, query: str, hits: int) -> list[str]:
        """The best documents, best first."""


class Index:
    """A BM25 index."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._documents = list(dict.fromkeys(documents))
        found = [terms(document) for document in self._documents]
        self._terms, self._bm25 = sorted({term for some in found for term in some}), _bm25s().BM25()
        if self._terms:
            self._bm25.index(found, show_progress=False)

    def _nearest(self, term: str) -> np.ndarray:
        """Each document's score for the term or, if that is more, for one that is related."""
        weights = in_spelling(term, self._terms)
        for other, weight in (in_meaning(term) | {term: 1.0}).items():
            weights[other] = max(weight, weights.get(other, 0.0))
        held = (other for other in weights if other in self._bm25.vocab_dict)
        scores = (weights[other] * self._bm25.get_scores([other]) for other in held)
        return reduce(np.maximum, scores, np.zeros(len(self._documents)))

    def scores(self, query: str, *, related: bool = False) -> dict[str, float]:
        """Of the documents that share a word with the query or, if asked, have a related one."""
        if not (self._terms and (wanted := query_terms(query))):
            return {}
        each = map(self._nearest, wanted) if related else [self._bm25.get_scores(wanted)]
        scores = reduce(np.add, each)
        return {self._documents[n]: float(scores[n]) for n in np.flatnonzero(scores > 0)}

    def search(self, query: str, hits: int) -> list[str]:
        """The best of those, best first. Ties go to the later."""
        scores = self.scores(query)
        return sorted(scores, key=scores.__getitem__)[::-1][:hits]


def scores_of(ranker: Ranker, query: str, documents: Sequence[str], related: bool) -> np.ndarray:
    """0 for no match. A ranker that gives an order alone scores by reciprocal rank."""
    if isinstance(ranker, Index):
        found = ranker.scores(query, related=related)
    else:
        found = {x: 1 / rank for rank, x in enumerate(ranker.search(query, len(documents)), 1)}
    return np.array([found.get(document, 0.0) for document in documents])


class Linked:
    """Documents with keywords, each linked to the one that its keywords find best (after A-MEM)."""

    def __init__(
        self, keywords: Mapping[str, str], index: Callable[[Sequence[str]], Ranker]
    ) -> None:
        self._keywords = keywords
        self._documents = {f"{document} {words}": document for document, words in keywords.items()}
        self._index = index(list(self._documents))

    def _find(self, query: str, hits: int) -> list[str]:
        return [self._documents[hit] for hit in self._index.search(query, hits)]

    def search(self, query: str, hits: int) -> list[str]:
        """The hits, then their links."""
        found = self._find(query, hits)
        for hit in list(found):
            found += [link for link in self._find(self._keywords[hit], 2) if link != hit][:1]
        return list(dict.fromkeys(found))
