"""What is kept of a regression's answers, since a dense output is too large to keep for a set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from demur.datasets.example import Example
from demur.datasets.regression_targets import target_of
from demur.tasks.regression.intervals import IntervalScores
from demur.uncertainty.decision import Floats, Mask


@dataclass(frozen=True)
class Sums:
    """Sums over the places whose target is known. Each is [images, outputs]."""

    places: Floats
    squared_error: Floats
    nll: Floats
    covered: Floats
    width: Floats

    @classmethod
    def of(cls, scores: IntervalScores, examples: Sequence[Example]) -> Self:
        """Compare some answers with their targets.

        Raises:
            DataError: A target does not fit the network's output.
        """
        images, *shape = scores.mean.shape
        targets = np.array([target_of(example, shape) for example in examples])
        errors = scores.mean - targets
        known = ~np.isnan(errors)
        variances = scores.variances["calibrated"]
        half_widths = scores.upper - scores.mean

        def total(values: NDArray[Any]) -> Floats:
            by_output = np.where(known, values, 0).reshape(images, shape[0], -1)
            return np.asarray(by_output.sum(2, np.float64))

        # An answer that is no number has been reported already, and its row will be dropped.
        with np.errstate(all="ignore"):
            squared_errors = errors**2
            nll = (np.log(2 * np.pi * variances) + squared_errors / variances) / 2
        return cls(
            places=total(known),
            squared_error=total(squared_errors),
            nll=total(nll),
            covered=total(np.abs(errors) <= half_widths),
            width=total(2 * half_widths),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of several sets as one."""
        return cls(
            places=np.concatenate([part.places for part in parts]),
            squared_error=np.concatenate([part.squared_error for part in parts]),
            nll=np.concatenate([part.nll for part in parts]),
            covered=np.concatenate([part.covered for part in parts]),
            width=np.concatenate([part.width for part in parts]),
        )

    def rows(self, which: Mask) -> Self:
        """Select some images."""
        return type(self)(
            places=self.places[which],
            squared_error=self.squared_error[which],
            nll=self.nll[which],
            covered=self.covered[which],
            width=self.width[which],
        )
