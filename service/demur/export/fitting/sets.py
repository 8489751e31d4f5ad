"""The sets that the user gave, sorted into the images that are familiar and those that are not."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.labels import FOREIGN, UNLABELLED, class_counts
from demur.datasets.layouts import (
    FOR_CALIBRATION,
    FOR_FITTING,
    advice_on_test_set,
    best_split,
    can_calibrate,
    find_validation_set,
)
from demur.errors import DataError
from demur.system.spelling import option

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Sets:
    """The images that the user gave."""

    data: list[Example]
    calibration: list[Example] | None
    """None where the network never saw `data`, which must then calibrate too."""
    foreign: list[Example] = field(default_factory=list)
    """Those given apart. The other sets may hold more, under the label `(foreign)`."""

    @property
    def examples(self) -> list[Example]:
        """Those of `data` and `calibration`."""
        return self.data + (self.calibration or [])

    @property
    def labels(self) -> set[str]:
        """The labels that may name a class."""
        return {example.label for example in self.examples if example.label} - {FOREIGN}

    @property
    def unseen(self) -> list[Example]:
        """The set that the calibration images come from."""
        return self.data if self.calibration is None else self.calibration

    @property
    def all_foreign(self) -> list[Example]:
        """Every image that must be flagged."""
        labelled = [example for example in self.examples if example.label == FOREIGN]
        return labelled + self.foreign


@dataclass(frozen=True)
class Supply:
    """What calibration must know of the set that its images came from."""

    images: int
    """The size of the set that the user would have to enlarge to calibrate on more."""
    blank_rows: int
    strays: frozenset[Example]

    def advice(self, factor: float) -> str:
        """Say how large the set must be to give this many times the calibration images."""
        needed = math.ceil(self.images * factor)
        return f"It would take about {needed:,} in place of {self.images:,}."


def open_sets(
    data: Data, calibration: Data | None, unseen: bool, read: Callable[[Data], list[Example]]
) -> Sets:
    """List the images to fit on and those to calibrate on.

    Args:
        data: What the user gave to fit on.
        calibration: What the user gave to calibrate on, if anything.
        unseen: Whether the network saw none of `data`.
        read: Lists one set.

    Raises:
        DataError: A set cannot be read, or there are no images that the network never saw.
    """
    data, validation = find_validation_set(data, calibration)
    listed = read(data)
    examples = best_split(listed, FOR_FITTING)
    if calibration is not None:
        return Sets(examples, best_split(read(calibration), FOR_CALIBRATION))

    fitted = set(examples)
    held_out = [row for row in listed if row.split == "validation" and row not in fitted]
    if validation is not None:
        beside = best_split(read(validation), FOR_CALIBRATION)
        if can_calibrate(validation, beside, examples, unseen):
            held_out += beside
    if held_out:
        return Sets(examples, held_out)
    if unseen:
        return Sets(examples, None)
    raise DataError(
        "Calibration needs images that the network never saw; on its own training images it "
        f"looks surer than it is. Give them with {option('calibration')}, keep them in val/ beside "
        f"train/, or pass {option('unseen')} if the network was trained on none of "
        f"{option('data')}.{advice_on_test_set(data, listed)}"
    )


def familiar_rows(examples: list[Example], classes: Classes | None) -> tuple[list[Example], int]:
    """Return the images that may widen what is familiar, and how many were left blank.

    Beside labelled rows, a blank one is often an image that no label fitted.

    Args:
        examples: One set.
        classes: None for regression, whose labels are its targets.

    Raises:
        DataError: The set has no image that is known to be familiar.
    """
    rows = [example for example in examples if example.label != FOREIGN]
    if not rows:
        raise DataError(f"Every image is labelled {FOREIGN}: give familiar images too.")
    if classes is None:
        filled = [example.target is not None for example in rows]
    else:
        log.info("%s", class_counts(examples))
        filled = (classes.indices_of(rows) != UNLABELLED).tolist()

    if not any(filled) and len(rows) < len(examples):
        raise DataError(
            f"The only label in this set is {FOREIGN}, so its other images may be familiar or "
            "merely not yet looked at. Label the familiar ones, or list them in a set of their own "
            f"and give the foreign ones with {option('foreign')}."
        )
    if all(filled) or not any(filled):
        return rows, 0
    blank_rows = filled.count(False)
    log.warning(
        "Left out %d images without a label, such as %s: they may be of other things.",
        blank_rows,
        rows[filled.index(False)].name,
    )
    return [row for row, kept in zip(rows, filled, strict=True) if kept], blank_rows
