"""Measures of a classifier and of its flag."""

from typing import NamedTuple

import numpy as np
import scipy  # It loads `stats` on first use, which spares every export most of a second.
from numpy.typing import NDArray

from demur.uncertainty.decision import Floats, Mask

Labels = NDArray[np.intp]

_RELIABILITY_BINS = 15
_LEAST_PROBABILITY = 1e-12
"""Vote shares can be zero."""


class Reliability(NamedTuple):
    """A reliability diagram, with an entry for each bin of confidence that has any answers."""

    confidence: Floats
    accuracy: Floats
    counts: NDArray[np.intp]


def share(mask: Mask) -> float | None:
    """Return the share that is true, or None if there is nothing to count."""
    return float(mask.mean()) if mask.size else None


def doubt(pmf: Floats) -> Floats:
    """Return 1 − confidence, summed from the other classes to keep its precision near zero."""
    others = np.sort(pmf, axis=1)[:, :-1]
    return np.asarray(others.sum(1))


def negative_log_likelihood(true_probabilities: Floats) -> float:
    """Return the mean of −log p(true class)."""
    return float(-np.log(true_probabilities.clip(_LEAST_PROBABILITY)).mean())


def reliability(confidence: Floats, right: Mask) -> Reliability:
    """Return the mean confidence and the accuracy in equal bins of confidence."""
    bins = np.minimum(confidence * _RELIABILITY_BINS, _RELIABILITY_BINS - 1).astype(int)
    counts = np.bincount(bins)
    occupied = counts > 0
    return Reliability(
        confidence=np.bincount(bins, confidence)[occupied] / counts[occupied],
        accuracy=np.bincount(bins, right)[occupied] / counts[occupied],
        counts=counts[occupied],
    )


def calibration_error(confidence: Floats, right: Mask) -> float:
    """Return the expected calibration error (ECE)."""
    bins = reliability(confidence, right)
    return float(np.average(np.abs(bins.confidence - bins.accuracy), weights=bins.counts))


def risk_curve(doubts: Floats, wrong: Mask) -> Floats:
    """Return the error among the 1, 2, … N surest answers. Tied answers share their errors."""
    _, ties, sizes = np.unique(doubts, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(ties, wrong) / sizes, sizes)
    return np.asarray(errors.cumsum() / np.arange(1, len(errors) + 1))


def auroc(negatives: Floats, positives: Floats) -> float | None:
    """Return the chance that a positive scores above a negative, or None without both kinds."""
    if negatives.size == 0 or positives.size == 0:
        return None
    ascending = np.sort(negatives)
    below = ascending.searchsorted(positives, "left")
    below_or_tied = ascending.searchsorted(positives, "right")
    wins = (below + below_or_tied).sum() / 2
    return float(wins / (len(positives) * len(negatives)))


def tpr_at_fpr(negatives: Floats, positives: Floats, fpr: float) -> float:
    """Return the share of positives above the level that a share `fpr` of negatives exceeds."""
    false_positives = int(fpr * len(negatives))
    level = np.sort(negatives)[-1 - false_positives]
    return float(np.mean(positives > level))


def sign_test(before: Mask, after: Mask, level: float = 0.05) -> bool:
    """Return whether, on the same images, an event has become commoner than chance explains."""
    gained = int(np.sum(after & ~before))
    lost = int(np.sum(before & ~after))
    p_value = scipy.stats.binom.sf(gained - 1, gained + lost, 0.5)
    return bool(p_value < level)
