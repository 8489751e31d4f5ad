"""Make bundles by export's own steps, and answer for images as the server does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.flag.networks import Network
from demur.bundle.contents import ClassifierBundle
from demur.datasets.example import Example
from demur.datasets.labels import Classes
from demur.export.calibration.classification import calibrate_classifier
from demur.export.calibration.familiarity import CalibratedFlag, calibrate_flag
from demur.export.calibration.guarantees import parse_guarantees
from demur.export.config import SharedOptions
from demur.export.fitting import familiarity
from demur.export.fitting.classifier import UnfittedClassifier
from demur.export.fitting.posterior import choose_covariance
from demur.export.fitting.sets import Sets
from demur.export.fitting.splits import check_enough_images, read_for_cross_fitting
from demur.export.recipes.classification.steps import can_cross_fit, learn
from demur.images.sources import Pixels
from demur.runtime.devices import CPU
from demur.runtime.features import FeatureSet
from demur.schema import Options
from demur.tasks.classification.task import Classifier
from demur.tasks.protocol import Response
from demur.uncertainty.decision import decide

_PICTURES_COMPARED = 16

Generate = Callable[..., Iterator[Pixels]]
_generated: dict[bytes, list[Pixels]] = {}


class Served:
    """A bundle's default method, on a network whose outputs are remembered."""

    def __init__(self, bundle: ClassifierBundle, network: Network) -> None:
        self.bundle = bundle
        self._extractor = network.extractor
        self._method = Classifier(bundle, CPU, threads=1).calibrated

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
    check_enough_images(sets, can_cross_fit(network.weights is None, sets, guarantees))
    classes = Classes(sorted(sets.labels))
    covariance = choose_covariance(network.backbone.layout, len(classes.names), None)
    unfitted = UnfittedClassifier(network.backbone, classes, covariance, network.weights)
    with _generating_once():
        learnt = learn(unfitted, sets, guarantees, network.extractor, CPU)
    bundle, _ = calibrate_classifier(
        learnt.tuned, learnt.flag, None, guarantees, learnt.supply, CPU
    )
    return Served(bundle, network)


def flag_alone(network: Network, given: list[Example]) -> CalibratedFlag:
    """Return the flag that a new head's bundle would have, without fitting the head."""
    sets = Sets(given, None)
    classes = Classes(sorted(sets.labels))
    fitting, supply = read_for_cross_fitting(sets, classes, network.extractor)
    with _generating_once():
        fitted = familiarity.fit_flag(fitting, [], network.extractor)
    return calibrate_flag(fitted, None, None, supply)


@contextmanager
def _generating_once() -> Iterator[None]:
    """Keep export from drawing the same pictures again, which takes longer than all else."""
    with (
        patch.object(familiarity, "stand_ins", _remembered(familiarity.stand_ins)),
        patch.object(familiarity, "self_test_images", _remembered(familiarity.self_test_images)),
    ):
        yield


def _remembered(generate: Generate) -> Generate:
    """The kinds take turns, so two series that begin with the same pictures are the same."""

    def remembered(*arguments: Any, **keywords: Any) -> Iterator[Pixels]:
        pictures = iter(generate(*arguments, **keywords))
        first = list(islice(pictures, _PICTURES_COMPARED))
        key = np.stack(first).tobytes()
        if key not in _generated:
            _generated[key] = [*first, *pictures]
        return iter(_generated[key])

    return remembered
