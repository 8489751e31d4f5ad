"""The classification task."""

from dataclasses import replace

from demur.bundle.classification import MAX_CLASSES_COUNTED, PAPER_THRESHOLD
from demur.bundle.contents import ClassifierBundle
from demur.images.streaming import batch_size
from demur.runtime.backbone import Backbone
from demur.runtime.devices import to_device
from demur.runtime.engine import Engine
from demur.runtime.mc_dropout import MCDropout
from demur.schema import TOP_CLASSES, Candidate, Options
from demur.tasks import supported_options
from demur.tasks.classification.cascade import FirstStageMethod, load_first_stage
from demur.tasks.classification.dropout import ADFMethod, DropoutMethod
from demur.tasks.classification.head import LaplaceHead
from demur.tasks.classification.laplace import LaplaceMethod
from demur.tasks.classification.summary import summarise
from demur.tasks.flags import FLAG_FIELDS
from demur.tasks.protocol import Field, Method
from demur.uncertainty.decision import Thresholds
from demur.uncertainty.laplace.predictive import MAX_CLASSES_SAMPLED

_OPTIONS_USED_BY = {
    "calibrated": {"gamma", "samples", "logits", "spread", "coverage"},
    "votes": {"gamma", "samples", "logits", "spread"},
    "dropout": {"gamma", "passes"},
    "adf": {"gamma", "samples", "passes", "noise_std", "corrected"},
}
_DROPOUT_METHODS = ("dropout", "adf")
_COSTLY_BATCH_DIVISOR = 8


class Classifier:
    """The `Task` of a bundle that gives each image one class."""

    max_answers = None
    default_method_options = _OPTIONS_USED_BY["calibrated"]
    summarise = staticmethod(summarise)

    def __init__(self, bundle: ClassifierBundle, engine: Engine) -> None:
        device = engine.device
        manifest = bundle.manifest
        state = bundle.state
        self.name = bundle.name
        self.manifest = manifest
        self.calibrated = LaplaceMethod(
            backbone=Backbone(bundle.graph, manifest.layout, engine),
            head=LaplaceHead(state.posterior, manifest.sampling, device),
            detector=to_device(state.detector, device),
            default_thresholds=manifest.thresholds.for_deciding(),
            labels=manifest.labels,
            true_probabilities=state.true_probabilities,
        )
        votes = replace(
            self.calibrated,
            head=self.calibrated.head.as_published(),
            default_thresholds=Thresholds(confidence=PAPER_THRESHOLD),
        )
        self.methods: dict[str, Method] = {"calibrated": self.calibrated, "votes": votes}
        self.session = self.calibrated.backbone.session
        self.batch_size = batch_size(manifest.input)
        self.costly_batch_size = self.batch_size
        self._add_dropout_methods(bundle, engine)
        self._first_stage = load_first_stage(bundle, self.calibrated, engine)
        self.is_cascade = self._first_stage is not None

    @property
    def counted_classes(self) -> list[str | None]:
        named = set(self.manifest.calibration.common_classes or range(MAX_CLASSES_COUNTED))
        labels = enumerate(self.manifest.labels)
        return [label if index in named else None for index, label in labels]

    def first_stage(self, options: Options) -> FirstStageMethod | None:
        return self._first_stage if options.method == "calibrated" else None

    def check(self, options: Options) -> None:
        supported_options.check_applicable(options, _OPTIONS_USED_BY, self.manifest.task)
        supported_options.check_graphs(options, self.manifest)
        supported_options.check_draws(options, len(self.manifest.labels))
        calibration = self.manifest.calibration
        some_unlabelled = calibration.labelled < calibration.images or calibration.blank_rows > 0
        if options.coverage is not None and some_unlabelled:
            raise supported_options.invalid_option(
                "Prediction sets need a bundle whose calibration images all had labels."
            )
        supported_options.check_coverage(options, calibration.images)

    def is_costly(self, options: Options) -> bool:
        if self.is_cascade and self.first_stage(options) is None:
            return True
        more_samples = (options.samples or 0) > self.manifest.sampling.samples
        return more_samples or options.spread or options.method in _DROPOUT_METHODS

    def trial_options(self) -> list[Options]:
        available = [method for method in _DROPOUT_METHODS if method in self.methods]
        return [Options.parse({"method": method, "passes": 2}) for method in available]

    def fields(self, options: Options) -> dict[str, Field]:
        classes = len(self.manifest.labels)
        fields = {
            "class": Field("BYTES", []),
            "class_index": Field("INT64", []),
            "confidence": Field("FP32", []),
            "pmf": Field("FP32", [classes], labels=self.manifest.labels),
            "top": Field("BYTES", [min(TOP_CLASSES, classes)], _class_names),
            "decision": Field("BYTES", [], lambda decision: decision or ""),
            **FLAG_FIELDS,
        }
        if self.is_cascade:
            fields["stage"] = Field("INT64", [])
        if options.coverage:
            fields["prediction_set"] = Field("BYTES", [-1])
        if options.spread:
            fields["top.spread"] = Field("FP32", [min(TOP_CLASSES, classes), 2])
        if options.logits:
            leading = min(MAX_CLASSES_SAMPLED, classes)
            fields["logits.classes"] = Field("BYTES", [leading])
            fields["logits.mean"] = Field("FP32", [leading])
            fields["logits.covariance"] = Field("FP32", [leading, leading])
        if options.method in _DROPOUT_METHODS:
            for part in ("data", "model", "total"):
                fields[f"variance.{part}"] = Field("FP32", [classes])
        return fields

    def _add_dropout_methods(self, bundle: ClassifierBundle, engine: Engine) -> None:
        settings = self.manifest.dropout
        additions = bundle.dropout_graphs
        if settings is None or additions is None:
            return
        layout = self.manifest.layout
        dropout = MCDropout(
            bundle.graph, additions, layout, settings, device=engine.device, threads=engine.threads
        )
        smaller_batch = max(1, self.batch_size // _COSTLY_BATCH_DIVISOR)
        self.costly_batch_size = min(smaller_batch, dropout.batch_size)

        head = self.calibrated.head
        detector = self.calibrated.detector
        correction = to_device(bundle.state.correction, engine.device)
        thresholds = self.calibrated.default_thresholds
        labels = self.manifest.labels
        published = thresholds._replace(confidence=PAPER_THRESHOLD)
        self.methods["dropout"] = DropoutMethod(dropout, head, detector, None, published, labels)
        if settings.adf:
            self.methods["adf"] = ADFMethod(dropout, head, detector, correction, thresholds, labels)


def _class_names(candidates: list[Candidate]) -> list[str]:
    return [candidate["class"] for candidate in candidates]
