"""What callers may ask for and what they get back, the same in Python and over HTTP."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema
from typing_extensions import TypedDict

from demur.errors import DemurError, UnprocessableError

MAX_BODY_BYTES = 256 * 2**20
MAX_SAMPLES = 100_000
MAX_PASSES = 1024
TOP_CLASSES = 5

Reason = Literal["ambiguous", "unfamiliar"]
MethodName = Literal["calibrated", "votes", "dropout", "adf"]
RuntimeName = Literal["onnxruntime", "openvino"]


class Options(BaseModel):
    """Overrides for one prediction. A bundle's stated rates hold only without them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: MethodName = Field(
        default="calibrated",
        description="`calibrated`: the mean softmax over the samples, fitted on held-out images. "
        "`votes`: the vote shares and the rule of Malmström et al., as published. "
        "`dropout`: MC dropout. `adf`: MC dropout with input noise, after Loquercio et al.",
    )
    gamma: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The confidence below which an answer is `ambiguous`.",
    )
    samples: int | None = Field(
        default=None,
        ge=1,
        le=MAX_SAMPLES,
        description="How many times the logits are sampled; 1000 unless given.",
    )
    noise_std: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The noise in each pixel after resizing, where black to white is 1; for "
        "`method=adf`, 0.01 unless given.",
    )
    corrected: bool = Field(
        default=True,
        description="False gives ADF's data variance as published, which is far too small.",
    )
    passes: int | None = Field(
        default=None, ge=2, le=MAX_PASSES, description="How many dropout passes; 32 unless given."
    )
    coverage: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="How often the truth is to lie in a classifier's `prediction_set`, which this "
        "adds, or in a regression's interval.",
    )
    logits: bool = Field(default=False, description="Adds the Gaussian over the logits.")
    spread: bool = Field(default=False, description="Adds each of the top classes' `spread`.")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Return the options that a caller gave by name.

        Raises:
            UnprocessableError: An option does not exist, or its value is not valid.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = fault["loc"][0]
            if fault["type"] == "extra_forbidden":
                message = f"There is no option {name!r}: use {', '.join(cls.model_fields)}."
            else:
                message = f"{name}={fault['input']!r} is not valid. {fault['msg']}."
            raise UnprocessableError(message, "invalid_option") from error


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options` as keyword arguments, for editors and type checkers."""

    method: MethodName
    gamma: float | None
    samples: int | None
    noise_std: float | None
    corrected: bool
    passes: int | None
    coverage: float | None
    logits: bool
    spread: bool


class ModelId(TypedDict):
    name: str
    version: str


class Latency(TypedDict):
    """Milliseconds. `features` and `uncertainty` are those of the batch that the image was in."""

    decode: float
    queue: float
    features: float
    uncertainty: float
    total: float


class Variance(TypedDict):
    """Of each logit."""

    data: Annotated[list[float], Field(description="From the noise in the image.")]
    model: Annotated[list[float], Field(description="From the weights, by MC dropout.")]
    total: Annotated[list[float], Field(description="Their sum.")]


Outlier = Annotated[bool, Field(description="True if the answer should not be trusted.")]
Reasons = Annotated[
    list[Reason],
    Field(
        description="`ambiguous`: no class is likely enough. "
        "`unfamiliar`: the image is unlike those that the model was fitted on."
    ),
]
Familiarity = Annotated[
    float, Field(description="The share of familiar images that look at least this strange.")
]
Spread = Annotated[list[float], Field(description="The 5th and 95th percentiles of the samples.")]
Candidate = TypedDict(
    "Candidate", {"class": str, "probability": float, "spread": NotRequired[Spread]}
)
View = TypedDict(
    "View", {"model": str, "class": str, "confidence": float, "familiarity": float, "used": bool}
)


class Logits(TypedDict):
    """The posterior, with no fitted scale or temperature. Of many classes, the leading 64."""

    classes: list[str]
    mean: list[float]
    covariance: list[list[float]]


Prediction = TypedDict(
    "Prediction",
    {
        "class": Annotated[str, Field(description="The best guess, whether accepted or not.")],
        "class_index": Annotated[int, Field(description="Its place in the model's labels.")],
        "confidence": Annotated[float, Field(description="Its probability.")],
        "pmf": Annotated[list[float], Field(description="Every class's probability, in order.")],
        "top": Annotated[list[Candidate], Field(description="The five likeliest classes.")],
        "outlier": Outlier,
        "decision": Annotated[str | None, Field(description="The guess if accepted, else null.")],
        "reasons": Reasons,
        "familiarity": Familiarity,
        "stage": NotRequired[
            Annotated[int, Field(description="In a cascade, which network answered: 1 or 2.")]
        ],
        "variance": NotRequired[Variance],
        "logits": NotRequired[Logits],
        "prediction_set": NotRequired[list[str]],
        "model": ModelId,
        "latency_ms": Latency,
    },
)


class Fused(Prediction):
    views: Annotated[list[View], Field(description="Each view alone, for each model in turn.")]


Array = Annotated[
    Any,
    WithJsonSchema({"type": "array", "items": {}}),
    Field(description="Shaped as the network's output. In Python, a NumPy array."),
]


class Interval(TypedDict):
    coverage: Annotated[float, Field(description="How often such an interval holds the truth.")]
    lower: Array
    upper: Array


class Estimate(TypedDict):
    """A regression model's answer."""

    outputs: Annotated[list[str], Field(description="The names along the arrays' first axis.")]
    mean: Array
    variance: Annotated[
        dict[str, Array],
        Field(
            description="`data`, `model` and their `total`; `calibrated`, which is a fitted "
            "multiple of that plus a `residual`; and `last_layer`, where there is a linear one."
        ),
    ]
    interval: Interval
    outlier: Outlier
    reasons: Reasons
    familiarity: Familiarity
    model: ModelId
    latency_ms: Latency


Answer = Prediction | Estimate


class Failure(TypedDict):
    error: Annotated[str, Field(description="The cause, and what to do.")]
    code: Annotated[str, Field(description="A short, stable slug.")]


def failure(error: DemurError) -> Failure:
    """Return an error as a reply states it."""
    return {"error": str(error), "code": error.code}


def milliseconds(seconds: float) -> float:
    """Convert a latency, and cut it to whole microseconds."""
    return int(seconds * 1e6) / 1e3
