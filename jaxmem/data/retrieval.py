"""BM25 over stemmed words."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from types import ModuleType
from typing import Protocol

import numpy as np
from nltk.stem import PorterStemmer

stem = lru_cache(maxsize=100_000)(PorterStemmer().stem)


@cache
def _bm25s() -> ModuleType:
    """Importing it starts JAX's devices, and after that no other process could be joined."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets its own to DEBUG
    return bm25s


@cache
def _stopwords() -> frozenset[str]:
    return frozenset(_bm25s().stopwords.STOPWORDS_EN_PLUS)


def _terms(text: str) -> list[str]:
    return [stem(word) for word in re.findall(r"\w+", text.lower()) if word not in _stopwords()]


class Ranker(Protocol):
    """A search index over lines of text."""

    def search(self, query: str, hits: int) -> list[str]:
        """The best documents, best first."""


class Index:
    """A BM25 index."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._documents = list(dict.fromkeys(documents))
        self._bm25 = None
        terms = [_terms(document) for document in self._documents]
        if any(terms):
            self._bm25 = _bm25s().BM25()
            self._bm25.index(terms, show_progress=False)

    def search(self, query: str, hits: int) -> list[str]:
        """The best documents that share a word with the query, best first; ties go to the later."""
        terms = _terms(query)
        if self._bm25 is None or not terms:
            return []
        scores = self._bm25.get_scores(terms)
        best = np.argsort(scores, kind="stable")[::-1][:hits]
        return [self._documents[index] for index in best if scores[index] > 0]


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
