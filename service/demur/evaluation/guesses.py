"""What is kept of a classifier's PMFs, which are too large to keep for a whole set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from demur.datasets.labels import UNLABELLED
from demur.evaluation.metrics import Labels, doubt
from demur.uncertainty.decision import Floats, Mask

Rows = Mask | NDArray[np.intp]
"""A choice of images, by a mask or by their indices."""


@dataclass(frozen=True)
class Guesses:
    """One method's answers, with an entry for each image."""

    best: Labels
    """The likeliest class."""
    confidence: Floats
    doubt: Floats
    """1 − confidence, which keeps its precision near zero."""
    true_probability: Floats
    """That of the image's own class. NaN where it has no label."""

    @classmethod
    def of(cls, pmf: Floats, labels: Labels) -> Self:
        """Reduce the PMFs of some images, [B, M]."""
        of_labels = pmf[np.arange(len(labels)), labels]
        return cls(
            best=pmf.argmax(1),
            confidence=pmf.max(1),
            doubt=doubt(pmf),
            true_probability=np.where(labels == UNLABELLED, np.nan, of_labels),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of several sets as one."""
        return cls(
            best=np.concatenate([part.best for part in parts]),
            confidence=np.concatenate([part.confidence for part in parts]),
            doubt=np.concatenate([part.doubt for part in parts]),
            true_probability=np.concatenate([part.true_probability for part in parts]),
        )

    def rows(self, which: Rows) -> Self:
        """Select some images."""
        return type(self)(
            best=self.best[which],
            confidence=self.confidence[which],
            doubt=self.doubt[which],
            true_probability=self.true_probability[which],
        )
