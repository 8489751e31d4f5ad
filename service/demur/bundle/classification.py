"""The stored form of a classifier: its manifest, and its part of head.npz."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from demur.bundle.manifest import FamiliarityThreshold, Fitting, Flag, Manifest, RateKind, Record
from demur.bundle.serialisation import ArrayReader, Arrays, Schema, Stored, as_array
from demur.bundle.state import (
    KRONECKER,
    State,
    detector_arrays,
    read_common_state,
    read_detector,
    reader_for,
)
from demur.datasets.classes import Classes
from demur.runtime.backbone import Layout
from demur.uncertainty.decision import Thresholds
from demur.uncertainty.laplace.covariance import (
    BlockCovariance,
    CovarianceForm,
    FullCovariance,
    form_of,
)
from demur.uncertainty.laplace.posterior import InnerCovariance, Posterior
from demur.uncertainty.ood.detector import OODDetector

PAPER_THRESHOLD = 0.9
MAX_CLASSES_COUNTED = 50
_FIRST_STAGE = "first_stage."
"""What the keys of a cascade's small network start with."""


class CovarianceFitting(Fitting):
    covariance: CovarianceForm
    layers: int = Field(default=1, description="How many of the last layers are uncertain.")


class Sampling(Record):
    """The default method draws logits from N(mean, scale × covariance) and divides by T."""

    seed: int = 0
    samples: int = 1000
    prior_precision: float = 1.0
    scale: float = 1.0
    temperature: float = 1.0


class ClassifierThresholds(FamiliarityThreshold):
    confidence: float = Field(description="Below this, an answer is `ambiguous`.")

    def for_deciding(self) -> Thresholds:
        """Return these as `decide` takes them."""
        return Thresholds(self.confidence, self.familiarity)


class OperatingPoint(Record):
    threshold: float
    flagged: float = Field(description="The share of images flagged, for either reason.")
    error: float | None = Field(description="Among accepted answers; null if it is unknown.")


class Calibration(Record):
    """Measured on the out-of-sample answers, of independent images, that set the threshold."""

    kind: RateKind = "held-out"
    images: int
    labelled: int
    blank_rows: int = Field(default=0, description="Left out for want of a label that others had.")
    grouped: bool = Field(description="Whether each image stands for a group.")
    accuracy: float | None
    error_bound: float | None = Field(
        description="On the error among accepted answers, with 95% confidence; null if none holds."
    )
    operating_points: list[OperatingPoint]
    softmax_temperature: float = Field(description="Of plain temperature scaling, the baseline.")
    common_classes: list[int] = Field(
        default=[], description="Those that metrics name, where there are too many to name all."
    )


class Quantisation(Record):
    """How the int8 graph compares with the float32 one, on unseen images."""

    images: int
    changed: float = Field(description="The share of images whose best guess differs.")
    changed_flags: float | None = Field(
        default=None, description="The share whose `outlier` differs. 0.1.0 did not measure it."
    )
    accuracy_loss: float | None = Field(description="Null unless every image had a label.")


class FirstStage(Record):
    """A cascade's small network. The other fields are of the large one, or of the whole."""

    layout: Layout
    fitting: CovarianceFitting
    sampling: Sampling
    flag: Flag
    passing_on: ClassifierThresholds = Field(
        description="An image that these would flag goes on to the large network."
    )
    passed_on: float = Field(description="The share of the calibration images that did.")


class ClassifierManifest(Manifest):
    """The manifest of a bundle that gives each image one class."""

    task: Literal["classification"] = "classification"
    synsets: list[str] = Field(default=[], description="Other ids for the labels, as ImageNet's.")
    fitting: CovarianceFitting
    sampling: Sampling
    thresholds: ClassifierThresholds
    calibration: Calibration
    quantisation: Quantisation | None = None
    first_stage: FirstStage | None = None

    @property
    def classes(self) -> Classes:
        """The labels, with the means to find one by any of its names."""
        return Classes(self.labels, self.synsets)

    @property
    def expected_flags(self) -> dict[str, float]:
        shares = super().expected_flags
        for point in self.calibration.operating_points:
            if point.threshold == self.thresholds.confidence:
                shares["ambiguous"] = max(0.0, point.flagged - shares["unfamiliar"])
        return shares


_COVARIANCES: dict[CovarianceForm, Schema[Any]] = {
    "blocks": Schema(
        BlockCovariance,
        eigenvalues=Stored("eigenvalues", "outputs inputs"),
        eigenvectors=Stored("eigenvectors", "inputs outputs inputs"),
    ),
    "kronecker": KRONECKER,
    "full": Schema(
        FullCovariance,
        eigenvalues=Stored("eigenvalues", "parameters"),
        eigenvectors=Stored("eigenvectors", "inputs outputs parameters"),
    ),
}
_INNER_COVARIANCE = Schema(
    InnerCovariance,
    input_values=Stored("input_values", "layer_inputs"),
    input_vectors=Stored("input_vectors", "layer_inputs layer_inputs"),
    output_values=Stored("output_values", "layer_outputs"),
    output_vectors=Stored("output_vectors", "layer_outputs layer_outputs"),
)


@dataclass(frozen=True)
class FirstStageState:
    """What a cascade's small network has learnt from images."""

    posterior: Posterior
    detector: OODDetector


@dataclass(frozen=True)
class ClassifierState(State):
    """What a classifier has learnt from images."""

    posterior: Posterior
    true_probabilities: NDArray[np.float32]
    """What each labelled calibration image's own class got, descending."""
    first_stage: FirstStageState | None = None

    @classmethod
    def read(cls, manifest: ClassifierManifest, arrays: Arrays) -> Self:
        """Return the state in the contents of head.npz.

        Raises:
            MalformedError: An array is missing, or does not fit the manifest.
        """
        reader = reader_for(manifest.layout, len(manifest.labels), arrays)
        reader = reader.with_lengths(labelled=manifest.calibration.labelled)
        common = read_common_state(manifest, reader)
        return cls(
            detector=common.detector,
            ledger=common.ledger,
            correction=common.correction,
            posterior=_read_posterior(manifest.fitting, reader),
            true_probabilities=reader.array("true_probabilities", "labelled"),
            first_stage=_read_first_stage(manifest, arrays),
        )

    def arrays(self) -> Arrays:
        arrays = super().arrays() | _posterior_arrays(self.posterior)
        arrays["true_probabilities"] = self.true_probabilities
        if self.first_stage is not None:
            own = _posterior_arrays(self.first_stage.posterior)
            own |= detector_arrays(self.first_stage.detector)
            arrays |= {_FIRST_STAGE + key: array for key, array in own.items()}
        return arrays


def _read_first_stage(manifest: ClassifierManifest, arrays: Arrays) -> FirstStageState | None:
    stage = manifest.first_stage
    if stage is None:
        return None
    keys = [key for key in arrays if key.startswith(_FIRST_STAGE)]
    own = {key.removeprefix(_FIRST_STAGE): arrays[key] for key in keys}
    reader = reader_for(stage.layout, len(manifest.labels), own)
    posterior = _read_posterior(stage.fitting, reader)
    return FirstStageState(posterior, read_detector(stage.flag, reader))


def _read_posterior(fitting: CovarianceFitting, reader: ArrayReader) -> Posterior:
    form = fitting.covariance
    weights = [reader.tensor("weights", "outputs inputs")]
    last = _COVARIANCES[form].read(reader, form)
    published = _COVARIANCES["blocks"].read(reader, "blocks") if form == "full" else None

    inner = []
    for depth in range(1, fitting.layers):
        layer = reader.with_lengths(layer_outputs=weights[-1].shape[1] - 1)
        weights.append(layer.tensor(f"inner{depth}.weights", "layer_outputs layer_inputs"))
        inner.append(_INNER_COVARIANCE.read(layer, f"inner{depth}"))
    return Posterior(weights, last, inner, published)


def _posterior_arrays(posterior: Posterior) -> Arrays:
    form = form_of(posterior.last)
    arrays = {"weights": as_array(posterior.weights[0])}
    arrays |= _COVARIANCES[form].write(posterior.last, form)
    if posterior.published is not None:
        arrays |= _COVARIANCES["blocks"].write(posterior.published, "blocks")
    for depth, covariance in enumerate(posterior.inner, start=1):
        arrays[f"inner{depth}.weights"] = as_array(posterior.weights[depth])
        arrays |= _INNER_COVARIANCE.write(covariance, f"inner{depth}")
    return arrays
