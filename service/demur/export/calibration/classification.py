"""Set a classifier's thresholds, on images that the network never saw.

Everything that was learnt is frozen before these images are scored, which is what makes the stated
rates hold.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from demur.bundle.classification import (
    MAX_CLASSES_COUNTED,
    Calibration,
    ClassifierManifest,
    ClassifierState,
    ClassifierThresholds,
    OperatingPoint,
)
from demur.bundle.contents import Bundle, ClassifierBundle
from demur.bundle.manifest import Guarantees, Strays
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import Role, one_per_group
from demur.evaluation.metrics import share
from demur.evaluation.scoring import Scored, score
from demur.export.calibration.familiarity import calibrate_detector
from demur.export.calibration.guarantees import confidence_threshold
from demur.export.fitting.classifier import FittedClassifier
from demur.export.fitting.splits import Supply
from demur.export.fitting.tuning import Tempered
from demur.runtime.features import FeatureSet
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.decision import Floats, Thresholds

_THRESHOLDS_SHOWN = (0.5, 0.8, 0.9, 0.95, 0.99)


class TunedClassifier(NamedTuple):
    """A classifier whose probabilities are final."""

    fitted: FittedClassifier
    tempered: Tempered
    planning: Floats
    """The tuning images' confidences. They plan the tests that other images will take."""


class CalibratedClassifier(NamedTuple):
    """A finished bundle, and its answers on the images that set its thresholds."""

    bundle: ClassifierBundle
    scored: Scored


def calibrate_classifier(
    tuned: TunedClassifier,
    held_out: FeatureSet,
    guarantees: Guarantees,
    supply: Supply,
    device: torch.device,
) -> CalibratedClassifier:
    """Set the thresholds that keep the guarantees.

    Raises:
        DataError: The images cannot show a rate that was asked for.
    """
    fitted = tuned.fitted
    # A bound holds only on images that had no part in choosing the threshold, and a gamma
    # given by hand may have been read off these images' own report.
    reused = fitted.ledger.overlaps(held_out, Role.CALIBRATION).any()
    gamma_depends_on_data = guarantees.chooses_gamma or (reused and guarantees.gamma is not None)

    ledger = fitted.ledger.forget(Role.CALIBRATION).record(Role.CALIBRATION, held_out)
    images = one_per_group(ledger.drop_leaked(held_out, Role.FITTING, Role.TUNING))
    flag = calibrate_detector(fitted.ood_score, images, guarantees.false_alarm_rate, supply)

    head = LaplaceHead(fitted.posterior, tuned.tempered.sampling, device)
    thresholds = Thresholds(familiarity=flag.false_alarm_rate)
    scored = score(head, flag.detector, thresholds, fitted.classes, images.chunks())
    scored = replace(scored, familiarity=flag.familiarity)
    gamma = confidence_threshold(guarantees, scored, tuned.planning, fitted.classes, supply)
    scored = scored.at(gamma)

    error_bound = guarantees.max_error if gamma_depends_on_data else scored.error_bound
    if supply.blank_rows:
        error_bound = None
    dropout = fitted.dropout
    manifest = ClassifierManifest(
        labels=list(fitted.classes.names),
        synsets=list(fitted.classes.synsets),
        input=fitted.backbone.preprocessing,
        layout=fitted.backbone.layout,
        dropout=dropout.settings if dropout else None,
        fitting=fitted.fitting,
        sampling=tuned.tempered.sampling,
        thresholds=ClassifierThresholds(confidence=gamma, familiarity=flag.false_alarm_rate),
        targets=guarantees,
        calibration=_figures(scored, gamma, error_bound, tuned.tempered, supply),
        strays=Strays(fitting=fitted.fitting_strays, calibration=flag.strays),
        quantisation=fitted.quantisation,
    )
    state = ClassifierState(
        detector=flag.detector,
        ledger=ledger,
        correction=dropout.correction if dropout else None,
        posterior=fitted.posterior,
        true_probabilities=_true_probabilities(scored),
    )
    bundle = Bundle(manifest, state, fitted.backbone.graph, dropout.graphs if dropout else None)
    return CalibratedClassifier(bundle, scored)


def _true_probabilities(scored: Scored) -> np.ndarray:
    labelled = scored.labels != UNLABELLED
    probabilities = scored.pmf[labelled, scored.labels[labelled]]
    return np.sort(probabilities)[::-1].astype(np.float32)


def _figures(
    scored: Scored, gamma: float, error_bound: float | None, tempered: Tempered, supply: Supply
) -> Calibration:
    points = []
    for threshold in sorted({gamma, *_THRESHOLDS_SHOWN}):
        answers = scored.at(threshold)
        flagged = answers.flagged.mean()
        error = share(answers.accepted_errors)
        points.append(OperatingPoint(threshold=threshold, flagged=flagged, error=error))

    common_classes = []
    if scored.pmf.shape[1] > MAX_CLASSES_COUNTED:
        guesses = Counter(scored.pmf.argmax(1).tolist())
        common_classes = sorted(index for index, _ in guesses.most_common(MAX_CLASSES_COUNTED))

    labelled = scored.labels != UNLABELLED
    return Calibration(
        images=len(scored),
        labelled=int(labelled.sum()),
        blank_rows=supply.blank_rows,
        grouped=any(example.group for example in scored.examples),
        accuracy=share(~scored.wrong[labelled]),
        error_bound=error_bound,
        operating_points=points,
        softmax_temperature=tempered.softmax_temperature,
        common_classes=common_classes,
    )
