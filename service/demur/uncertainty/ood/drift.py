"""What share of familiar images should have a p-value in each of a few bands.

The p-values come from n calibration scores, which cut the line into n + 1 gaps. A band of k gaps
holds a share that is Beta(k, n + 1 − k): for one bundle it is never quite k / (n + 1), so a test
against that figure would fire in the end.
"""

from typing import NamedTuple

import numpy as np

LEVELS = (0.01, 0.1, 0.25, 0.5, 1.0)
_CONFIDENCE = 0.999
_LEAST_EXCESS = 1.5
"""Smaller shifts are real, but not worth waking anyone for."""


class Band(NamedTuple):
    level: float
    edge: float
    """The p-values below this are in the band, or in a lower one."""
    expected: float
    allowed: float


def bands(calibration_scores: int, strays: int = 0) -> list[Band]:
    """`strays` more calibration images were beyond all of the scores, in the lowest band."""
    gaps = calibration_scores + 1
    below = 0
    result: list[Band] = []
    for level in LEVELS:
        upto = min(gaps, max(below + 1, int(level * gaps + 1e-9)))
        inside = upto - below if result else upto + strays
        expected = inside / (gaps + strays)
        allowed = max(_LEAST_EXCESS * expected, _beta_quantile(inside, gaps + strays - inside))
        result.append(Band(level, (upto + 0.5) / gaps, expected, min(1.0, allowed)))
        below = upto
    return result


def _beta_quantile(a: int, b: int) -> float:
    """By summing the density, since serving does without SciPy."""
    shares = (np.arange(100_000) + 0.5) / 100_000
    logs = (a - 1) * np.log(shares) + (b - 1) * np.log1p(-shares)
    mass = np.exp(logs - logs.max()).cumsum()
    return float(shares[mass.searchsorted(_CONFIDENCE * mass[-1])])
