"""95% intervals by Student's t. Over a few seeds, a bootstrap's would be far too narrow."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from heedful.runs.findings import Interval


def of_mean(samples: ArrayLike) -> Interval:
    """Give the 95% interval of the samples' mean, or None if there are fewer than two."""
    values = np.asarray(samples, float)
    if len(values) < 2:
        return None
    return _around(values.mean(), values.var(ddof=1) / len(values), len(values) - 1)


def of_difference(first: ArrayLike, second: ArrayLike) -> Interval:
    """Give the 95% interval of the mean of `first` minus that of `second`, by Welch's method.

    If `first` has one sample, it is taken to vary as much as `second`. If `second` has only one,
    there is no interval.
    """
    a, b = np.asarray(first, float), np.asarray(second, float)
    if len(b) < 2:
        return None
    if len(a) == 1:
        return _around(a[0] - b.mean(), b.var(ddof=1) * (1 + 1 / len(b)), len(b) - 1)
    va, vb = a.var(ddof=1) / len(a), b.var(ddof=1) / len(b)
    freedom = 1.0  # any will do if nothing varies
    if va + vb != 0:
        freedom = (va + vb) ** 2 / (va**2 / (len(a) - 1) + vb**2 / (len(b) - 1))
    return _around(a.mean() - b.mean(), va + vb, freedom)


def _around(centre: float, variance: float, freedom: float) -> list[float]:
    margin = stdtrit(freedom, 0.975) * np.sqrt(variance)
    return [float(centre - margin), float(centre + margin)]
