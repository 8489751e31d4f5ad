"""The steps from a network that has been taken apart to a bundle on disk."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from demur.bundle.contents import ClassifierBundle
from demur.bundle.locations import Location
from demur.bundle.manifest import Guarantees
from demur.bundle.store import write_bundle
from demur.datasets.ledger import Role
from demur.evaluation.report import calibration_report
from demur.evaluation.scoring import Scored
from demur.export.calibration.classification import CalibratedClassifier, as_if_new, score_trials
from demur.export.calibration.familiarity import CalibratedFlag, calibrate_flag
from demur.export.fitting.classifier import (
    TunedClassifier,
    UnfittedClassifier,
    cross_fit,
    fit_with_held_out,
)
from demur.export.fitting.familiarity import fit_flag
from demur.export.fitting.sets import Sets
from demur.export.fitting.splits import CrossFittingSplits, Splits, hold_out, read_for_cross_fitting
from demur.export.fitting.tuning import Trial
from demur.runtime.features import FeatureExtractor
from demur.uncertainty.ood.detector import OODScore


class Learnt(NamedTuple):
    """All that the images teach, short of the confidence threshold."""

    tuned: TunedClassifier
    flag: CalibratedFlag
    splits: Splits
    choosing: list[Trial]
    """Out-of-sample answers that may choose settings. No bound could rest on images that had."""

    def answers(self, trials: list[Trial], device: torch.device) -> Scored:
        """Return the answers that new images like those of some trials would get."""
        return as_if_new(score_trials(trials, self.tuned, self.flag, device), self.flag)


def can_cross_fit(new_head: bool, sets: Sets, guarantees: Guarantees) -> bool:
    """Return whether every image may both fit and calibrate.

    Folds give estimates. A promise with 95% confidence needs images that are truly held out.
    """
    return new_head and sets.calibration is None and not guarantees.chooses_gamma


@dataclass(frozen=True)
class Learner:
    """The user's images and rates, from which any number of networks can learn."""

    sets: Sets
    guarantees: Guarantees
    device: torch.device

    def learn(
        self,
        network: UnfittedClassifier,
        like: Splits | None = None,
        earlier: OODScore | None = None,
        teach_foreign: bool = True,
    ) -> Learnt:
        """Fit and tune the last layers, and fit and calibrate the flag.

        Args:
            network: The parts.
            like: Another network's splits, if this one is to be compared with it.
            earlier: A score of the same backbone, whose foreign examples are to be kept.
            teach_foreign: Whether the flag learns from the foreign examples.
        """
        extractor = network.backbone.extractor(self.device)
        splits = self._split(network, extractor) if like is None else like.seen_by(extractor)
        if isinstance(splits, CrossFittingSplits):
            tuned = cross_fit(network, splits.fitting, extractor, self.device)
            unseen = None
        else:
            tuned = fit_with_held_out(network, splits, extractor, self.device)
            # A new head learns from the tuning images too, but the flag does not.
            ledger = tuned.fitted.ledger
            leaked = ledger.overlaps(splits.held_out, Role.FITTING)
            unseen = splits.held_out.rows(~leaked | ledger.overlaps(splits.held_out, Role.TUNING))

        foreign = self.sets.all_foreign if teach_foreign else []
        score = fit_flag(splits.fitting, foreign, extractor, earlier)
        flag = calibrate_flag(score, unseen, self.guarantees.false_alarm_rate, splits.supply)
        return Learnt(tuned, flag, splits, _choosing_trials(network, tuned, splits))

    def _split(self, network: UnfittedClassifier, extractor: FeatureExtractor) -> Splits:
        """Run the backbone on the images, screen them, and hold some out if need be."""
        if can_cross_fit(network.weights is None, self.sets, self.guarantees):
            return read_for_cross_fitting(self.sets, network.classes, extractor)
        return hold_out(self.sets, network.classes, extractor)


def _choosing_trials(
    network: UnfittedClassifier, tuned: TunedClassifier, splits: Splits
) -> list[Trial]:
    if tuned.cross_fitted:
        return tuned.trials
    if network.weights is None or not splits.fitting.unseen:
        return [tuned.tuning]
    # These shaped only the covariance, which reads no label.
    return [tuned.tuning, Trial(tuned.fitted.posterior, splits.fitting.sample)]


def write(out: Location, calibrated: CalibratedClassifier) -> ClassifierBundle:
    """Store a bundle, with a report of its out-of-sample answers."""
    report = partial(calibration_report, scored=calibrated.scored)
    return write_bundle(out, calibrated.bundle, report)
