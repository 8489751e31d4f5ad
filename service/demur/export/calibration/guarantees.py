"""Turn the rates that a user asks for into a threshold, or say why the images cannot show them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from pydantic import ValidationError

from demur.bundle.classification import PAPER_THRESHOLD
from demur.bundle.manifest import Guarantees
from demur.datasets.classes import Classes
from demur.datasets.labels import FOREIGN, quote_some
from demur.errors import DataError, DemurError
from demur.evaluation.scoring import Scored
from demur.export.config import SharedOptions
from demur.export.fitting.sets import Supply
from demur.system.spelling import option
from demur.uncertainty import risk_control
from demur.uncertainty.decision import Floats, Mask
from demur.uncertainty.risk_control import THRESHOLD_GRID, TooFewImagesError

_FAMILIARITY_RATE = "false_alarm_rate"

log = logging.getLogger("demur")


def parse_guarantees(options: SharedOptions, earlier: Guarantees | None = None) -> Guarantees:
    """Return the rates to promise. Earlier ones are kept for a threshold that is left alone.

    Raises:
        DemurError: A rate is no share, or two contradict each other.
    """
    given = {
        name: value for name, value in options.given().items() if name in Guarantees.model_fields
    }
    sets_gamma = bool(given.keys() - {_FAMILIARITY_RATE})
    kept = {}
    if earlier is not None:
        kept = earlier.model_dump(include={_FAMILIARITY_RATE} if sets_gamma else None)
    try:
        guarantees = Guarantees.model_validate(kept | given)
    except ValidationError as error:
        fault = error.errors()[0]
        name = option(str(fault["loc"][0]))
        raise DemurError(
            f"{name} is a share between 0 and 1, such as 0.01 or 1%, not {fault['input']}."
        ) from error
    if guarantees.gamma is not None and guarantees.chooses_gamma:
        raise DemurError(
            f"{option('gamma')} fixes the threshold that {option('max_error')}, "
            f"{option('max_miss')} and {option('max_flagged')} choose: give one."
        )

    if earlier is not None and earlier.chooses_gamma and sets_gamma:
        dropped = earlier.model_dump(exclude_defaults=True, exclude={_FAMILIARITY_RATE, *given})
        if dropped:
            log.warning("The new bundle no longer promises %s.", dropped)
    return guarantees


def check_named_classes(guarantees: Guarantees, classes: Classes) -> None:
    """Raise DataError if a rate is promised for a class that there is not."""
    try:
        classes.indices(set(guarantees.max_miss))
    except DataError as error:
        raise DataError(
            f"{option('max_miss')} names {quote_some(guarantees.max_miss)}, but the classes are "
            f"{quote_some(classes.names)}."
        ) from error


def confidence_threshold(
    guarantees: Guarantees, scored: Scored, planning: Floats, classes: Classes, supply: Supply
) -> float:
    """Return the most lenient threshold that bounds the errors, or the strictest within a budget.

    Args:
        guarantees: What must hold.
        scored: The answers on unseen, independent images.
        planning: Other images' confidences, which say what thresholds are worth testing.
        classes: What the labels name.
        supply: Where the images came from.

    Raises:
        DataError: These images cannot show the rates.
    """
    if not guarantees.chooses_gamma:
        return PAPER_THRESHOLD if guarantees.gamma is None else guarantees.gamma
    some_unlabelled = supply.blank_rows > 0 or not scored.all_labelled or planning.size == 0
    if guarantees.bounds_errors and some_unlabelled:
        raise DataError(
            f"The bundle's error rates ({option('max_error')}, {option('max_miss')}) need a label "
            "on every calibration image, since hard images are the ones that go unlabelled. Label "
            f"them all, with {FOREIGN} for those of no class, or give up those rates by fixing the "
            f"threshold with {option('gamma')}."
        )
    safe = _safe_thresholds(guarantees, scored, planning, classes, supply)
    most_lenient = float(THRESHOLD_GRID[safe][-1])
    budget = guarantees.max_flagged
    if budget is None:
        return most_lenient

    asked = option("max_flagged", budget)
    with _explaining(asked, supply):
        affordable = risk_control.safe_for_flags(budget, scored.confidence, scored.unfamiliar)
    strictest = float(THRESHOLD_GRID[affordable][0])
    if most_lenient > strictest:
        raise DataError(
            f"Meeting the error rates flags {scored.at(most_lenient).flagged.mean():.1%} of "
            f"the images, which cannot be shown to be within {asked}."
        )
    return most_lenient if guarantees.bounds_errors else strictest


def _safe_thresholds(
    guarantees: Guarantees, scored: Scored, planning: Floats, classes: Classes, supply: Supply
) -> Mask:
    """Return which thresholds of the grid are shown to keep every rate of errors."""
    safe = np.ones(len(THRESHOLD_GRID), bool)
    if guarantees.max_error is not None:
        familiar = scored.rows(~scored.unfamiliar)
        with _explaining(option("max_error", guarantees.max_error), supply):
            safe &= risk_control.safe_for_error(
                guarantees.max_error,
                familiar.confidence,
                familiar.wrong,
                planning,
                bool(guarantees.max_miss),
            )
    indices = classes.indices(set(guarantees.max_miss))
    for name, rate in guarantees.max_miss.items():
        asked = option("max_miss", {name: rate})
        members = scored.rows(scored.labels == indices[name])
        if len(members) == 0:
            raise DataError(f"{asked} needs calibration images of that class.")
        with _explaining(asked, supply):
            safe &= risk_control.safe_for_misses(rate, members.confidence, members.wrong)
    if not safe.any():
        raise DataError(
            f"No threshold can be shown to meet both {option('max_error')} and "
            f"{option('max_miss')}."
        )
    return safe


@contextmanager
def _explaining(asked: str, supply: Supply) -> Iterator[None]:
    """Say of a rate that cannot be shown whether more images would help."""
    try:
        yield
    except TooFewImagesError as shortfall:
        raise DataError(
            f"There are too few calibration images to show {asked} with 95% confidence. "
            + supply.advice(shortfall.factor)
        ) from shortfall
    except DataError as cause:
        raise DataError(f"More images are unlikely to show {asked}: {cause}.") from cause
