"""Measures of a classifier and of its flag."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from demur.uncertainty.risk_control import Floats as Floats
from demur.uncertainty.risk_control import Mask as Mask

Labels = NDArray[np.intp]

RELIABILITY_BINS = 15
_LEAST_PROBABILITY = 1e-12  # Vote shares can be zero.


def share(mask: Mask) -> float | None:
    return float(mask.mean()) if mask.size else None


def doubt(pmf: Floats) -> Floats:
    """1 − confidence, summed from the other classes so that it keeps its precision near zero."""
    return np.asarray(np.sort(pmf, axis=1)[:, :-1].sum(1))


def negative_log_likelihood(pmf: Floats, labels: Labels) -> float:
    return float(-np.log(pmf[np.arange(len(labels)), labels].clip(_LEAST_PROBABILITY)).mean())


def reliability(confidence: Floats, right: Mask) -> tuple[Floats, Floats, Floats]:
    """The mean confidence, the accuracy and the count in each occupied bin of confidence."""
    bins = np.minimum(confidence * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(int)
    counts = np.bincount(bins).astype(float)
    stated, found = (np.bincount(bins, x)[counts > 0] for x in (confidence, right))
    counts = counts[counts > 0]
    return stated / counts, found / counts, counts


def calibration_error(confidence: Floats, right: Mask) -> float:
    stated, found, counts = reliability(confidence, right)
    return float(np.average(np.abs(stated - found), weights=counts))


def risk_curve(doubts: Floats, wrong: Mask) -> Floats:
    """The error among the 1, 2, … N surest answers. Tied answers share their errors."""
    _, ties, sizes = np.unique(doubts, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(ties, wrong) / sizes, sizes)
    return np.asarray(errors.cumsum() / np.arange(1, len(errors) + 1))


def auroc(negatives: Floats, positives: Floats) -> float | None:
    """The chance that a positive (a foreign image, or a wrong answer) scores above a negative."""
    if not (negatives.size and positives.size):
        return None
    wins = stats.mannwhitneyu(positives, negatives, method="asymptotic").statistic
    return float(wins / (len(positives) * len(negatives)))


def caught(familiar: Floats, foreign: Floats, false_alarm_rate: float) -> float:
    """The share of foreign scores above the level that so few familiar ones exceed."""
    level = np.sort(familiar)[-1 - int(false_alarm_rate * len(familiar))]
    return float(np.mean(foreign > level))


def sign_test(before: Mask, after: Mask, level: float = 0.05) -> bool:
    """Whether, on the same images, an event has become commoner than chance explains."""
    gained, lost = int(np.sum(after & ~before)), int(np.sum(before & ~after))
    return bool(stats.binom.sf(gained - 1, gained + lost, 0.5) < level)
