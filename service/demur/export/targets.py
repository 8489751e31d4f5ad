"""Turn the rates that a user asks for into thresholds, or say why the images cannot show them."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from demur.errors import DataError, DemurError
from demur.images.labels import UNLABELLED
from demur.manifest import DEFAULT_FALSE_ALARM_RATE, PAPER_THRESHOLD, OperatingPoint, Targets
from demur.uncertainty import thresholds
from demur.uncertainty.thresholds import GRID, Floats, Mask, TooFewImagesError

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Evidence:
    """The answers on the independent images that set the thresholds."""

    confidence: Floats
    predicted: NDArray[np.intp]
    labels: NDArray[np.intp]
    unfamiliar: Mask

    def accepted_errors(self, threshold: float) -> Mask:
        """Whether each accepted, labelled answer is wrong."""
        counted = (self.confidence >= threshold) & ~self.unfamiliar & (self.labels != UNLABELLED)
        return np.asarray(self.predicted[counted] != self.labels[counted])

    def operating_point(self, threshold: float) -> OperatingPoint:
        wrong = self.accepted_errors(threshold)
        return OperatingPoint(
            threshold=threshold,
            flagged=float(np.mean((self.confidence < threshold) | self.unfamiliar)),
            error=float(wrong.mean()) if wrong.size else None,
        )


def parse_targets(options: dict[str, Any], earlier: Targets | None = None) -> Targets:
    """Take the targets out of `options`. What sets a threshold that they leave alone is kept."""
    given = {name: options.pop(name) for name in Targets.model_fields if name in options}
    if earlier:
        kept = {"false_alarm_rate"} if given.keys() - {"false_alarm_rate"} else None
        given = earlier.model_dump(include=kept) | given
    try:
        targets = Targets.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        option = str(fault["loc"][0]).replace("_", "-")
        raise DemurError(
            f"--{option} is a share between 0 and 1, such as 0.01 or 1%, not {fault['input']}."
        ) from None
    if targets.gamma is not None and (targets.max_error or targets.max_miss or targets.max_flagged):
        raise DemurError("--gamma fixes the threshold that the --max options choose: give one.")
    return targets


def familiarity_threshold(requested: float | None, independent: int, supplied: int) -> float:
    """A p-value is at least 1 / (n + 1), so a rate below that would never flag anything."""
    rate, least = requested or DEFAULT_FALSE_ALARM_RATE, 1 / (independent + 1)
    if rate >= least:
        return rate
    needed = math.ceil(1 / rate - 1e-9) - 1
    shortfall = (
        f"A false-alarm rate of {rate * 100:g}% takes {needed:,} independent images to set the "
        f"threshold, and there are {independent:,}. {_supply(supplied, needed / independent)}"
    )
    if requested:
        raise DataError(shortfall)
    log.warning("%s Until then it is %.1f%%.", shortfall, least * 100)
    return least


def confidence_threshold(
    targets: Targets, evidence: Evidence, planning: Floats, names: list[str], supplied: int
) -> float:
    """The most lenient that bounds the errors or, with only a budget, the strictest within it."""
    if not (targets.max_error or targets.max_miss or targets.max_flagged):
        return PAPER_THRESHOLD if targets.gamma is None else targets.gamma
    labelled, wrong = evidence.labels != UNLABELLED, evidence.predicted != evidence.labels
    if (targets.max_error or targets.max_miss) and not (labelled.any() and planning.size):
        raise DataError(
            "--max-error and --max-miss need labelled calibration images. To do without them, "
            "fix the threshold with --gamma."
        )
    safe = np.ones(len(GRID), bool)
    if rate := targets.max_error:
        rows = labelled & ~evidence.unfamiliar
        with _explaining(f"--max-error {rate:g}", supplied):
            safe &= thresholds.safe_for_error(
                rate, evidence.confidence[rows], wrong[rows], planning, bool(targets.max_miss)
            )
    for name, rate in targets.max_miss.items():
        rows = evidence.labels == names.index(name)
        if not rows.any():
            raise DataError(f"--max-miss {name}={rate:g} needs calibration images of that class.")
        with _explaining(f"--max-miss {name}={rate:g}", supplied):
            safe &= thresholds.safe_for_misses(rate, evidence.confidence[rows], wrong[rows])
    if not safe.any():
        raise DataError("No threshold can be shown to meet both --max-error and --max-miss.")
    lenient = float(GRID[safe][-1])
    if not (rate := targets.max_flagged):
        return lenient
    with _explaining(f"--max-flagged {rate:g}", supplied):
        affordable = GRID[thresholds.safe_for_flags(rate, evidence.confidence, evidence.unfamiliar)]
    if lenient > affordable[0]:
        raise DataError(
            f"Meeting the error rates flags {evidence.operating_point(lenient).flagged:.1%} of "
            f"the images, which cannot be shown to be within --max-flagged {rate:g}."
        )
    return lenient if targets.max_error or targets.max_miss else float(affordable[0])


@contextmanager
def _explaining(option: str, supplied: int) -> Iterator[None]:
    try:
        yield
    except TooFewImagesError as shortfall:
        raise DataError(
            f"There are too few calibration images to show {option} with 95% confidence. "
            + _supply(supplied, shortfall.factor)
        ) from None
    except DataError as cause:
        raise DataError(f"No number of images like these would show {option}: {cause}.") from None


def _supply(supplied: int, factor: float) -> str:
    return f"It would take about {math.ceil(supplied * factor):,} in place of {supplied:,}."
