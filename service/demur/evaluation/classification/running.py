"""Run a classifier over whole sets of images, as the service would."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from demur.bundle.contents import ClassifierBundle
from demur.datasets.example import Example
from demur.evaluation import samples
from demur.evaluation.protocol import Inputs
from demur.evaluation.scoring import Scored, Scorer
from demur.runtime.engine import Engine
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.schema import Options
from demur.tasks.classification.task import Classifier


@dataclass(frozen=True)
class Run:
    """One bundle's answers for the images that it was not made from."""

    features: FeatureSet
    """Those of the familiar images, row for row."""
    familiar: Scored
    foreign: dict[str, Scored]
    notes: list[str]
    """On the images that were left out."""


class Runner:
    """A classifier's default method, with its first stage if it is a cascade.

    Args:
        bundle: The classifier.
        engine: What runs it.
    """

    def __init__(self, bundle: ClassifierBundle, engine: Engine) -> None:
        classifier = Classifier(bundle, engine)
        self.method = classifier.calibrated
        self._bundle = bundle
        self._first_stage = classifier.first_stage(Options())
        self._extractor = FeatureExtractor(bundle.manifest.input, self.method.backbone)

    def extract(self, familiar: Sequence[Example]) -> FeatureSet:
        """Return the features of the familiar images."""
        return self._extractor.extract(familiar, "Familiar")

    def run(self, familiar: FeatureSet, inputs: Inputs) -> Run:
        """Answer for the familiar images, which have their groups, and for each foreign set.

        Raises:
            DataError: The bundle was fitted on all of the familiar images.
        """
        new, fitted_notes = samples.not_fitted(self._bundle, familiar, inputs.familiar)
        features = familiar.rows(new)
        scored = self._score(features.examples, features.chunks())

        foreign = {}
        for name, examples in inputs.foreign.items():
            foreign[name] = self._score(examples, self._extractor.stream(examples, "Foreign"))
        foreign, taught_notes = samples.drop_taught(self._bundle, foreign)
        return Run(features, scored, foreign, fitted_notes + taught_notes)

    def _score(self, examples: list[Example], chunks: Iterable[FeatureSet]) -> Scored:
        manifest = self._bundle.manifest
        scored = Scorer.of(self.method, manifest).score_stream(examples, chunks)
        first = self._first_stage
        if first is None:
            return scored

        extractor = FeatureExtractor(manifest.input, first.backbone)
        chunks = extractor.stream(scored.examples, "First stage")
        quick = Scorer.of(first, manifest).score_stream(scored.examples, chunks)
        cascade, _ = scored.after_first_stage(quick, first.passing_on)
        return cascade
