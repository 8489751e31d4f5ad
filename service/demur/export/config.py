"""The options of `export`, `calibrate` and `update`, each checked before any work begins."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields, replace
from os import PathLike
from typing import Any, Literal, ParamSpec, TypeVar, get_args

from demur.bundle.locations import Location
from demur.datasets.class_names import Names
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.labels import FOREIGN, quote_some
from demur.datasets.selection import Selection
from demur.errors import DataError, DemurError, ModelError
from demur.export.sources.opening import Model
from demur.images.geometry import Fit, Interpolation
from demur.images.preprocessing import Colour
from demur.system.spelling import option
from demur.uncertainty.laplace.covariance import CovarianceForm

Precision = Literal["float32", "int8"]

Arguments = ParamSpec("Arguments")
Config = TypeVar("Config")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    """How to read the sets, where to compute, and which rates to promise.

    Attributes:
        exclude: Globs of files or folders to leave out.
        group_by: A regular expression that takes each image's group from its path.
        target: For regression, a table's column for each output.
        foreign: Images that must be flagged, or a list of such sets.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        false_alarm_rate: The share of familiar images that may be called unfamiliar.
        gamma: A fixed confidence threshold, in place of the three options that choose one.
        max_error: The share of accepted answers that may be wrong.
        max_miss: By class, the share of its images that may be accepted as another.
        max_flagged: The share of images that may be flagged.
        coverage: For regression, the share of intervals that must hold the truth.
    """

    exclude: Sequence[str] = ()
    group_by: str | None = None
    target: str | Sequence[str] | None = None
    foreign: Data | None = None
    device: str = "auto"
    false_alarm_rate: float | None = None
    gamma: float | None = None
    max_error: float | None = None
    max_miss: Mapping[str, float] | None = None
    max_flagged: float | None = None
    coverage: float | None = None

    @property
    def selection(self) -> Selection:
        """Which files of a set count, and how they are grouped."""
        return Selection(self.exclude, self.group_by)

    @property
    def columns(self) -> list[str]:
        """The columns that `target` names."""
        if isinstance(self.target, str):
            return [self.target]
        return list(self.target or ())

    def open_foreign(self, read: Callable[..., list[Example]]) -> list[Example]:
        """List the images of `foreign` with a task's reader, whatever labels they have."""
        if self.foreign is None:
            return []
        examples = read(self.foreign, selection=Selection(self.exclude))
        return [replace(example, label=FOREIGN, target=None) for example in examples]

    def given(self) -> dict[str, Any]:
        """Return the options that are not at their defaults."""
        values = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default is MISSING or value is None:
                continue
            if field.default is None or value != field.default:
                values[field.name] = value
        return values


@dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """What the network was trained on, where its author does not say or is to be overruled.

    Attributes:
        size: The input's side, or its height and width.
        fit: How a picture of another shape is made to fit.
        resize: With `fit="crop"`, the shorter side before cropping.
        interpolation: The filter that resizes.
        colour: The input's channels.
        scale: Multiplies the pixel values, which run from 0 to 255.
        mean: Is subtracted after scaling.
        std: Divides after that.
        background: The grey level behind transparency and padding.
        reduced_decoding: Whether large JPEGs are decoded at a smaller size, which is faster.
    """

    size: int | tuple[int, int] | None = None
    fit: Fit | None = None
    resize: int | None = None
    interpolation: Interpolation | None = None
    colour: Colour | None = None
    scale: float | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    background: int | None = None
    reduced_decoding: bool | None = None

    @property
    def preprocessing(self) -> dict[str, Any]:
        """Those of these options that were given."""
        values = {field.name: getattr(self, field.name) for field in fields(PreprocessingOptions)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class ExportConfig(SharedOptions, PreprocessingOptions):
    """Everything that `export` is told.

    Attributes:
        model: An .onnx or .pt2 file, a torch module, or a name such as `timm:NAME`. With None,
            demur chooses a backbone and fits a new head.
        data: The images to fit on, or a list of such sets.
        out: The bundle's folder.
        task: What the network does.
        calibration: Images that the network never saw.
        unseen: The network saw none of `data`, so that can calibrate too.
        new_head: Fit a new last layer to the classes of `data`.
        then: A larger network, which answers where `model` is unsure.
        weights: A file of the user's own weights for the network.
        labels: The class names in the order of the outputs, or a file of them.
        layers: How many of the last layers are uncertain.
        covariance: The form of the last layer's covariance.
        expect_accuracy: Stop if a smaller share of the unseen images is right.
        precision: int8 is faster on CPUs.
        max_accuracy_loss: What int8 may cost, in right answers or in flags.
        adf: Also offer `method=adf` and `method=dropout`.
        dropout: Offer `method=dropout` alone.
        dropout_rate: A rate to use in place of a fitted one.
        dropout_layers: How many of the last layers have their input dropped.
    """

    model: Model | None
    data: Data
    out: Location
    _: KW_ONLY
    task: str = "classification"
    calibration: Data | None = None
    unseen: bool = False
    new_head: bool = False
    then: Model | None = None
    weights: str | PathLike[str] | None = None
    labels: Names | None = None
    layers: int = 1
    covariance: CovarianceForm | None = None
    expect_accuracy: float | None = None
    precision: Precision = "float32"
    max_accuracy_loss: float | None = None
    adf: bool = False
    dropout: bool = False
    dropout_rate: float | None = None
    dropout_layers: int | None = None

    def __post_init__(self) -> None:
        if self.calibration is not None and self.unseen:
            raise DataError(f"Give either {option('calibration')} or {option('unseen')}, not both.")
        self._check_last_layers()
        self._check_dropout()
        self._check_precision()
        self._check_cascade()

    @property
    def fits_head(self) -> bool:
        """Whether the last layer is to be a new one."""
        return self.new_head or self.model is None

    @property
    def asks_for_dropout(self) -> bool:
        """Whether any option of MC dropout or ADF was given."""
        settings = (self.dropout_rate, self.dropout_layers)
        return self.adf or self.dropout or settings != (None, None)

    def _check_last_layers(self) -> None:
        forms = get_args(CovarianceForm)
        if self.covariance is not None and self.covariance not in forms:
            raise ModelError(f"{option('covariance')} is one of {forms}, not {self.covariance!r}.")
        if self.layers < 1 or (self.fits_head and self.layers > 1):
            raise ModelError(
                f"{option('layers')} must be at least 1, and just 1 with {option('new_head')}."
            )

    def _check_cascade(self) -> None:
        if self.model is not None and self.then is None:
            return
        if self.model is None and (self.then is not None or self.weights is not None):
            raise DemurError(f"{option('then')} and {option('weights')} need a model before them.")
        if self.asks_for_dropout:
            raise DemurError(
                f"{option('adf')} and {option('dropout')} are for one network: name a model, and "
                f"leave out {option('then')}."
            )
        if self.model is None and self.precision == "int8":
            raise DemurError(f"{option('precision', 'int8')} needs a model: name one.")

    def _check_dropout(self) -> None:
        if self.dropout_rate is not None and not 0 <= self.dropout_rate < 1:
            raise DemurError(f"{option('dropout_rate')} is a share from 0 to below 1.")
        if self.dropout_layers is not None and self.dropout_layers < 1:
            raise DemurError(f"{option('dropout_layers')} must be at least 1.")

    def _check_precision(self) -> None:
        if self.precision not in get_args(Precision):
            raise DemurError(f"{option('precision')} is one of {get_args(Precision)}.")
        int8 = option("precision", "int8")
        if self.precision == "int8" and self.asks_for_dropout:
            raise DemurError(f"{int8} does not go with {option('adf')} or {option('dropout')}.")
        if self.max_accuracy_loss is None:
            return
        if self.precision != "int8":
            raise DemurError(f"{option('max_accuracy_loss')} needs {int8}.")
        if not 0 <= self.max_accuracy_loss <= 1:
            raise DemurError(f"{option('max_accuracy_loss')} is a share, such as 0.02 or 2%.")


@dataclass(frozen=True)
class CalibrateConfig(SharedOptions):
    """Everything that `calibrate` is told.

    Attributes:
        bundle: The bundle to start from.
        data: Images that its network never saw.
        out: The new bundle's folder, which may be the old one's.
    """

    bundle: Location
    data: Data
    out: Location


@dataclass(frozen=True)
class UpdateConfig(SharedOptions):
    """Everything that `update` is told.

    Attributes:
        bundle: The bundle to start from.
        data: More of its network's training images.
        out: The new bundle's folder, which may be the old one's.
        calibration: Images that the network never saw.
    """

    bundle: Location
    data: Data
    out: Location
    _: KW_ONLY
    calibration: Data | None = None


def takes_arguments_of(
    config: Callable[Arguments, Config],
) -> Callable[[Callable[[Config], Result]], Callable[Arguments, Result]]:
    """Let a function of one config be called with the config's own flat, typed arguments."""
    signature = inspect.signature(config)

    def decorate(function: Callable[[Config], Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            unknown = keywords.keys() - signature.parameters.keys()
            if unknown:
                raise DemurError(f"There is no option {quote_some(unknown)}.")
            return function(config(*arguments, **keywords))

        returned = inspect.signature(function).return_annotation
        call.__signature__ = signature.replace(return_annotation=returned)  # type: ignore[attr-defined]
        return call

    return decorate
