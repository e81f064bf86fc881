"""Words that may stand for a query's own, such as "children" for "kids", each with a weight."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import numpy as np

from jaxmem.data.arrays import load_arrays
from jaxmem.data.bundled import RELATED_WORDS

_COSINES, _WEIGHTS = (0.1, 0.5), (0.0, 0.7)  # a weight rises evenly between these cosines
_PREFIX_WEIGHT, _SHORTEST_PREFIX = 0.5, 4


@cache
def _table() -> tuple[list[str], dict[str, int], dict[str, np.ndarray]]:
    arrays, metadata = load_arrays(RELATED_WORDS)
    stems = json.loads(metadata["stems"])
    return stems, {stem: number for number, stem in enumerate(stems)}, arrays


def in_meaning(term: str) -> dict[str, float]:
    stems, numbers, arrays = _table()
    if (row := numbers.get(term)) is None:
        return {}
    weights = np.interp(arrays["percent"][row] / 100, _COSINES, _WEIGHTS)
    return dict(zip((stems[n] for n in arrays["nearest"][row]), weights.tolist(), strict=True))


def in_spelling(term: str, ordered: Sequence[str]) -> dict[str, float]:
    """Its own beginnings, and the sorted terms that begin with it: "ortho" and "orthodontist"."""
    if len(term) < _SHORTEST_PREFIX or not term.isalpha():
        return {}
    longer = ordered[bisect_left(ordered, term) : bisect_left(ordered, term + "\U0010ffff")]
    shorter = (term[:end] for end in range(_SHORTEST_PREFIX, len(term)))
    return dict.fromkeys([*shorter, *longer], _PREFIX_WEIGHT)
