"""Decide which images fit a bundle and which, never seen by the network, calibrate it."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.labels import FOREIGN, UNLABELLED, Classes, class_counts
from demur.datasets.layouts import find_validation_set
from demur.errors import DataError
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.screening import IMAGES_AT_ONCE, repeats, screen
from demur.system.spelling import option

_HELD_OUT_SHARE = 0.5
_TUNING_SHARE = 0.3
_MOST_TUNING = 3000
_FEWEST_CALIBRATION_IMAGES = 20
_SAMPLE_IMAGES = 5000
_REPETITIVE = 0.02
"""The share of near-duplicates from which a large set is searched for them in full."""

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Sets:
    """The images that the user gave."""

    data: list[Example]
    calibration: list[Example] | None
    """None where some of `data` is to be held out."""

    @property
    def labels(self) -> set[str]:
        examples = self.data + (self.calibration or [])
        return {example.label for example in examples if example.label is not None} - {FOREIGN}

    @property
    def unseen(self) -> list[Example]:
        """The set that the calibration images come from."""
        return self.data if self.calibration is None else self.calibration


@dataclass(frozen=True)
class Supply:
    """What calibration must know of the set that its images came from."""

    images: int
    """The size of the set that the user would have to enlarge to calibrate on more."""
    blank_rows: int
    strays: frozenset[Example]

    def advice(self, factor: float) -> str:
        """Say how large the set must be for this many times the calibration images."""
        return (
            f"It would take about {math.ceil(self.images * factor):,} in place of {self.images:,}."
        )


@dataclass(frozen=True)
class Splits:
    sample: FeatureSet
    """The fitting images that say what is familiar: without strays, and in random order."""
    unsampled: list[Example]
    """The other fitting images of a large set."""
    fitting_strays: int
    tuning: FeatureSet
    """Without strays."""
    thresholds: FeatureSet
    """With its strays, since the served images will have theirs."""
    supply: Supply

    def fitting(self, extractor: FeatureExtractor) -> Iterator[FeatureSet]:
        yield from self.sample.chunks()
        if self.unsampled:
            yield from extractor.stream(self.unsampled, "Fitting")


def open_sets(
    data: Data, calibration: Data | None, unseen: bool, read: Callable[[Data], list[Example]]
) -> Sets:
    data, calibration = find_validation_set(data, calibration)
    examples = read(data)
    if calibration is not None:
        sets = Sets(examples, read(calibration))
    elif unseen:
        sets = Sets(examples, None)
    else:
        raise DataError(
            "Calibration needs images that the network never saw; on its own training images it "
            "looks surer than it is. Give them with "
            f"{option('calibration')}, keep them in val/ beside train/, or pass {option('unseen')} "
            f"if the network was trained on none of {option('data')}."
        )
    # Fail before the long part.
    held_out = _split(sets.data, _HELD_OUT_SHARE)[0] if calibration is None else sets.unseen
    tuning_and_threshold_sets(held_out)
    return sets


def familiar_rows(examples: list[Example], classes: Classes | None) -> tuple[list[Example], int]:
    """Return the images that may widen what is familiar, and how many were left blank.

    Beside labelled rows, a blank one is often an image that no label fitted.

    Args:
        classes: None for regression, whose labels are its targets.
    """
    rows = [example for example in examples if example.label != FOREIGN]
    if not rows:
        raise DataError(f"Every image is labelled {FOREIGN}: give familiar images too.")
    if classes is None:
        filled = [example.target is not None for example in rows]
    else:
        log.info("%s", class_counts(examples))
        filled = (classes.indices_of(rows) != UNLABELLED).tolist()
    if all(filled) or not any(filled):
        return rows, 0
    blank_rows = filled.count(False)
    log.warning(
        "Left out %d images without a label, such as %s: they may be of other things.",
        blank_rows,
        rows[filled.index(False)].name,
    )
    return [row for row, kept in zip(rows, filled, strict=True) if kept], blank_rows


def make_splits(sets: Sets, classes: Classes | None, extractor: FeatureExtractor) -> Splits:
    """Run the network on as many images as can be compared, screen them, and deal them out."""
    data, blank_rows = familiar_rows(sets.data, classes)
    most = IMAGES_AT_ONCE if sets.calibration is None else _SAMPLE_IMAGES
    sampled, unsampled = _split(data, most / len(data)) if len(data) > most else (data, [])
    screened = screen(
        FeatureSet.joined(extractor.stream(sampled, "Reading")), extractor.preprocessing
    )
    sample = screened.images
    strays = screened.strays
    found_groups = np.array([new.group is not None for new in sample.examples])
    repetitive = found_groups.mean() > _REPETITIVE

    if sets.calibration is None:
        chosen, rest = _split(sample.examples, _HELD_OUT_SHARE)
        places = {example: row for row, example in enumerate(sample.examples)}
        held_out = sample.rows([places[example] for example in chosen])
        sample = sample.rows([places[example] for example in rest])
        leaked = np.zeros(len(held_out), bool)
    else:
        calibration, blank_rows = familiar_rows(sets.calibration, classes)
        screened = screen(
            FeatureSet.joined(extractor.stream(calibration, "Calibrating")), extractor.preprocessing
        )
        held_out = screened.images
        strays |= screened.strays
        leaked = repeats(held_out, sample, extractor.preprocessing)

    # The user's own groups are believed.
    if not all(example.group for example in sets.unseen):
        if repetitive or leaked.mean() > _REPETITIVE:
            for start in range(0, len(unsampled), _SAMPLE_IMAGES):
                part = extractor.stream(unsampled[start : start + _SAMPLE_IMAGES], "Comparing")
                leaked |= repeats(held_out, FeatureSet.joined(part), extractor.preprocessing)
        held_out = _without_leaked(held_out, leaked)

    tunes = rows_among(held_out, tuning_and_threshold_sets(held_out.examples)[0])
    ordinary = sample.rows(~rows_among(sample, strays))
    return Splits(
        sample=ordinary.rows(np.argsort(ordinary.digests)),
        unsampled=unsampled,
        fitting_strays=len(sample) - len(ordinary),
        tuning=held_out.rows(tunes & ~rows_among(held_out, strays)),
        thresholds=held_out.rows(~tunes),
        supply=Supply(len(sets.unseen), blank_rows, strays),
    )


def read_for_calibration(
    examples: list[Example], classes: Classes | None, extractor: FeatureExtractor
) -> tuple[FeatureSet, Supply]:
    """Run the network on the familiar images of a set, and screen them."""
    familiar, blank_rows = familiar_rows(examples, classes)
    screened = screen(extractor.extract(familiar, "Calibrating"), extractor.preprocessing)
    return screened.images, Supply(len(examples), blank_rows, screened.strays)


def rows_among(images: FeatureSet, examples: Sequence[Example] | frozenset[Example]) -> np.ndarray:
    wanted = set(examples)
    return np.array([example in wanted for example in images.examples], bool)


def tuning_and_threshold_sets(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    groups = len({example.group or example for example in examples})
    if groups < _FEWEST_CALIBRATION_IMAGES:
        raise DataError(
            f"Calibration takes at least {_FEWEST_CALIBRATION_IMAGES} images, of different "
            f"groups, and has {groups}. (Splitting --data leaves it half of them.)"
        )
    return _split(examples, min(_TUNING_SHARE, _MOST_TUNING / len(examples)))


def _without_leaked(held_out: FeatureSet, leaked: np.ndarray) -> FeatureSet:
    if not leaked.any():
        return held_out
    example = held_out.examples[int(leaked.argmax())].name
    if np.sum(~leaked) < _FEWEST_CALIBRATION_IMAGES:
        raise DataError(
            f"The calibration images are also in {option('data')}, or have near-duplicates there, as "
            f"{example} does: give images of things that the network never saw. If they only "
            "look alike, say which belong together with --group-by or a `group` column."
        )
    log.warning(
        "Left out %d calibration images that --data has too, or nearly, such as %s",
        leaked.sum(),
        example,
    )
    return held_out.rows(~leaked)


def _split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """About `share` of each class, and the rest. The split is fixed, and keeps groups whole."""
    groups: dict[object, list[Example]] = defaultdict(list)
    for example in examples:
        groups[example.group or example].append(example)
    shuffled = list(groups.values())
    random.Random(0).shuffle(shuffled)
    shuffled.sort(key=lambda group: group[0].label or "")
    chosen: list[Example] = []
    rest: list[Example] = []
    for position, group in enumerate(shuffled):
        due = round((position + 1) * share) > round(position * share)
        (chosen if due else rest).extend(group)
    return chosen, rest
