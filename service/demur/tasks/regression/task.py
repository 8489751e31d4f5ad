"""The regression task."""

import logging

from demur.bundle.contents import RegressionBundle
from demur.images.streaming import batch_size
from demur.runtime.devices import to_device
from demur.runtime.engine import Engine
from demur.runtime.mc_dropout import MCDropout
from demur.schema import Options
from demur.tasks import supported_options
from demur.tasks.flags import FLAG_FIELDS
from demur.tasks.protocol import Field, Method
from demur.tasks.regression.intervals import IntervalMethod
from demur.tasks.regression.network import DropoutNetwork
from demur.tasks.regression.summary import summarise

# The intervals were calibrated on the bundle's own passes, and hold for no others.
_OPTIONS_USED_BY = {
    "calibrated": {"coverage", "noise_std", "corrected"},
    "dropout": {"coverage"},
    "adf": {"coverage", "noise_std", "corrected"},
}
_MAX_VALUES_PER_REQUEST = 2**20
_COSTLY_BATCH_DIVISOR = 8

log = logging.getLogger("demur")


class Regressor:
    """The `Task` of a bundle that gives each image some numbers."""

    counted_classes = ()
    is_cascade = False
    default_method_options = _OPTIONS_USED_BY["calibrated"]
    summarise = staticmethod(summarise)

    def __init__(self, bundle: RegressionBundle, engine: Engine) -> None:
        if engine.runtime != "onnxruntime":
            # bfloat16's rounding would count as spread between the passes.
            log.warning("%s is a regression, which always runs in onnxruntime.", bundle.name)
        device = engine.device
        manifest = bundle.manifest
        state = bundle.state
        assert bundle.dropout_graphs is not None
        dropout = MCDropout(
            bundle.graph,
            bundle.dropout_graphs,
            manifest.layout,
            manifest.dropout,
            centred=True,
            device=device,
            threads=engine.threads,
        )
        self.manifest = manifest
        self.calibrated = IntervalMethod(
            network=DropoutNetwork(dropout, to_device(state.correction, device)),
            intervals=to_device(state.intervals, device),
            last_layer=to_device(state.last_layer, device),
            detector=to_device(state.detector, device),
            manifest=manifest,
        )
        self.methods: dict[str, Method] = dict.fromkeys(_OPTIONS_USED_BY, self.calibrated)
        self.session = dropout.session

        images = batch_size(manifest.input)
        self.batch_size = min(images, dropout.batch_size)
        self.costly_batch_size = min(max(1, images // _COSTLY_BATCH_DIVISOR), dropout.batch_size)
        self.max_answers = max(1, _MAX_VALUES_PER_REQUEST // manifest.output_size)

    def first_stage(self, options: Options) -> None:
        return None

    def check(self, options: Options) -> None:
        supported_options.check_applicable(options, _OPTIONS_USED_BY, self.manifest.task)
        supported_options.check_graphs(options, self.manifest)
        supported_options.check_coverage(options, self.manifest.regression.images)

    def is_costly(self, options: Options) -> bool:
        return supported_options.noise_std(options) > 0

    def trial_options(self) -> list[Options]:
        return [Options(method="adf")] if self.manifest.dropout.adf else []

    def fields(self, options: Options) -> dict[str, Field]:
        variances = ["data", "model", "total", "residual", "calibrated"]
        if self.calibrated.last_layer is not None:
            variances.append("last_layer")
        names = ["mean", "interval.lower", "interval.upper"]
        names += [f"variance.{part}" for part in variances]
        array = Field("FP32", self.manifest.regression.shape)
        return dict.fromkeys(names, array) | FLAG_FIELDS
