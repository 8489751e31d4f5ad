"""Refuse at once a rate that so few images could not show, even if every answer were right."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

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
    guarantees: Guarantees,
    unseen: Sequence[Example],
    threshold_images: Sequence[Example],
    slack: float = 1,
) -> None:
    """Raise DataError if the images are too few for a rate over all classes.

    Args:
        guarantees: What must hold.
        unseen: The set that calibrates.
        threshold_images: Those of it that are likely to set the confidence threshold.
        slack: How many times as many may do so in the end.
    """
    if guarantees.false_alarm_rate is not None:
        check_rate_in_reach(guarantees.false_alarm_rate, count_groups(unseen), _supply(unseen))

    trials = _Trials(count_groups(threshold_images), slack, _supply(unseen))
    if guarantees.max_error is not None:
        risk = RISK / 2 if guarantees.max_miss else RISK
        trials.check(option("max_error", guarantees.max_error), guarantees.max_error, risk)
    if guarantees.max_flagged is not None:
        trials.check(option("max_flagged", guarantees.max_flagged), guarantees.max_flagged)


def check_class_counts(
    guarantees: Guarantees,
    classes: Classes,
    unseen: Sequence[Example],
    threshold_images: Sequence[Example],
    slack: float = 1,
) -> None:
    """Raise DataError if one class has too few images for its rate of misses.

    The other arguments are those of `check_counts`.
    """
    if not guarantees.max_miss:
        return
    labels = classes.indices_of(threshold_images)
    indices = classes.indices(set(guarantees.max_miss))
    for name, rate in guarantees.max_miss.items():
        members = list(compress(threshold_images, labels == indices[name]))
        if members:  # Otherwise the cause is no count, and is named later.
            trials = _Trials(count_groups(members), slack, _supply(unseen))
            trials.check(option("max_miss", {name: rate}), rate)


class _Trials(NamedTuple):
    """The independent images that would test a rate."""

    images: int
    slack: float
    supply: Supply

    def check(self, asked: str, rate: float, risk: float = RISK) -> None:
        if upper_bound(0, self.images * self.slack, risk) <= rate:
            return
        least = float(upper_bound(0, self.images, risk))
        needed = _MARGIN * math.log(risk) / math.log(1 - rate)
        raise DataError(
            f"There are too few calibration images to show {asked} with 95% confidence. "
            f"{self.images:,} would set the threshold, which at best can promise "
            f"{percent_at_least(least)}. {self.supply.advice(needed / self.images)} It takes more "
            "if any are answered wrongly."
        )


def _supply(unseen: Sequence[Example]) -> Supply:
    return Supply(len(unseen), blank_rows=0, strays=frozenset())
