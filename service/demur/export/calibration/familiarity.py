"""Calibrate the familiarity test, which every task has, and try it on foreign images."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from demur.bundle.contents import AnyBundle
from demur.bundle.manifest import DEFAULT_FALSE_ALARM_RATE, Caught, Flag, Guarantees, Strays
from demur.bundle.state import kind_of
from demur.datasets.example import Example
from demur.datasets.ledger import Identities, one_per_group
from demur.errors import DataError
from demur.export.fitting.familiarity import FittedFlag, OODScores, refit_flag, score_images
from demur.export.fitting.sets import Supply
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.screening import log_strays
from demur.system.text import percent_at_least
from demur.uncertainty.decision import Floats, Scores, Thresholds, decide
from demur.uncertainty.ood.detector import OODDetector
from demur.uncertainty.ood.strays import far_out

_MAX_DEFAULT_RATE = 0.03
_SUSPICIOUSLY_UNFAMILIAR = 0.2
_SOUND_RANK = 4
"""A threshold that fewer images lie beyond is set by the luck of the one or two oddest."""
_SOUND_IMAGES = round(_SOUND_RANK / DEFAULT_FALSE_ALARM_RATE) - 1

log = logging.getLogger("demur")


@dataclass(frozen=True)
class CalibratedFlag:
    """A detector, and what calibrating it showed."""

    detector: OODDetector
    false_alarm_rate: float
    figures: Flag
    strays: Strays
    out_of_sample: OODScores
    calibrating: frozenset[Example]
    """The images whose scores the detector ranks others among."""
    taught: Identities
    """The foreign examples that the score has just learnt from."""

    def knows(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        """Return which images have an out-of-sample score."""
        scored = set(self.out_of_sample.examples)
        return np.array([example in scored for example in examples], bool)

    def as_if_new(self, examples: Sequence[Example]) -> Scores:
        """Return the test's result for some of the images that it was made from."""
        scores = self.out_of_sample.of(examples)
        among_them = np.array([example in self.calibrating for example in examples], bool)
        return Scores(scores, self.detector.p_values(scores, among_them))


def calibrate_flag(
    fitted: FittedFlag, unseen: FeatureSet | None, requested_rate: float | None, supply: Supply
) -> CalibratedFlag:
    """Rank a score among the out-of-sample scores of independent images, without their strays.

    Args:
        fitted: The score, with the leave-out scores of any fitting images that can calibrate.
        unseen: Any images that had no part in the score.
        requested_rate: The false-alarm rate, if the user gave one.
        supply: Where the images came from.

    Raises:
        DataError: The images are too few for the rate that was asked for.
    """
    out_of_sample = fitted.leave_out
    if unseen is not None:
        out_of_sample = out_of_sample.followed_by(score_images(fitted.score, unseen))
    independent = one_per_group(out_of_sample)
    ordinary = _without_strays(independent, supply)
    rate = false_alarm_rate(requested_rate, len(ordinary), supply)
    detector = OODDetector(fitted.score, np.sort(ordinary.scores))

    figures = Flag(
        score=kind_of(fitted.score),
        kind="cross-fitted" if len(fitted.leave_out) > 0 else "held-out",
        images=len(ordinary),
        generated=_caught(detector, rate, fitted.generated),
        foreign=_caught(detector, rate, fitted.foreign),
    )
    strays = Strays(fitting=fitted.strays, calibration=len(independent) - len(ordinary))
    calibrating = frozenset(ordinary.examples)
    return CalibratedFlag(
        detector, rate, figures, strays, out_of_sample, calibrating, fitted.taught
    )


def recalibrate_flag(
    old: AnyBundle,
    unseen: FeatureSet,
    foreign: list[Example],
    extractor: FeatureExtractor,
    requested_rate: float | None,
    supply: Supply,
) -> CalibratedFlag:
    """Rank a bundle's score among new images, after teaching it any new foreign examples.

    Raises:
        DemurError: The images are too few, or the score cannot learn from the examples.
    """
    detector = old.state.detector
    before = score_images(detector.score, unseen).scores
    unfamiliar = _share_caught(detector, old.manifest.thresholds.familiarity, before)
    if unfamiliar > _SUSPICIOUSLY_UNFAMILIAR:
        log.warning(
            "%.0f%% of these images were unfamiliar; now their kind will pass.", 100 * unfamiliar
        )
    strays = old.manifest.strays.fitting
    ordinary = unseen.without(supply.strays)
    fitted = refit_flag(detector.score, strays, ordinary, foreign, extractor)
    return calibrate_flag(fitted, unseen, requested_rate, supply)


def false_alarm_rate(requested: float | None, independent: int, supply: Supply) -> float:
    """Return the rate to promise, given how many calibration scores there are.

    Raises:
        DataError: They are too few for the rate that was asked for.
    """
    if independent == 0:
        raise DataError(
            "Every image that would set the familiarity threshold is blank or a stray: "
            "give ordinary images to calibrate on."
        )
    if requested is not None:
        check_rate_in_reach(requested, independent, supply)
        return requested
    if independent >= _SOUND_IMAGES:
        return DEFAULT_FALSE_ALARM_RATE
    ranks = independent + 1
    rank = min(_SOUND_RANK, math.floor(_MAX_DEFAULT_RATE * ranks + 1e-9))
    return max(1, rank) / ranks


def check_rate_in_reach(rate: float, independent: int, supply: Supply) -> None:
    """Raise DataError if this many calibration scores would never flag anything at a rate."""
    least = 1 / (independent + 1)  # No p-value is lower.
    if rate >= least * (1 - 1e-9):
        return
    needed = math.ceil(1 / rate - 1e-9) - 1
    raise DataError(
        f"A false-alarm rate of {rate * 100:g}% takes {needed:,} independent images to set the "
        f"threshold, and there are {independent:,}, which can promise {percent_at_least(least)}. "
        + supply.advice(needed / independent)
    )


def warn_of_few_images(flag: CalibratedFlag, guarantees: Guarantees, supply: Supply) -> None:
    """Say why the false-alarm rate is above the usual one, if the user did not ask for that."""
    images = flag.figures.images
    if guarantees.false_alarm_rate is not None or images >= _SOUND_IMAGES:
        return
    log.warning(
        "A sound false-alarm rate of 1%% takes %d independent images, and there are %d. %s "
        "Until then it is %.1f%%.",
        _SOUND_IMAGES,
        images,
        supply.advice(_SOUND_IMAGES / images),
        100 * flag.false_alarm_rate,
    )


def _without_strays(images: OODScores, supply: Supply) -> OODScores:
    """Leave out the strays that screening found, and those that only the score shows."""
    screened = np.array([example in supply.strays for example in images.examples], bool)
    extreme = far_out(torch.from_numpy(images.scores)).numpy()
    log_strays(images.rows(extreme & ~screened).examples)
    return images.rows(~(screened | extreme))


def _caught(detector: OODDetector, rate: float, scores: Floats) -> Caught | None:
    if len(scores) == 0:
        return None
    return Caught(images=len(scores), share=_share_caught(detector, rate, scores))


def _share_caught(detector: OODDetector, rate: float, scores: Floats) -> float:
    flags = decide(Scores(scores, detector.p_values(scores)), Thresholds(familiarity=rate))
    return float(flags.unfamiliar.mean())
