"""Thresholds from stated rates, by tests that hold for any sample size.

Everything here assumes independent images, drawn as the served ones will be, that played no part
in fitting the scores.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from demur.errors import DataError

RISK = 0.05
"""The chance that a bound is wrong: bounds hold with 95% confidence."""

_DOUBTS = np.outer([1e-5, 1e-4, 1e-3, 1e-2], [1, 1.5, 2, 3, 5, 7]).ravel()
GRID = np.concatenate([1 - _DOUBTS, np.arange(18, -1, -1) / 20]).round(7)
"""The confidence thresholds on offer, from strict to lenient, fixed before any image is seen."""

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class TooFewImagesError(DataError):
    """A rate might hold, but it would take `factor` times as many images to show it."""

    def __init__(self, factor: float) -> None:
        super().__init__(f"It would take {factor:.1f} times as many images.")
        self.factor = factor


def upper_bound(events: ArrayLike, trials: ArrayLike, risk: float = RISK) -> Floats:
    """The Clopper-Pearson bound on a rate. It is below R just when the binomial test rejects R."""
    events, trials = np.asarray(events), np.asarray(trials)
    bound = special.betaincinv(events + 1, np.maximum(trials - events, 1e-9), 1 - risk)
    return np.where(events < trials, bound, 1.0)


@dataclass(frozen=True)
class Counts:
    """Events among trials, at each threshold of the grid."""

    events: Floats
    trials: Floats

    def within(self, rate: float, risk: float = RISK) -> Mask:
        return upper_bound(self.events, self.trials, risk) <= rate

    def refusal(self, rate: float, risk: float = RISK) -> DataError:
        """What it would take for a threshold that fails to pass, judging by the shares so far."""
        failing = ~self.within(rate, risk)
        for factor in np.geomspace(1.01, 1e5, 800):
            if Counts(self.events * factor, self.trials * factor).within(rate, risk)[failing].any():
                return TooFewImagesError(factor)
        shares = self.events[self.trials > 0] / self.trials[self.trials > 0]
        least = f"the least seen at any threshold is {shares.min():.2%}" if shares.size else ""
        return DataError(least or "no image was accepted")


def _accepted(confidence: Floats, weights: Floats | Mask | float = 1.0) -> Floats:
    return np.asarray(((confidence >= GRID[:, None]) * weights).sum(1), np.float64)


def safe_for_error(
    rate: float, confidence: Floats, wrong: Mask, planning: Floats, also_stricter: bool = False
) -> Mask:
    """The thresholds at which the error among accepted answers is at most `rate`.

    Thresholds are tested in a fixed order until one fails, which spends the risk only once. The
    strictest accept too few images to pass, so the order starts where a pass is likeliest, as
    foretold by `planning`: the confidences of other images. From there it runs to more lenient
    ones and, if asked, with half of the risk to stricter ones.
    """
    risk = RISK / 2 if also_stricter else RISK
    scale = len(confidence) / len(planning)
    foretold = upper_bound(scale * _accepted(planning, 1 - planning), scale * _accepted(planning))
    start = int(foretold.argmin())
    counts = Counts(_accepted(confidence, wrong), _accepted(confidence))
    passed, safe = counts.within(rate, risk), np.zeros(len(GRID), bool)
    if not passed[start]:
        # More images would move the start only towards the strict end.
        hopeful = counts.events[start] < rate * counts.trials[start]
        rows = slice(start if hopeful else 0, start + 1)
        raise Counts(counts.events[rows], counts.trials[rows]).refusal(rate, risk)
    safe[start:] = np.logical_and.accumulate(passed[start:])
    if also_stricter:
        safe[start::-1] = np.logical_and.accumulate(passed[start::-1])
    return safe


def safe_for_misses(rate: float, confidence: Floats, wrong: Mask) -> Mask:
    """The thresholds at which at most `rate` of one class's images are accepted as another.

    The count only grows as the threshold falls, so the tests form one sequence.
    """
    return _monotone(rate, _accepted(confidence, wrong), len(confidence))


def safe_for_flags(rate: float, confidence: Floats, unfamiliar: Mask) -> Mask:
    """The thresholds at which at most `rate` of the images are flagged, for either reason."""
    return _monotone(rate, len(confidence) - _accepted(confidence, ~unfamiliar), len(confidence))


def _monotone(rate: float, events: Floats, trials: int) -> Mask:
    counts = Counts(events, np.full(len(GRID), float(trials)))
    if not (safe := counts.within(rate)).any():
        raise counts.refusal(rate)
    return safe
