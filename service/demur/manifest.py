"""What manifest.json says about a bundle."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from demur.images.preprocessing import Preprocessing

FORMAT = 1
PAPER_THRESHOLD = 0.9


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Covariance(_Record):
    form: Literal["blocks"] = "blocks"
    images: Annotated[int, Field(description="How many images it was fitted on.")]


class Sampling(_Record):
    """The default method draws logits from N(mean, scale × covariance) and divides by T."""

    seed: int = 0
    samples: int = 1000
    prior_precision: float = 1.0
    scale: float = 1.0
    temperature: float = 1.0


class Thresholds(_Record):
    confidence: Annotated[float, Field(description="Below this, an answer is `ambiguous`.")] = (
        PAPER_THRESHOLD
    )


class Quality(_Record):
    """Measured on unseen images that nothing was fitted to."""

    images: int
    accuracy: float
    flagged: float
    accepted_error: Annotated[float | None, Field(description="Null if none was accepted.")]


class Manifest(_Record):
    format: Literal[1] = 1
    task: Literal["classification"] = "classification"
    labels: list[str]
    input: Preprocessing
    graph: Literal["features.onnx"] = "features.onnx"
    covariance: Covariance
    sampling: Sampling = Sampling()
    thresholds: Thresholds = Thresholds()
    files: Annotated[dict[str, str], Field(description="The SHA-256 of each file.")] = {}
    quality: Quality | None = None
    created: str = ""
    version: Annotated[str, Field(description="A hash of all that decides an answer.")] = ""
