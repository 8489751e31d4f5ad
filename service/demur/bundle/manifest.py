"""What manifest.json says about a bundle of any task."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from demur.images.preprocessing import Preprocessing
from demur.runtime.backbone import Layout
from demur.runtime.mc_dropout import DropoutSettings

FORMAT = 2
DEFAULT_FALSE_ALARM_RATE = 0.01

Rate = Annotated[float, Field(gt=0, lt=1)]
ScoreKind = Literal["kernel", "gaussians"]
RateKind = Annotated[
    Literal["held-out", "cross-fitted"],
    Field(
        description="`held-out`: measured on images that had no part in the fit. `cross-fitted`: "
        "some or all are fitting images, each scored by a fit without its group, which gives "
        "estimates and no bounds."
    ),
]


class Record(BaseModel):
    """A frozen part of a JSON document."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Fitting(Record):
    images: int = Field(description="How many images the bundle was fitted on.")


class FamiliarityThreshold(Record):
    familiarity: float = Field(
        description="At or below this, an image is `unfamiliar`. It bounds the false-alarm rate."
    )


class Guarantees(Record):
    """What was asked for. A bundle is written only if every rate here was shown to hold."""

    false_alarm_rate: Rate | None = None
    gamma: Annotated[float, Field(ge=0, le=1)] | None = None
    max_error: Rate | None = None
    max_miss: dict[str, Rate] = {}
    max_flagged: Rate | None = None

    @property
    def bounds_errors(self) -> bool:
        """Whether any rate of wrong answers is promised."""
        return self.max_error is not None or bool(self.max_miss)

    @property
    def chooses_gamma(self) -> bool:
        """Whether the calibration images must choose the confidence threshold."""
        return self.bounds_errors or self.max_flagged is not None


class Strays(Record):
    """Dead frames and unrelated pictures among the user's images. They stay flagged."""

    fitting: int = Field(default=0, description="How many would have become familiar.")
    calibration: int = Field(default=0, description="How many would have set the threshold.")


class Caught(Record):
    """How the familiarity test did on foreign images that it had not been fitted on."""

    images: int
    share: float


class Flag(Record):
    """The familiarity test."""

    score: ScoreKind = Field(description="`gaussians` is the score that 0.1.0 fitted.")
    kind: RateKind
    images: int = Field(description="How many independent images a familiarity is the rank among.")
    generated: Caught | None = Field(default=None, description="Of export's own test pictures.")
    foreign: Caught | None = Field(default=None, description="Of the user's foreign examples.")


class Manifest(Record):
    """The fields that every task has."""

    format: Literal[1, 2] = Field(default=2, description="That of the bundle's files.")
    task: str
    labels: list[str] = Field(description="The classes, or the names of the outputs.")
    input: Preprocessing
    graph: Literal["features.onnx"] = "features.onnx"
    layout: Layout
    dropout: DropoutSettings | None = None
    fitting: Fitting
    thresholds: FamiliarityThreshold
    targets: Guarantees
    flag: Flag
    strays: Strays
    files: dict[str, str] = Field(default={}, description="The SHA-256 of each file.")
    created: str = ""
    version: str = Field(default="", description="A hash of all that decides an answer.")

    @property
    def promised_false_alarms(self) -> float:
        """The share of images called unfamiliar, on average, if every stray was in truth ordinary.

        The strays were taken off the top of the calibration scores, so a new image has that many
        more places in which to be flagged.
        """
        ranks = self.flag.images + 1
        strays = self.strays.calibration
        return (self.thresholds.familiarity * ranks + strays) / (ranks + strays)

    @property
    def expected_flags(self) -> dict[str, float]:
        """The share of familiar images with each reason. One with both counts as unfamiliar."""
        ranks = self.flag.images + 1
        flagged_ranks = math.floor(self.thresholds.familiarity * ranks + 1e-9)
        strays = self.strays.calibration
        return {"unfamiliar": (flagged_ranks + strays) / (ranks + strays), "ambiguous": 0.0}
