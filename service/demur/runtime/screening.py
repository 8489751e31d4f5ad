"""Look over a set before it is used: group its near-duplicates, and find its strays."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from demur.datasets.example import Example
from demur.errors import DataError
from demur.images.preprocessing import Preprocessing
from demur.runtime.devices import CPU, to_device
from demur.runtime.features import FeatureSet
from demur.system.spelling import option
from demur.uncertainty.ood.detector import OODDetector
from demur.uncertainty.ood.kernel import KernelScore
from demur.uncertainty.ood.near_duplicates import near_duplicate_groups
from demur.uncertainty.ood.repeats import distance_ratios, repeated
from demur.uncertainty.ood.strays import dead_frames, outlying

IMAGES_AT_ONCE = 20_000
"""Comparing every pair costs the square of this, so a longer set is taken in parts."""
_STRAYS_NAMED = 100
_MAX_CONFLICTING_SHARE = 0.02

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Screened:
    """A set, and what screening found in it."""

    images: FeatureSet
    """With a group for each near-duplicate that the user gave none."""
    strays: frozenset[Example]


def screen(images: FeatureSet, preprocessing: Preprocessing) -> Screened:
    """Group a set's near-duplicates and find its strays, and log what was found.

    Raises:
        DataError: Many of the images are in it twice, under two labels.
    """
    examples: list[Example] = []
    strays: list[Example] = []
    for part in _parts(images):
        firsts = _first_of_each_group(part, preprocessing)
        grouped = _with_groups(part, firsts)
        examples += grouped
        strays += [grouped[row] for row in np.flatnonzero(_stray(part, firsts))]
    screened = replace(images, examples=examples)
    _check_one_label_each(screened.without(strays))
    _log_groups(images.examples, examples)
    log_strays(strays)
    return Screened(screened, frozenset(strays))


def group_near_duplicates(images: FeatureSet, preprocessing: Preprocessing) -> FeatureSet:
    """Return a set with a group for each near-duplicate that has none, and log how many."""
    examples: list[Example] = []
    for part in _parts(images):
        examples += _with_groups(part, _first_of_each_group(part, preprocessing))
    _log_groups(images.examples, examples)
    return replace(images, examples=examples)


def repeats(
    images: FeatureSet, others: FeatureSet, preprocessing: Preprocessing
) -> NDArray[np.bool_]:
    """Return which of `images` have a near-duplicate among `others`."""
    found = []
    for start in range(0, len(images), IMAGES_AT_ONCE):
        part = images.rows(slice(start, start + IMAGES_AT_ONCE))
        firsts = _first_of_each_group(FeatureSet.joined([part, others]), preprocessing)
        found.append(np.isin(firsts[: len(part)], firsts[len(part) :]))
    return np.concatenate(found)


@torch.inference_mode()
def repeats_of_fitted(detector: OODDetector, images: FeatureSet) -> NDArray[np.bool_]:
    """Return which images seem to be other exposures or copies of those that fitted a detector."""
    score = to_device(detector.score, CPU)
    if not isinstance(score, KernelScore):  # A released bundle's keeps nothing of any one image.
        return np.zeros(len(images), bool)
    ratios = torch.cat([distance_ratios(score, chunk.output) for chunk in images.chunks()])
    return repeated(score, ratios).numpy()


def log_strays(strays: Sequence[Example]) -> None:
    """Name the images that have been set aside."""
    if not strays:
        return
    log.warning(
        "%d images look like strays (blank, or unlike the rest), and will not become familiar:",
        len(strays),
    )
    for example in strays[:_STRAYS_NAMED]:
        log.warning("  %s", example.name)


def _parts(images: FeatureSet) -> Iterator[FeatureSet]:
    """Yield a set in the fewest equal parts within which every pair can be compared."""
    count = len(images) // (IMAGES_AT_ONCE + 1) + 1
    for rows in np.array_split(np.arange(len(images)), count):
        yield images.rows(rows)


def _first_of_each_group(images: FeatureSet, preprocessing: Preprocessing) -> NDArray[np.intp]:
    """Return for each image the row of its group's member with the lowest digest."""
    _, distinct, copy_of = np.unique(images.digests, return_index=True, return_inverse=True)
    output = images.output.rows(distinct)
    thumbnails = output.thumbnail.flatten(1)
    groups = near_duplicate_groups(thumbnails, output.each_tap, preprocessing.tiny)
    return np.asarray(distinct[groups[copy_of]])


def _with_groups(images: FeatureSet, firsts: NDArray[np.intp]) -> list[Example]:
    """Give near-duplicates one group: the user's, if one of them has that, or else a new one."""
    groups: dict[int, str] = {}
    for example, first in zip(images.examples, firsts.tolist(), strict=True):
        if example.group is not None:
            groups.setdefault(first, example.group)
    for first in np.flatnonzero(np.bincount(firsts) > 1).tolist():
        groups.setdefault(first, f"near-duplicates {images.digests[first]:08x}")
    return [
        replace(example, group=groups[first])
        if example.group is None and first in groups
        else example
        for example, first in zip(images.examples, firsts.tolist(), strict=True)
    ]


def _check_one_label_each(images: FeatureSet) -> None:
    """A few copies under two labels are labelling noise. Many mean that an image has several."""
    copies: dict[int, list[Example]] = defaultdict(list)
    for example, digest in zip(images.examples, images.digests.tolist(), strict=True):
        if example.label is not None:
            copies[digest].append(example)
    conflicts = [same for same in copies.values() if len({each.label for each in same}) > 1]
    if len(conflicts) <= max(1, _MAX_CONFLICTING_SHARE * len(copies)):
        return
    first, *others = conflicts[0]
    second = next(other for other in others if other.label != first.label)
    raise DataError(
        f"{len(conflicts):,} images are in the set under two labels, such as {first.name} "
        f"({first.label!r}) and {second.name} ({second.label!r}). demur gives each image exactly "
        f"one class: keep one copy of each, or leave some out with {option('exclude')}."
    )


def _stray(images: FeatureSet, firsts: NDArray[np.intp]) -> NDArray[np.bool_]:
    thumbnails = images.output.thumbnail
    labels = [example.label or "" for example in images.examples]
    classes = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    dead = dead_frames(thumbnails, classes).numpy()

    # One image speaks for its near-duplicates, which would otherwise vouch for each other.
    rows = np.unique(firsts[~dead])
    rows = rows[np.argsort(images.digests[rows])]
    taps = images.output.rows(rows).each_tap
    sizes = torch.from_numpy(np.bincount(firsts)[rows])
    odd = outlying(thumbnails[rows].flatten(1), taps, classes[rows], sizes).numpy()
    return np.asarray(dead | np.isin(firsts, rows[odd]))


def _log_groups(before: Sequence[Example], after: Sequence[Example]) -> None:
    pairs = zip(before, after, strict=True)
    sizes = Counter(new.group for old, new in pairs if new.group != old.group)
    if sizes:
        log.info(
            "%d of %d images are near-duplicates, in %d groups that each count once. If that is "
            "wrong, give the groups with %s or a `group` column.",
            sizes.total(),
            len(after),
            len(sizes),
            option("group_by"),
        )
