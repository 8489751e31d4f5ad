"""The share of familiar images that should have a p-value in each of a few bands.

The p-values come from n calibration scores, which cut the line into n + 1 gaps. A band of k gaps
holds a share that is Beta(k, n + 1 − k): for one bundle it is never quite k / (n + 1), so a test
against that figure would fire in the end.
"""

from typing import NamedTuple

import numpy as np

LEVELS = (0.01, 0.1, 0.25, 0.5, 1.0)
_CONFIDENCE = 0.999
_MIN_EXCESS = 1.5
"""As a multiple of the expected share. Smaller shifts are real, but not worth waking anyone for."""
_QUADRATURE_POINTS = 100_000


class Band(NamedTuple):
    """A range of p-values, and the share of familiar images that falls in it."""

    level: float
    """The nominal upper end, which is one of `LEVELS`."""
    edge: float
    """The p-values below this are in the band, or in a lower one."""
    expected: float
    allowed: float
    """A greater share than this is drift."""


def bands(calibration_scores: int, strays: int = 0) -> list[Band]:
    """Return a band for each of the `LEVELS`, lowest first.

    Args:
        calibration_scores: How many scores the p-values come from.
        strays: How many further calibration images lay beyond all of those scores. They count
            in the lowest band.
    """
    gaps = calibration_scores + 1
    total = gaps + strays
    result = []
    start = 0
    for level in LEVELS:
        # A band ends where a gap does, and has at least one gap while any are left.
        nominal_end = int(level * gaps + 1e-9)
        end = min(gaps, max(start + 1, nominal_end))
        inside = end - start
        if level == LEVELS[0]:
            inside += strays

        expected = inside / total
        by_chance = _beta_quantile(inside, total - inside)
        allowed = min(1.0, max(_MIN_EXCESS * expected, by_chance))
        edge = (end + 0.5) / gaps
        result.append(Band(level, edge, expected, allowed))
        start = end
    return result


def _beta_quantile(alpha: int, beta: int) -> float:
    """Return the `_CONFIDENCE` quantile of Beta(alpha, beta).

    It sums the density, since serving does without SciPy.
    """
    shares = (np.arange(_QUADRATURE_POINTS) + 0.5) / _QUADRATURE_POINTS
    log_density = (alpha - 1) * np.log(shares) + (beta - 1) * np.log1p(-shares)
    cumulative = np.exp(log_density - log_density.max()).cumsum()
    index = cumulative.searchsorted(_CONFIDENCE * cumulative[-1])
    return float(shares[index])
