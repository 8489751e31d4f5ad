"""The stored form of a regression: its manifest, and its part of head.npz."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field

from demur.bundle.manifest import Manifest, Rate, Record
from demur.bundle.serialisation import Arrays, Schema, Stored
from demur.bundle.state import KRONECKER, State, read_common_state, reader_for
from demur.runtime.mc_dropout import DropoutSettings
from demur.uncertainty.intervals import RESIDUAL_LEVELS, ConformalIntervals, ErrorVariance
from demur.uncertainty.laplace.covariance import KroneckerCovariance

DEFAULT_COVERAGE = 0.9


class Regression(Record):
    """The figures are from the unseen, independent images that set the intervals."""

    shape: list[int] = Field(description="Of one output. The labels name its first axis.")
    columns: list[str] = Field(description="The headings of the targets in tables.")
    coverage: Rate
    images: int
    rmse: list[float] = Field(description="For each label.")
    width: list[float] = Field(description="The interval's mean, for each label.")
    prior_precision: float | None = Field(
        description="Of the last layer's weights; null unless that layer is linear."
    )


class RegressionManifest(Manifest):
    """The manifest of a bundle that gives each image some numbers, with intervals."""

    task: Literal["regression"] = "regression"
    dropout: DropoutSettings
    regression: Regression

    @property
    def output_size(self) -> int:
        """How many numbers one answer has."""
        return math.prod(self.regression.shape)


_INTERVALS = Schema(
    ConformalIntervals,
    variance=Schema(ErrorVariance, weights=Stored("weights", "residual_levels terms outputs")),
    scores=Stored("scores", "calibration_images outputs"),
)


@dataclass(frozen=True)
class RegressionState(State):
    """What a regression has learnt from images."""

    intervals: ConformalIntervals
    last_layer: KroneckerCovariance | None
    """Only a network whose last layer is linear has one."""

    @classmethod
    def read(cls, manifest: RegressionManifest, arrays: Arrays) -> Self:
        """Return the state in the contents of head.npz.

        Raises:
            MalformedError: An array is missing, or does not fit the manifest.
        """
        reader = reader_for(manifest.layout, len(manifest.labels), arrays).with_lengths(
            residual_levels=len(RESIDUAL_LEVELS), calibration_images=manifest.regression.images
        )
        common = read_common_state(manifest, reader)
        last_layer = None
        if manifest.regression.prior_precision is not None:
            last_layer = KRONECKER.read(reader, "kronecker")
        return cls(
            detector=common.detector,
            ledger=common.ledger,
            correction=common.correction,
            intervals=_INTERVALS.read(reader, "intervals"),
            last_layer=last_layer,
        )

    def arrays(self) -> Arrays:
        arrays = super().arrays() | _INTERVALS.write(self.intervals, "intervals")
        if self.last_layer is not None:
            arrays |= KRONECKER.write(self.last_layer, "kronecker")
        return arrays
