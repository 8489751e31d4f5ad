"""What manifest.json says about a bundle."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from demur.images.labels import Classes
from demur.images.preprocessing import Preprocessing

FORMAT = 1
PAPER_THRESHOLD = 0.9
DEFAULT_FALSE_ALARM_RATE = 0.01

CovarianceForm = Literal["blocks", "kronecker", "full"]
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


class Targets(Record):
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
    grouped: bool = Field(description="Whether each image stands for a group.")
    accuracy: float | None
    error_bound: float | None = Field(
        description="On the error among accepted answers, with 95% confidence; null if none holds."
    )
    operating_points: list[OperatingPoint]
    softmax_temperature: float = Field(description="Of plain temperature scaling, the baseline.")


class Manifest(Record):
    format: Literal[1] = 1
    task: Literal["classification"] = "classification"
    labels: list[str]
    synsets: list[str] = Field(default=[], description="ImageNet's ids for the labels, if needed.")
    input: Preprocessing
    graph: Literal["features.onnx"] = "features.onnx"
    fitting: Fitting
    sampling: Sampling = Sampling()
    thresholds: Thresholds = Thresholds()
    targets: Targets = Targets()
    calibration: Calibration | None = None
    files: dict[str, str] = Field(default={}, description="The SHA-256 of each file.")
    created: str = ""
    version: str = Field(default="", description="A hash of all that decides an answer.")

    @property
    def classes(self) -> Classes:
        return Classes(self.labels, self.synsets)
