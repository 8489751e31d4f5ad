"""Turn the rates that a user asks for into thresholds, or say why the images cannot show them."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pydantic import ValidationError

from demur.bundle.manifest import DEFAULT_FALSE_ALARM_RATE, PAPER_THRESHOLD, Guarantees
from demur.datasets.labels import FOREIGN, Classes, some
from demur.errors import DataError, DemurError
from demur.evaluation.scoring import Scored
from demur.export.fitting.splits import Supply
from demur.uncertainty import risk_control as thresholds
from demur.uncertainty.risk_control import GRID, Floats, TooFewImagesError

log = logging.getLogger("demur")


def parse_targets(given: dict[str, Any], earlier: Guarantees | None = None) -> Guarantees:
    """Earlier targets are kept for a threshold that `given` leaves alone."""
    if misplaced := given.keys() & {"target", "coverage"}:
        raise DemurError(f"--{min(misplaced)} is for --task regression.")
    if unknown := given.keys() - Guarantees.model_fields.keys():
        raise DemurError(f"There is no option {some(unknown)}.")
    if earlier:
        kept = {"false_alarm_rate"} if given.keys() - {"false_alarm_rate"} else None
        given = earlier.model_dump(include=kept) | given
    try:
        targets = Guarantees.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        option = str(fault["loc"][0]).replace("_", "-")
        raise DemurError(
            f"--{option} is a share between 0 and 1, such as 0.01 or 1%, not {fault['input']}."
        ) from None
    if targets.gamma is not None and targets.choose_gamma:
        raise DemurError("--gamma fixes the threshold that the --max options choose: give one.")
    if earlier and earlier.choose_gamma and kept:
        dropped = earlier.model_dump(
            exclude_defaults=True, exclude=kept | set(targets.model_fields_set)
        )
        if dropped:
            log.warning("The new bundle no longer promises %s.", dropped)
    return targets


def check_targets(targets: Guarantees, classes: Classes) -> None:
    try:
        classes.indices(set(targets.max_miss))
    except DataError:
        raise DataError(
            f"--max-miss names {some(targets.max_miss)}, but the classes are {some(classes.names)}."
        ) from None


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
    targets: Guarantees, scored: Scored, planning: Floats, classes: Classes, supply: Supply
) -> float:
    """The most lenient that bounds the errors or, with only a budget, the strictest within it."""
    if not targets.choose_gamma:
        return PAPER_THRESHOLD if targets.gamma is None else targets.gamma
    confidence, wrong = scored.pmf.max(1), scored.wrong
    supplied = supply.images
    if targets.bound_errors and (supply.blank_rows or not scored.all_labelled or not planning.size):
        raise DataError(
            "The bundle's error rates (--max-error, --max-miss) need a label on every calibration "
            "image, since hard images are the ones that go unlabelled. Label them all, with "
            f"{FOREIGN} for those of no class, or give up those rates by fixing the threshold "
            "with --gamma."
        )
    safe = np.ones(len(GRID), bool)
    if rate := targets.max_error:
        rows = ~scored.unfamiliar
        with _explaining(f"--max-error {rate:g}", supplied):
            safe &= thresholds.safe_for_error(
                rate, confidence[rows], wrong[rows], planning, bool(targets.max_miss)
            )
    for name, rate in targets.max_miss.items():
        rows = scored.labels == classes.indices(set(targets.max_miss))[name]
        if not rows.any():
            raise DataError(f"--max-miss {name}={rate:g} needs calibration images of that class.")
        with _explaining(f"--max-miss {name}={rate:g}", supplied):
            safe &= thresholds.safe_for_misses(rate, confidence[rows], wrong[rows])
    if not safe.any():
        raise DataError("No threshold can be shown to meet both --max-error and --max-miss.")
    lenient = float(GRID[safe][-1])
    if not (rate := targets.max_flagged):
        return lenient
    with _explaining(f"--max-flagged {rate:g}", supplied):
        affordable = GRID[thresholds.safe_for_flags(rate, confidence, scored.unfamiliar)]
    if lenient > affordable[0]:
        raise DataError(
            f"Meeting the error rates flags {scored.at(lenient).flagged.mean():.1%} of "
            f"the images, which cannot be shown to be within --max-flagged {rate:g}."
        )
    return lenient if targets.bound_errors else float(affordable[0])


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
        raise DataError(f"More images are unlikely to show {option}: {cause}.") from None


def _supply(supplied: int, factor: float) -> str:
    return f"It would take about {math.ceil(supplied * factor):,} in place of {supplied:,}."
