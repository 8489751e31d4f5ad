"""The rule that flags an answer. Serving, export, evaluation and fusion all use this one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Scores:
    """What the rule reads, with a row for each image. Each task adds its own answer to this."""

    ood_score: Floats
    """How strange the image looks. Larger is stranger."""
    familiarity: Floats
    """The conformal p-value of that score."""

    @property
    def confidence(self) -> Floats | None:
        """How sure the answer is, where the task can say."""
        return None

    @property
    def finite(self) -> Mask:
        """Whether the image's row holds only numbers."""
        return np.isfinite(self.ood_score)


class Thresholds(NamedTuple):
    """Where the two tests cut. A test without a threshold is not made."""

    confidence: float | None = None
    """Below this, an answer is ambiguous."""
    familiarity: float | None = None
    """At or below this, an image is unfamiliar. It is therefore the false-alarm rate."""


class Flags(NamedTuple):
    """The reasons not to trust each answer."""

    ambiguous: Mask
    unfamiliar: Mask

    @property
    def outlier(self) -> Mask:
        """Whether there is any."""
        return self.ambiguous | self.unfamiliar


def decide(scores: Scores, thresholds: Thresholds) -> Flags:
    """Return which answers are ambiguous, and which images are unfamiliar."""
    ambiguous = np.zeros(len(scores.familiarity), bool)
    unfamiliar = np.zeros(len(scores.familiarity), bool)
    confidence = scores.confidence
    if confidence is not None and thresholds.confidence is not None:
        ambiguous = confidence < thresholds.confidence
    if thresholds.familiarity is not None:
        unfamiliar = scores.familiarity <= thresholds.familiarity
    return Flags(ambiguous, unfamiliar)
