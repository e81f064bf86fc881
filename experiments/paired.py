"""The interval that the experiments with a few seeds report."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def with_interval(differences: ArrayLike, digits: int = 1) -> str:
    """The mean, and its 95% interval by Student's t."""
    x = np.asarray(differences, float)
    half = stats.t.ppf(0.975, len(x) - 1) * stats.sem(x)
    return "{:+.{n}f} ({:+.{n}f} to {:+.{n}f})".format(
        *x.mean() + half * np.array([0, -1, 1]), n=digits
    )
