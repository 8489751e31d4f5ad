"""Set a classifier's confidence threshold on out-of-sample answers, and assemble its bundle."""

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
    FirstStage,
    OperatingPoint,
)
from demur.bundle.contents import Bundle, ClassifierBundle
from demur.bundle.manifest import Guarantees
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import DataLedger, Role, one_per_group
from demur.evaluation.metrics import share
from demur.evaluation.scoring import Scored, Scorer
from demur.export.calibration.familiarity import CalibratedFlag, warn_of_few_images
from demur.export.calibration.guarantees import confidence_threshold
from demur.export.fitting.cascade import FittedFirstStage
from demur.export.fitting.classifier import TunedClassifier
from demur.export.fitting.dropout import FittedDropout
from demur.export.fitting.sets import Supply
from demur.export.fitting.tuning import Trial
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.decision import Thresholds

_THRESHOLDS_SHOWN = (0.5, 0.8, 0.9, 0.95, 0.99)


class CalibratedClassifier(NamedTuple):
    """A finished bundle, and its out-of-sample answers."""

    bundle: ClassifierBundle
    scored: Scored


def calibrate_classifier(
    tuned: TunedClassifier,
    flag: CalibratedFlag,
    first_stage: FittedFirstStage | None,
    dropout: FittedDropout | None,
    guarantees: Guarantees,
    supply: Supply,
    device: torch.device,
) -> CalibratedClassifier:
    """Set the threshold that keeps the guarantees, for the whole of a cascade if there is one.

    Raises:
        DataError: The images cannot show a rate that was asked for.
    """
    warn_of_few_images(flag, guarantees, supply)
    fitted = tuned.fitted
    scored = score_trials(tuned.trials, tuned, flag, device)
    ledger = fitted.ledger.forget(Role.CALIBRATION).record(Role.CALIBRATION, scored)
    if not tuned.cross_fitted:
        scored = ledger.drop_leaked(scored, Role.FITTING, Role.TUNING)
    scored = as_if_new(one_per_group(scored), flag)
    cascade = None
    if first_stage is not None:
        scored, cascade = _through_cascade(first_stage, scored)
    gamma = confidence_threshold(guarantees, scored, tuned.planning, fitted.classes, supply)
    scored = scored.at(gamma)

    error_bound = None
    if not tuned.cross_fitted and not supply.blank_rows:
        error_bound = _error_bound(scored, guarantees, fitted.ledger)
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
        flag=flag.figures,
        strays=flag.strays,
        calibration=_figures(scored, gamma, error_bound, tuned, supply),
        first_stage=cascade,
    )
    state = ClassifierState(
        detector=flag.detector,
        ledger=ledger.record(Role.FOREIGN, flag.taught),
        correction=dropout.correction if dropout else None,
        posterior=fitted.posterior,
        true_probabilities=_true_probabilities(scored),
        first_stage=first_stage.state if first_stage else None,
    )
    bundle = Bundle(
        manifest,
        state,
        fitted.backbone.graph,
        dropout_graphs=dropout.graphs if dropout else None,
        first_stage_graph=first_stage.backbone.graph if first_stage else None,
    )
    return CalibratedClassifier(bundle, scored)


def score_trials(
    trials: list[Trial], tuned: TunedClassifier, flag: CalibratedFlag, device: torch.device
) -> Scored:
    """Answer for each trial's images with its own posterior."""
    thresholds = Thresholds(familiarity=flag.false_alarm_rate)
    temperature = tuned.tempered.softmax_temperature
    parts = []
    for posterior, images in trials:
        head = LaplaceHead(posterior, tuned.tempered.sampling, device)
        scorer = Scorer(head, flag.detector, thresholds, tuned.fitted.classes, temperature)
        parts.append(scorer.score(images))
    return Scored.joined(parts)


def as_if_new(scored: Scored, flag: CalibratedFlag) -> Scored:
    """Give images that the flag was made from the familiarity that new ones like them would get."""
    scored = scored.rows(flag.knows(scored.examples))
    test = flag.as_if_new(scored.examples)
    return replace(scored, ood_score=test.ood_score, familiarity=test.familiarity)


def _through_cascade(stage: FittedFirstStage, large: Scored) -> tuple[Scored, FirstStage]:
    scored, passed_on = large.after_first_stage(stage.answers, stage.passing_on.for_deciding())
    record = FirstStage(
        layout=stage.backbone.layout,
        fitting=stage.fitting,
        sampling=stage.sampling,
        flag=stage.flag,
        passing_on=stage.passing_on,
        passed_on=passed_on.mean(),
    )
    return scored, record


def _error_bound(scored: Scored, guarantees: Guarantees, earlier: DataLedger) -> float | None:
    # A bound holds only on images that had no part in choosing the threshold, and a gamma
    # given by hand may have been read off these images' own report.
    reused = earlier.overlaps(scored, Role.CALIBRATION).any()
    if guarantees.chooses_gamma or (reused and guarantees.gamma is not None):
        return guarantees.max_error
    return scored.error_bound


def _true_probabilities(scored: Scored) -> np.ndarray:
    labelled = scored.labels != UNLABELLED
    probabilities = scored.served.true_probability[labelled]
    return np.sort(probabilities)[::-1].astype(np.float32)


def _figures(
    scored: Scored, gamma: float, error_bound: float | None, tuned: TunedClassifier, supply: Supply
) -> Calibration:
    points = []
    for threshold in sorted({gamma, *_THRESHOLDS_SHOWN}):
        answers = scored.at(threshold)
        flagged = answers.flagged.mean()
        error = share(answers.accepted_errors)
        points.append(OperatingPoint(threshold=threshold, flagged=flagged, error=error))

    common_classes = []
    if len(tuned.fitted.classes.names) > MAX_CLASSES_COUNTED:
        guesses = Counter(scored.served.best.tolist())
        common_classes = sorted(index for index, _ in guesses.most_common(MAX_CLASSES_COUNTED))

    labelled = scored.labels != UNLABELLED
    return Calibration(
        kind="cross-fitted" if tuned.cross_fitted else "held-out",
        images=len(scored),
        labelled=int(labelled.sum()),
        blank_rows=supply.blank_rows,
        grouped=any(example.group for example in scored.examples),
        accuracy=share(~scored.wrong[labelled]),
        error_bound=error_bound,
        operating_points=points,
        softmax_temperature=tuned.tempered.softmax_temperature,
        common_classes=common_classes,
    )
