"""What manifest.json says about a bundle."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from demur.datasets.labels import Classes
from demur.images.preprocessing import Preprocessing

FORMAT = 2
PAPER_THRESHOLD = 0.9
DEFAULT_FALSE_ALARM_RATE = 0.01
MOST_CLASSES_COUNTED = 50

CovarianceForm = Literal["blocks", "kronecker", "full"]
Task = Literal["classification", "regression"]
Precision = Literal["float32", "int8"]
Rate = Annotated[float, Field(gt=0, lt=1)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Fitting(Record):
    covariance: CovarianceForm
    images: int = Field(description="How many images the covariance was fitted on.")
    layers: int = Field(default=1, description="How many of the last layers are uncertain.")

    @property
    def forms(self) -> list[str]:
        """The form for `method=votes`, which follows eq. 17, and last that for the default."""
        return ["blocks", "full"] if self.covariance == "full" else [self.covariance]


class Sampling(Record):
    """The default method draws logits from N(mean, scale × covariance) and divides by T."""

    seed: int = 0
    samples: int = 1000
    prior_precision: float = 1.0
    scale: float = 1.0
    temperature: float = 1.0


class Thresholds(Record):
    confidence: float = Field(
        default=PAPER_THRESHOLD, description="Below this, an answer is `ambiguous`."
    )
    familiarity: float = Field(
        default=DEFAULT_FALSE_ALARM_RATE,
        description="At or below this, an image is `unfamiliar`. It bounds the false-alarm rate.",
    )


class Guarantees(Record):
    """What was asked for. A bundle is written only if every rate here was shown to hold."""

    false_alarm_rate: Rate | None = None
    gamma: Annotated[float, Field(ge=0, le=1)] | None = None
    max_error: Rate | None = None
    max_miss: dict[str, Rate] = {}
    max_flagged: Rate | None = None

    @property
    def bound_errors(self) -> bool:
        return bool(self.max_error or self.max_miss)

    @property
    def choose_gamma(self) -> bool:
        return self.bound_errors or self.max_flagged is not None


class OperatingPoint(Record):
    threshold: float
    flagged: float = Field(description="The share of images flagged, for either reason.")
    error: float | None = Field(description="Among accepted answers; null if it is unknown.")


class Calibration(Record):
    """Measured on the unseen, independent images that set the thresholds."""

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


class Dropout(Record):
    """MC dropout, and whether ADF can carry noise through it."""

    adf: bool
    rate: float = 0.05
    passes: int = 32
    seed: int = 0
    temperature: float = Field(default=1.0, description="Divides a classifier's logits for ADF.")
    layers: int = Field(description="How many of the last layers have their input dropped.")
    channels: int = Field(description="The width of a pass's mask.")
    largest: int = Field(description="The most values that one pass has in any tensor.")


class Quantisation(Record):
    """How the int8 graph compares with the float32 one, on unseen images."""

    images: int
    changed: float = Field(description="The share of images whose best guess differs.")
    accuracy_loss: float | None = Field(description="Null unless every image had a label.")


class Regression(Record):
    """The figures are from the unseen, independent images that set the intervals."""

    shape: list[int] = Field(description="Of one output. The labels name its first axis.")
    columns: list[str] = Field(default=[], description="The headings of the targets in tables.")
    coverage: Rate = 0.9
    images: int = 0
    rmse: list[float] = Field(default=[], description="For each label.")
    width: list[float] = Field(default=[], description="The interval's mean, for each label.")


class Strays(Record):
    """Dead frames and unrelated pictures among the user's images. They stay flagged."""

    fitting: int = Field(default=0, description="How many would have become familiar.")
    calibration: int = Field(default=0, description="How many would have set the threshold.")


class Manifest(Record):
    format: Literal[1, 2] = 2
    task: Task = "classification"
    labels: list[str] = Field(description="The classes, or the names of the outputs.")
    synsets: list[str] = Field(default=[], description="ImageNet's ids for the labels, if needed.")
    input: Preprocessing
    graph: Literal["features.onnx"] = "features.onnx"
    fitting: Fitting
    sampling: Sampling = Sampling()
    thresholds: Thresholds = Thresholds()
    targets: Guarantees = Guarantees()
    calibration: Calibration | None = None
    strays: Strays = Strays()
    quantisation: Quantisation | None = None
    dropout: Dropout | None = None
    regression: Regression | None = None
    files: dict[str, str] = Field(default={}, description="The SHA-256 of each file.")
    created: str = ""
    version: str = Field(default="", description="A hash of all that decides an answer.")

    @property
    def classes(self) -> Classes:
        return Classes(self.labels, self.synsets)

    @property
    def output_size(self) -> int:
        return math.prod(self.regression.shape) if self.regression else len(self.labels)

    @property
    def calibration_images(self) -> int:
        measured = self.regression or self.calibration
        return measured.images if measured else 0

    @property
    def familiarity_scores(self) -> int:
        """How many calibration scores a familiarity is the rank among."""
        return self.calibration_images - self.strays.calibration

    @property
    def promised_false_alarms(self) -> float:
        """The share of images called unfamiliar, on average, if every stray was in truth ordinary.

        The strays were taken off the top of the calibration scores, so a new image has that many
        more places in which to be flagged.
        """
        ranks = self.familiarity_scores + 1
        strays = self.strays.calibration
        return (self.thresholds.familiarity * ranks + strays) / (ranks + strays)

    @property
    def expected_flags(self) -> dict[str, float]:
        """Shares of familiar images. One flagged for both reasons counts as unfamiliar."""
        lowest = math.floor(self.thresholds.familiarity * (self.familiarity_scores + 1) + 1e-9)
        unfamiliar = (lowest + self.strays.calibration) / (self.calibration_images + 1)
        points = self.calibration.operating_points if self.calibration else []
        flagged = [p.flagged for p in points if p.threshold == self.thresholds.confidence]
        return {"unfamiliar": unfamiliar, "ambiguous": max([unfamiliar, *flagged]) - unfamiliar}
