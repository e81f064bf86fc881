"""Running sums of rank and norm over windows of text, and each head's summary."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

Measured = Float[np.ndarray, "2 times heads"]
"""Effective ranks, and nuclear norms. Both are NaN at a time that the text did not reach."""


def _directions(measured: np.ndarray) -> np.ndarray:
    """Unit vectors over heads. The product of two is Spearman's correlation of the ranks, and the
    cosine of the norms. The first is NaN where all heads have one rank."""
    ranks = measured[0]
    places = np.sign(ranks[..., None] - ranks[..., None, :]).sum(-1)  # centred, with ties averaged
    both = np.stack([places, measured[1]])
    return _ratio(both, np.linalg.norm(both, axis=-1, keepdims=True))


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def _counted(x: np.ndarray) -> np.ndarray:
    """A sum and a count, both of which leave out NaN."""
    return np.stack([np.nan_to_num(x), ~np.isnan(x)])


class SpectrumSums(NamedTuple):
    """Running sums of fixed size. All but `last` have a first axis of a sum and a count."""

    total: Float[np.ndarray, "2 2 times heads"]
    of_file: Float[np.ndarray, "2 2 times heads"]
    """Of the file that is being read."""
    file_directions: Float[np.ndarray, "2 2 times heads"]
    """Of the means of the files before it."""
    over_time: Float[np.ndarray, "2 2 times times"]
    across_windows: Float[np.ndarray, "2 2 times"]
    last: Measured

    @classmethod
    def empty(cls, times: int, heads: int) -> "SpectrumSums":
        shapes = [(2, 2, times, heads)] * 3 + [(2, 2, times, times), (2, 2, times)]
        return cls._make([*map(np.zeros, shapes), np.full((2, times, heads), np.nan)])

    def add(self, window: Measured) -> "SpectrumSums":
        now, before = _directions(window), _directions(self.last)
        return self._replace(
            total=self.total + _counted(window),
            of_file=self.of_file + _counted(window),
            over_time=self.over_time + _counted(now @ now.mT),
            across_windows=self.across_windows + _counted((now * before).sum(-1)),
            last=window,
        )

    def close_file(self) -> "SpectrumSums":
        return self._replace(
            of_file=np.zeros_like(self.of_file),
            file_directions=self.file_directions + _counted(_directions(_ratio(*self.of_file))),
            last=np.full_like(self.last, np.nan),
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


def summarise(
    tally: SpectrumSums, times: list[int], heads: list[tuple[int, int]]
) -> dict[str, Any]:
    """For the times that some window reached. `heads` gives each one's layer and number."""
    reached = int(np.count_nonzero(counts := tally.total[1, 0, :, 0]))
    ranks, norms = _ratio(*tally.total)[:, :reached]
    cut, explained = strata(ranks[-1])

    # For n unit vectors, the products of all n (n − 1) pairs add up to |their sum|² − n.
    summed, files = tally.file_directions[0], tally.file_directions[1, ..., 0]
    across_files = np.stack([(summed**2).sum(-1) - files, files * (files - 1)])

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
