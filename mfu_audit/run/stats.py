"""Robust statistics that the detectors share."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]


def lower_median(matrix: Floats) -> Floats:
    """Of each column, without its NaNs. The lower one, so that of two ranks the healthy one is the norm."""
    middle = np.maximum(np.count_nonzero(~np.isnan(matrix), axis=0) - 1, 0) // 2
    return np.take_along_axis(np.sort(matrix, axis=0), middle[None], axis=0)[0]  # type: ignore[no-any-return]


def rolling_median(values: Floats, reach: int) -> Floats:
    """Of each value and `reach` neighbours on either side."""
    padded = np.pad(values, reach, mode="reflect")
    return np.asarray(np.median(sliding_window_view(padded, 2 * reach + 1), axis=1))


def robust_sigma(values: Floats) -> float:
    """The standard deviation that the bulk of the values suggests."""
    return 1.4826 * float(np.median(np.abs(values - np.median(values)))) if len(values) else 0.0


def chance_of_at_least(hits: int, trials: int, rate: float) -> float:
    """The binomial upper tail."""
    if not 0 < rate < 1:
        return float(rate >= 1 or hits == 0)
    log_all = math.lgamma(trials + 1)
    return sum(
        math.exp(
            log_all
            - math.lgamma(k + 1)
            - math.lgamma(trials - k + 1)
            + k * math.log(rate)
            + (trials - k) * math.log1p(-rate)
        )
        for k in range(hits, trials + 1)
    )


def true_runs(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The [start, stop) of each stretch of True."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
