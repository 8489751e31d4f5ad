"""Refuse at once a rate that so few images could not show, even if every answer were right."""

import math
from collections.abc import Sequence
from itertools import compress

from demur.bundle.manifest import Guarantees
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.splits import count_groups
from demur.errors import DataError
from demur.export.calibration.familiarity import check_rate_in_reach
from demur.export.fitting.sets import Supply
from demur.system.spelling import option
from demur.system.text import percent_at_least
from demur.uncertainty.risk_control import RISK, upper_bound

_MARGIN = 1.1
"""A few of the images will be flagged, and not count."""


def check_counts(
    guarantees: Guarantees, unseen: Sequence[Example], threshold_images: Sequence[Example]
) -> None:
    """Raise DataError if the images are too few for a rate over all classes.

    Args:
        guarantees: What must hold.
        unseen: The set that calibrates.
        threshold_images: The most of it that can set the confidence threshold.
    """
    supply = _supply(unseen)
    if guarantees.false_alarm_rate is not None:
        check_rate_in_reach(guarantees.false_alarm_rate, count_groups(unseen), supply)

    images = count_groups(threshold_images)
    if guarantees.max_error is not None:
        risk = RISK / 2 if guarantees.max_miss else RISK
        asked = option("max_error", guarantees.max_error)
        _check(asked, guarantees.max_error, images, supply, risk)
    if guarantees.max_flagged is not None:
        _check(
            option("max_flagged", guarantees.max_flagged), guarantees.max_flagged, images, supply
        )


def check_class_counts(
    guarantees: Guarantees,
    classes: Classes,
    unseen: Sequence[Example],
    threshold_images: Sequence[Example],
) -> None:
    """Raise DataError if one class has too few images for its rate of misses."""
    if not guarantees.max_miss:
        return
    labels = classes.indices_of(threshold_images)
    indices = classes.indices(set(guarantees.max_miss))
    for name, rate in guarantees.max_miss.items():
        members = list(compress(threshold_images, labels == indices[name]))
        if members:  # Otherwise the cause is no count, and is named later.
            _check(option("max_miss", {name: rate}), rate, count_groups(members), _supply(unseen))


def _check(asked: str, rate: float, images: int, supply: Supply, risk: float = RISK) -> None:
    least = float(upper_bound(0, images, risk))
    if least <= rate:
        return
    needed = math.ceil(math.log(risk) / math.log(1 - rate))
    raise DataError(
        f"There are too few calibration images to show {asked} with 95% confidence. {images:,} "
        f"would set the threshold, which at best can promise {percent_at_least(least)}. "
        f"{supply.advice(_MARGIN * needed / images)} It takes more if any are answered wrongly."
    )


def _supply(unseen: Sequence[Example]) -> Supply:
    return Supply(len(unseen), blank_rows=0, strays=frozenset())
