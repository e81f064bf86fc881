"""Running sums over windows of text, and what they say of each head."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.stats import rankdata

Measured = Float[np.ndarray, "2 times heads"]
"""Effective ranks, and nuclear norms. Both are NaN at a time that the text did not reach."""


def agreement(first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, "2 *pairs"]:
    """Over heads: Spearman's correlation of the ranks, and the cosine of the norms.

    The first is NaN where all heads have one rank.
    """

    def directions(measured: np.ndarray) -> np.ndarray:
        places = rankdata(measured[0], axis=-1)
        both = np.stack([places - places.mean(-1, keepdims=True), measured[1]])
        return _ratio(both, np.linalg.norm(both, axis=-1, keepdims=True))

    return (directions(first) * directions(second)).sum(-1)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def _counted(x: np.ndarray) -> np.ndarray:
    """A sum and a count, both of which leave out NaN."""
    return np.stack([np.nan_to_num(x), ~np.isnan(x)])


class Tally(NamedTuple):
    """All but `last` have a first axis of a sum and a count."""

    by_file: Float[np.ndarray, "2 files 2 times heads"]
    over_time: Float[np.ndarray, "2 2 times times"]
    across_windows: Float[np.ndarray, "2 2 times"]
    last: Measured

    @classmethod
    def empty(cls, files: int, times: int, heads: int) -> "Tally":
        shapes = (2, files, 2, times, heads), (2, 2, times, times), (2, 2, times)
        return cls._make([*map(np.zeros, shapes), np.full((2, times, heads), np.nan)])

    def add(self, file: int, window: Measured) -> "Tally":
        by_file = self.by_file.copy()
        by_file[:, file] += _counted(window)
        return Tally(
            by_file,
            self.over_time + _counted(agreement(window[:, :, None], window[:, None])),
            self.across_windows + _counted(agreement(window, self.last)),
            np.where(np.isnan(window), self.last, window),
        )


def strata(ranks: Float[np.ndarray, "heads"]) -> tuple[float, float]:
    """The cut into two groups that explains most of the ranks' variance, and that share.

    There is such a cut even if there are no strata: evenly spread ranks give a share of 0.75.
    """
    levels = np.unique(ranks)

    def explained(cut: float) -> float:
        low, high = ranks[ranks <= cut], ranks[ranks > cut]
        return (
            len(low) * len(high) * (high.mean() - low.mean()) ** 2 / len(ranks) ** 2 / ranks.var()
        )

    cuts = ((cut, explained(cut)) for cut in (levels[1:] + levels[:-1]) / 2)
    return max(cuts, key=lambda pair: pair[1], default=(np.nan, np.nan))


def as_json(x: Any) -> Any:
    """With None for NaN."""
    return np.where(np.isnan(x), np.array(None), np.round(x, 6)).tolist()


def summarise(tally: Tally, times: list[int], heads: list[tuple[int, int]]) -> dict[str, Any]:
    """For the times that some window reached. `heads` gives each one's layer and number."""
    totals = tally.by_file.sum(1)
    reached = int(np.count_nonzero(counts := totals[1, 0, :, 0]))
    ranks, norms = _ratio(*totals)[:, :reached]
    cut, explained = strata(ranks[-1])

    files = _ratio(*tally.by_file)
    across_files = np.zeros_like(tally.across_windows)
    for number, file in enumerate(files[1:], 1):
        across_files += _counted(agreement(file[:, None], files[:number].swapaxes(0, 1))).sum(2)

    def named(sums: np.ndarray) -> dict[str, Any]:
        means = _ratio(*sums)[:, *[slice(reached)] * (sums.ndim - 2)]
        return dict(zip(("rank_spearman", "norm_cosine"), as_json(means), strict=True))

    return {
        "times": times[:reached],
        "windows": counts[:reached].astype(int).tolist(),
        "heads": [
            {
                "layer": layer,
                "head": head,
                "rank": as_json(ranks[:, n]),
                "nuclear_norm": norms[:, n].tolist(),
                "stratum": None if np.isnan(cut) else "high" if ranks[-1, n] > cut else "low",
            }
            for n, (layer, head) in enumerate(heads)
        ],
        "strata": {"cut": as_json(cut), "variance_explained": as_json(explained)},
        "consistency": {
            "over_time": named(tally.over_time),
            "across_windows": named(tally.across_windows),
            "across_files": named(across_files),
        },
    }
