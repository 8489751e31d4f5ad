"""Decide which images fit a bundle, and which give the out-of-sample scores that calibrate it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.ledger import DataLedger, Role
from demur.datasets.splits import count_groups, split_off
from demur.errors import DataError
from demur.export.fitting.sets import Sets, Supply, familiar_rows
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.screening import IMAGES_AT_ONCE, repeats, repeats_of_fitted, screen
from demur.system.spelling import option
from demur.uncertainty.ood.detector import OODDetector

FEWEST_CALIBRATION_IMAGES = 20
_HELD_OUT_SHARE = 0.5
_TUNING_SHARE = 0.3
_MAX_TUNING_IMAGES = 3000
_SAMPLE_IMAGES = 5000
_REPETITIVE = 0.02
"""The share of near-duplicates from which a large set is searched for them in full."""

log = logging.getLogger("demur")


@dataclass(frozen=True)
class FittingImages:
    """The images to fit on. Of a large set, only a sample is kept in memory and screened."""

    screened: FeatureSet
    """The sample, with its strays."""
    strays: frozenset[Example]
    unsampled: list[Example]
    unseen: bool
    """Whether these are drawn as new images will be, so that their leave-out scores calibrate."""

    @property
    def sample(self) -> FeatureSet:
        """The images that say what is familiar: without strays, and in random order."""
        return self.screened.without(self.strays).shuffled()

    @property
    def stray_count(self) -> int:
        """How many of the sample are strays."""
        return len(self.strays.intersection(self.screened.examples))

    def seen_by(self, extractor: FeatureExtractor) -> Self:
        """Return the same images, in the same groups, with another backbone's features."""
        return replace(self, screened=extractor.extract(self.screened.examples, "Reading"))

    def chunks(self, extractor: FeatureExtractor) -> Iterator[FeatureSet]:
        """Yield all of the images but the strays."""
        yield from self.sample.chunks()
        if self.unsampled:
            yield from extractor.stream(self.unsampled, "Fitting")


@dataclass(frozen=True)
class HeldOutSplits:
    """Images to fit on, and others that are kept apart from them and from each other."""

    fitting: FittingImages
    tuning: FeatureSet
    """Without strays."""
    thresholds: FeatureSet
    """With its strays, since the served images will have theirs."""
    held_out: FeatureSet
    """Both of those, with all of their strays."""
    supply: Supply

    def seen_by(self, extractor: FeatureExtractor) -> Self:
        """Return the same splits with another backbone's features."""
        held_out = extractor.extract(self.held_out.examples, "Calibrating")
        return replace(
            self,
            fitting=self.fitting.seen_by(extractor),
            tuning=held_out.select(self.tuning.examples),
            thresholds=held_out.select(self.thresholds.examples),
            held_out=held_out,
        )


@dataclass(frozen=True)
class CrossFittingSplits:
    """Images that will all both fit and calibrate, in folds."""

    fitting: FittingImages
    supply: Supply

    def seen_by(self, extractor: FeatureExtractor) -> Self:
        """Return the same images with another backbone's features."""
        return replace(self, fitting=self.fitting.seen_by(extractor))


Splits = HeldOutSplits | CrossFittingSplits


def check_enough_images(sets: Sets, cross_fitted: bool = False) -> None:
    """Raise DataError, before the long part, if too few images would be left to calibrate on."""
    held_out = sets.unseen
    if sets.calibration is None and not cross_fitted:
        held_out, _ = split_off(sets.data, _HELD_OUT_SHARE)
    _check_independent(held_out, halved=len(held_out) < len(sets.unseen))


def likely_threshold_images(sets: Sets) -> list[Example]:
    """Return the images that `hold_out` would set thresholds on, if screening left all of them."""
    held_out = sets.unseen
    if sets.calibration is None:
        held_out, _ = split_off(sets.data, _HELD_OUT_SHARE)
    tuning = set(draw_tuning(held_out))
    return [example for example in held_out if example not in tuning]


def read_for_cross_fitting(
    sets: Sets, classes: Classes, extractor: FeatureExtractor
) -> CrossFittingSplits:
    """Read one set whose every image is to both fit and calibrate."""
    fitting, blank_rows = _read_data(sets, classes, extractor)
    _check_independent(fitting.screened.examples)
    return CrossFittingSplits(fitting, Supply(len(sets.data), blank_rows, fitting.strays))


def hold_out(sets: Sets, classes: Classes | None, extractor: FeatureExtractor) -> HeldOutSplits:
    """Read the sets, and hold out the calibration set or else half of the data."""
    fitting, blank_rows = _read_data(sets, classes, extractor)
    everything = fitting.screened
    if sets.calibration is None:
        chosen, rest = split_off(everything.examples, _HELD_OUT_SHARE)
        held_out = everything.select(chosen)
        supply = Supply(len(sets.data), blank_rows, fitting.strays)
        fitting = FittingImages(everything.select(rest), fitting.strays, fitting.unsampled, True)
        leaked = np.zeros(len(held_out), bool)
    else:
        held_out, supply = read_for_calibration(sets.calibration, classes, extractor)
        leaked = repeats(held_out, everything, extractor.preprocessing)

    # The user's own groups are believed.
    if not all(example.group for example in sets.unseen):
        grouped = np.mean([example.group is not None for example in everything.examples])
        if max(grouped, leaked.mean()) > _REPETITIVE:
            leaked |= _repeats_among(held_out, fitting.unsampled, extractor)
        held_out = _without_leaked(held_out, leaked)

    tuning = draw_tuning(held_out.examples, halved=sets.calibration is None)
    return HeldOutSplits(
        fitting=fitting,
        tuning=held_out.rows(held_out.among(tuning)).without(supply.strays),
        thresholds=held_out.without(tuning),
        held_out=held_out,
        supply=supply,
    )


def read_for_calibration(
    examples: list[Example], classes: Classes | None, extractor: FeatureExtractor
) -> tuple[FeatureSet, Supply]:
    """Run the network on the familiar images of a set, and screen them."""
    familiar, blank_rows = familiar_rows(examples, classes)
    screened = screen(extractor.extract(familiar, "Calibrating"), extractor.preprocessing)
    return screened.images, Supply(len(examples), blank_rows, screened.strays)


def unseen_by(
    ledger: DataLedger, detector: OODDetector, images: FeatureSet, listed: list[Example]
) -> FeatureSet:
    """Return the images that a bundle was not fitted on, even in another copy or exposure.

    Args:
        ledger: The bundle's.
        detector: The bundle's.
        images: A set, whose near-duplicates have been given groups.
        listed: The set as the user gave it.

    Raises:
        DataError: Too few are left.
    """
    images = ledger.drop_leaked(images, Role.FITTING)
    if all(example.group for example in listed):  # The user's own groups are believed.
        return images
    return _without_leaked(images, repeats_of_fitted(detector, images))


def draw_tuning(examples: list[Example], halved: bool = False) -> list[Example]:
    """Return those of the calibration images that tune. The others set the thresholds."""
    _check_independent(examples, halved)
    tuning, _ = split_off(examples, min(_TUNING_SHARE, _MAX_TUNING_IMAGES / len(examples)))
    return tuning


def _read_data(
    sets: Sets, classes: Classes | None, extractor: FeatureExtractor
) -> tuple[FittingImages, int]:
    """Screen as many images as can be compared, and count the rows that were left blank."""
    sampled, blank_rows = familiar_rows(sets.data, classes)
    unseen = sets.calibration is None
    limit = IMAGES_AT_ONCE if unseen else _SAMPLE_IMAGES
    unsampled: list[Example] = []
    if len(sampled) > limit:
        sampled, unsampled = split_off(sampled, limit / len(sampled))
    screened = screen(extractor.extract(sampled, "Reading"), extractor.preprocessing)
    return FittingImages(screened.images, screened.strays, unsampled, unseen), blank_rows


def _check_independent(examples: list[Example], halved: bool = False) -> None:
    groups = count_groups(examples)
    if groups >= FEWEST_CALIBRATION_IMAGES:
        return
    remark = f" (Splitting {option('data')} leaves it half of them.)" if halved else ""
    raise DataError(
        f"Calibration takes at least {FEWEST_CALIBRATION_IMAGES} images, of different groups, "
        f"and has {groups}.{remark}"
    )


def _repeats_among(
    images: FeatureSet, others: list[Example], extractor: FeatureExtractor
) -> np.ndarray:
    repeated = np.zeros(len(images), bool)
    for start in range(0, len(others), _SAMPLE_IMAGES):
        part = extractor.extract(others[start : start + _SAMPLE_IMAGES], "Comparing")
        repeated |= repeats(images, part, extractor.preprocessing)
    return repeated


def _without_leaked(held_out: FeatureSet, leaked: np.ndarray) -> FeatureSet:
    if not leaked.any():
        return held_out
    first = held_out.examples[int(leaked.argmax())].name
    if np.sum(~leaked) < FEWEST_CALIBRATION_IMAGES:
        raise DataError(
            f"The calibration images are also in {option('data')}, or have near-duplicates there, "
            f"as {first} does: give images of things that the network never saw. If they only "
            f"look alike, say which belong together with {option('group_by')} or a `group` column."
        )
    log.warning(
        "Left out %d calibration images that %s has too, or nearly, such as %s",
        leaked.sum(),
        option("data"),
        first,
    )
    return held_out.rows(~leaked)
