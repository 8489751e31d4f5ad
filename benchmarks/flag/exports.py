"""Make bundles by export's own steps, and answer for images as the server does."""

from typing import Any

import numpy as np
import torch

from benchmarks.flag.networks import Network
from demur.bundle.contents import ClassifierBundle
from demur.bundle.manifest import Guarantees
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.export.calibration.classification import calibrate_classifier
from demur.export.calibration.familiarity import CalibratedFlag, calibrate_flag
from demur.export.calibration.guarantees import parse_guarantees
from demur.export.config import SharedOptions
from demur.export.fitting import familiarity
from demur.export.fitting.classifier import UnfittedClassifier
from demur.export.fitting.posterior import choose_covariance
from demur.export.fitting.sets import Sets
from demur.export.fitting.splits import Splits, check_enough_images, read_for_cross_fitting
from demur.export.recipes.classification.steps import Learner, Learnt, can_cross_fit
from demur.runtime.devices import CPU
from demur.runtime.engine import Engine
from demur.runtime.features import FeatureSet
from demur.schema import Options
from demur.tasks.classification.task import Classifier
from demur.tasks.protocol import Response
from demur.uncertainty.decision import decide


class Served:
    """A bundle's default method, on a network whose outputs are remembered."""

    def __init__(self, bundle: ClassifierBundle, network: Network) -> None:
        self.bundle = bundle
        self._extractor = network.extractor
        self._method = Classifier(bundle, Engine(threads=1)).calibrated

    @property
    def stated_rate(self) -> float:
        """The share of false alarms that the bundle's threshold stands for."""
        return self.bundle.manifest.thresholds.familiarity

    def answers(self, examples: list[Example]) -> list[Response]:
        """Return the answer for each image."""
        return self._answers(self._extractor.extract(examples, "Answering"))

    def flagged(self, examples: list[Example]) -> float:
        """Return the share of some images that is called unfamiliar."""
        return self.flagged_features(self._extractor.extract(examples, "Answering"))

    def flagged_features(self, images: FeatureSet) -> float:
        """Return that share, of images that the backbone has been run on."""
        answers = self._answers(images)
        return float(np.mean(["unfamiliar" in answer["reasons"] for answer in answers]))

    @torch.inference_mode()
    def _answers(self, images: FeatureSet) -> list[Response]:
        options = Options.parse({})
        scores = self._method.score(images.output, options)
        flags = decide(scores, self._method.thresholds(options))
        return self._method.respond(images.output, scores, flags, options)


def export(network: Network, sets: Sets, **rates: Any) -> Served:
    """Return what `demur export` makes of some images, with default options but for any rates.

    Raises:
        DataError: Export refuses the images.
    """
    guarantees = parse_guarantees(SharedOptions(**rates))
    return _calibrated(network, _learn(network, sets, guarantees), guarantees)


def export_without_and_with(
    network: Network, given: list[Example], foreign: list[Example]
) -> tuple[Served, Served]:
    """Return a new head's bundle, and the one that `--foreign` makes. The head is fitted once."""
    guarantees = parse_guarantees(SharedOptions())
    learnt = _learn(network, Sets(given, None), guarantees)
    taught = learnt._replace(flag=_flag(network, learnt.splits, foreign))
    return _calibrated(network, learnt, guarantees), _calibrated(network, taught, guarantees)


def flag_alone(network: Network, given: list[Example]) -> CalibratedFlag:
    """Return the flag that a new head's bundle would have, without fitting the head."""
    sets = Sets(given, None)
    splits = read_for_cross_fitting(sets, Classes(sorted(sets.labels)), network.extractor)
    return _flag(network, splits, [])


def _learn(network: Network, sets: Sets, guarantees: Guarantees) -> Learnt:
    check_enough_images(sets, can_cross_fit(network.weights is None, sets, guarantees))
    classes = Classes(sorted(sets.labels))
    covariance = choose_covariance(network.backbone.layout, len(classes.names), None)
    unfitted = UnfittedClassifier(network.backbone, classes, covariance, network.weights)
    return Learner(sets, guarantees, CPU).learn(unfitted)


def _flag(network: Network, splits: Splits, foreign: list[Example]) -> CalibratedFlag:
    """Take the last two steps of `Learner.learn` for a new head."""
    fitted = familiarity.fit_flag(splits.fitting, foreign, network.extractor)
    return calibrate_flag(fitted, None, None, splits.supply)


def _calibrated(network: Network, learnt: Learnt, guarantees: Guarantees) -> Served:
    bundle, _ = calibrate_classifier(
        learnt.tuned, learnt.flag, None, None, guarantees, learnt.splits.supply, CPU
    )
    return Served(bundle, network)
