"""Find the thresholds that keep to a stated rate, by tests that hold for any sample size.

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

_STRICT_THRESHOLDS = 1 - np.outer([1e-5, 1e-4, 1e-3, 1e-2], [1, 1.5, 2, 3, 5, 7]).ravel()
_LENIENT_THRESHOLDS = np.arange(18, -1, -1) / 20  # From 0.9 down to 0.
THRESHOLD_GRID = np.concatenate([_STRICT_THRESHOLDS, _LENIENT_THRESHOLDS]).round(7)
"""The confidence thresholds on offer, from strict to lenient, fixed before any image is seen."""

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class TooFewImagesError(DataError):
    """A rate might hold, but it would take `factor` times as many images to show it."""

    def __init__(self, factor: float) -> None:
        super().__init__(f"It would take {factor:.1f} times as many images.")
        self.factor = factor


def upper_bound(events: ArrayLike, trials: ArrayLike, risk: float = RISK) -> Floats:
    """Return the Clopper-Pearson upper bound on a rate, which is wrong with chance `risk`.

    The bound is below a rate just when the one-sided binomial test rejects that rate.
    """
    events = np.asarray(events)
    trials = np.asarray(trials)
    non_events = np.maximum(trials - events, 1e-9)
    bound = special.betaincinv(events + 1, non_events, 1 - risk)
    return np.where(events < trials, bound, 1.0)


@dataclass(frozen=True)
class Counts:
    """The events and the trials at each of some thresholds."""

    events: Floats
    trials: Floats

    def within(self, rate: float, risk: float = RISK) -> Mask:
        """Return which thresholds are shown to keep to `rate`."""
        return upper_bound(self.events, self.trials, risk) <= rate

    def refusal(self, rate: float, risk: float = RISK) -> DataError:
        """Return an error that says what it would take for a failing threshold to pass.

        It supposes that further images would have the same shares of events as these.
        """
        failing = ~self.within(rate, risk)
        for factor in np.geomspace(1.01, 1e5, 800):
            enlarged = Counts(self.events * factor, self.trials * factor)
            passing = enlarged.within(rate, risk)
            if passing[failing].any():
                return TooFewImagesError(factor)

        has_trials = self.trials > 0
        if not has_trials.any():
            return DataError("no image was accepted")
        shares = self.events[has_trials] / self.trials[has_trials]
        return DataError(f"the least seen at any threshold is {shares.min():.2%}")


def safe_for_error(
    rate: float, confidence: Floats, wrong: Mask, planning: Floats, also_stricter: bool = False
) -> Mask:
    """Return the grid's thresholds at which at most `rate` of the accepted answers are wrong.

    Thresholds are tested in a fixed order until one fails, which spends the risk only once. The
    strictest accept too few images to pass, so the order starts where a pass is likeliest, and
    runs from there to more lenient ones.

    Args:
        rate: The greatest error allowed among accepted answers.
        confidence: Each image's confidence.
        wrong: Whether each image's answer is wrong.
        planning: The confidences of other images, from which the start is chosen.
        also_stricter: Whether half of the risk goes on a second run, towards stricter thresholds.

    Raises:
        DataError: The first test fails. It is a TooFewImagesError if more images might pass.
    """
    risk = RISK / 2 if also_stricter else RISK
    start = _likeliest_to_pass(planning, images=len(confidence))
    errors = _count_accepted(confidence, wrong)
    accepted = _count_accepted(confidence)
    passed = Counts(errors, accepted).within(rate, risk)

    if not passed[start]:
        # More images would move the start only towards the strict end.
        start_may_pass = errors[start] < rate * accepted[start]
        strictest = start if start_may_pass else 0
        candidates = slice(strictest, start + 1)
        raise Counts(errors[candidates], accepted[candidates]).refusal(rate, risk)

    safe = np.zeros(len(THRESHOLD_GRID), bool)
    safe[start:] = np.logical_and.accumulate(passed[start:])
    if also_stricter:
        safe[start::-1] = np.logical_and.accumulate(passed[start::-1])
    return safe


def safe_for_misses(rate: float, confidence: Floats, wrong: Mask) -> Mask:
    """Return the thresholds at which at most `rate` of one class's images are accepted as another.

    Raises:
        DataError: No threshold is shown to be safe.
    """
    misses = _count_accepted(confidence, wrong)
    return _safe_for_monotone_count(rate, misses, trials=len(confidence))


def safe_for_flags(rate: float, confidence: Floats, unfamiliar: Mask) -> Mask:
    """Return the thresholds at which at most `rate` of the images are flagged, for either reason.

    Raises:
        DataError: No threshold is shown to be safe.
    """
    flagged = len(confidence) - _count_accepted(confidence, ~unfamiliar)
    return _safe_for_monotone_count(rate, flagged, trials=len(confidence))


def _count_accepted(confidence: Floats, weights: Floats | Mask | float = 1.0) -> Floats:
    """Return the summed weights of the images that each threshold of the grid accepts."""
    is_accepted = confidence >= THRESHOLD_GRID[:, None]
    return np.asarray((is_accepted * weights).sum(1), np.float64)


def _likeliest_to_pass(planning: Floats, images: int) -> int:
    """Return the index of the threshold whose bound is expected to be lowest on `images` images.

    An answer of confidence p is expected to be wrong with chance 1 − p.
    """
    scale = images / len(planning)
    expected_errors = scale * _count_accepted(planning, 1 - planning)
    expected_accepted = scale * _count_accepted(planning)
    return int(upper_bound(expected_errors, expected_accepted).argmin())


def _safe_for_monotone_count(rate: float, events: Floats, trials: int) -> Mask:
    """Test a count that moves only one way along the grid, so that its tests form one sequence."""
    counts = Counts(events, np.full(len(THRESHOLD_GRID), float(trials)))
    safe = counts.within(rate)
    if not safe.any():
        raise counts.refusal(rate)
    return safe
