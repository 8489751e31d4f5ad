"""Which of a set's images may be measured, and which of those may support a bound or a verdict."""

from collections.abc import Collection

import numpy as np

from demur.bundle.contents import AnyBundle
from demur.datasets.ledger import AnyImages, Images, Role, one_per_group
from demur.errors import DataError
from demur.uncertainty.decision import Mask


def drop_fitted(bundle: AnyBundle, images: AnyImages) -> tuple[AnyImages, list[str]]:
    """Return the images that the bundle was not fitted on, and a note if there were others.

    Raises:
        DataError: None are left.
    """
    fitted = bundle.state.ledger.overlaps(images, Role.FITTING)
    if fitted.all():
        raise DataError(
            f"The bundle {bundle.name} was fitted on these images, or on their groups, so they "
            "would flatter it: evaluate on others."
        )
    if not fitted.any():
        return images, []
    note = f"Left out {fitted.sum():,} images that the bundle was fitted on."
    return images.rows(~fitted), [note]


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
