"""Which of a set's images may be measured, and which of those may support a bound or a verdict."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from demur.bundle.contents import AnyBundle
from demur.datasets.example import Example
from demur.datasets.ledger import AnyImages, Images, Role, one_per_group
from demur.errors import DataError
from demur.runtime.features import FeatureSet
from demur.runtime.screening import repeats_of_fitted
from demur.system.spelling import option
from demur.uncertainty.decision import Mask


def not_fitted(
    bundle: AnyBundle, images: FeatureSet, listed: Sequence[Example]
) -> tuple[Mask, list[str]]:
    """Return which images the bundle was not fitted on in any copy, and notes on the others.

    Args:
        bundle: The bundle to be measured.
        images: A set, whose near-duplicates have been given groups.
        listed: The set as the user gave it.

    Raises:
        DataError: There are none.
    """
    new = ~bundle.state.ledger.overlaps(images, Role.FITTING)
    if not new.any():
        raise DataError(
            f"The bundle {bundle.name} was fitted on these images, or on their groups, so they "
            "would flatter it: evaluate on others."
        )
    notes = []
    if not new.all():
        notes.append(f"Left out {np.sum(~new):,} images that the bundle was fitted on.")
    if all(example.group for example in listed):  # The user's own groups are believed.
        return new, notes

    repeats = np.zeros_like(new)
    repeats[new] = repeats_of_fitted(bundle.state.detector, images.rows(new))
    if not repeats.any():
        return new, notes
    new &= ~repeats
    advice = (
        f"If they only look alike, say which belong together with {option('group_by')} or a "
        "`group` column."
    )
    if not new.any():
        raise DataError(
            f"The bundle {bundle.name} was fitted on near-duplicates of these images, so they "
            f"would flatter it: evaluate on others. {advice}"
        )
    first = images.examples[int(repeats.argmax())].name
    notes.append(
        f"Left out {repeats.sum():,} near-duplicates of images that the bundle was fitted on, "
        f"such as {first}. {advice}"
    )
    return new, notes


def drop_calibrating(bundle: AnyBundle, images: AnyImages) -> tuple[AnyImages, list[str]]:
    """Return the images that did not calibrate the bundle, and a note if there were others."""
    reused = bundle.state.ledger.overlaps(images, Role.TUNING, Role.CALIBRATION)
    if not reused.any():
        return images, []
    note = (
        f"{reused.sum():,} of these images calibrated the bundle, so the figures may flatter it, "
        "and no bound or verdict rests on those images."
    )
    return images.rows(~reused), [note]


def drop_taught(
    bundle: AnyBundle, foreign: Mapping[str, AnyImages]
) -> tuple[dict[str, AnyImages], list[str]]:
    """Return the foreign sets without the examples that taught the flag, and notes on those.

    A set that has no other images is left out altogether.
    """
    untaught = {}
    notes = []
    for name, images in foreign.items():
        taught = bundle.state.ledger.overlaps(images, Role.FOREIGN)
        if taught.all():
            notes.append(
                f"Left out all of {name}, since the bundle's flag was taught with those images and "
                f"they would flatter it: give others with {option('foreign')}."
            )
            continue
        if taught.any():
            notes.append(
                f"Left out {taught.sum():,} images of {name} that taught the bundle's flag."
            )
        untaught[name] = images.rows(~taught)
    return untaught, notes


def named(images: Images, names: Collection[str]) -> Mask:
    """Return which images have one of these names."""
    return np.array([example.name in names for example in images.examples], bool)


def fair_sample(images: AnyImages, reviewed: Collection[str]) -> AnyImages:
    """Return one image of each group, without those that a review table names."""
    return one_per_group(images.rows(~named(images, reviewed)))


def vouched_for(labelled: Mask) -> tuple[Mask, list[str]]:
    """Return which images count as familiar, and a note if some do not.

    Among labelled images, those left blank are often junk.
    """
    if labelled.all() or not labelled.any():
        return np.ones_like(labelled), []
    note = (
        f"{np.sum(~labelled):,} images have no label, so they do not count towards the false "
        "alarms. Another promise gets a verdict only if their labels could not change it."
    )
    return labelled, [note]
