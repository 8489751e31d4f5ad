"""The steps from a network that has been taken apart to a bundle on disk."""

from functools import partial
from typing import NamedTuple

import torch

from demur.bundle.contents import ClassifierBundle
from demur.bundle.locations import Location
from demur.bundle.manifest import Guarantees
from demur.bundle.store import write_bundle
from demur.datasets.ledger import Role
from demur.evaluation.report import calibration_report
from demur.export.calibration.classification import CalibratedClassifier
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
from demur.runtime.features import FeatureExtractor
from demur.uncertainty.ood.detector import OODScore


class Learnt(NamedTuple):
    """All that the images teach, short of the confidence threshold."""

    tuned: TunedClassifier
    flag: CalibratedFlag
    splits: Splits


def can_cross_fit(new_head: bool, sets: Sets, guarantees: Guarantees) -> bool:
    """Return whether every image may both fit and calibrate.

    Folds give estimates. A promise with 95% confidence needs images that are truly held out.
    """
    return new_head and sets.calibration is None and not guarantees.chooses_gamma


def read_splits(
    network: UnfittedClassifier, sets: Sets, guarantees: Guarantees, extractor: FeatureExtractor
) -> Splits:
    """Run a network's backbone on the images, screen them, and hold some out if need be."""
    if can_cross_fit(network.weights is None, sets, guarantees):
        return read_for_cross_fitting(sets, network.classes, extractor)
    return hold_out(sets, network.classes, extractor)


def learn(
    network: UnfittedClassifier,
    splits: Splits,
    sets: Sets,
    guarantees: Guarantees,
    extractor: FeatureExtractor,
    device: torch.device,
    earlier: OODScore | None = None,
) -> Learnt:
    """Fit and tune the last layers, and fit and calibrate the flag.

    Args:
        network: The parts.
        splits: The familiar images, with this network's features.
        sets: The user's sets, for their foreign images.
        guarantees: The rates to promise.
        extractor: The network's backbone, loaded.
        device: Where to compute.
        earlier: A score of the same backbone, whose foreign examples are to be kept.
    """
    if isinstance(splits, CrossFittingSplits):
        tuned = cross_fit(network, splits.fitting, extractor, device)
        unseen = None
    else:
        tuned = fit_with_held_out(network, splits, extractor, device)
        # A new head learns from the tuning images too, but the flag does not.
        ledger = tuned.fitted.ledger
        leaked = ledger.overlaps(splits.held_out, Role.FITTING)
        unseen = splits.held_out.rows(~leaked | ledger.overlaps(splits.held_out, Role.TUNING))

    score = fit_flag(splits.fitting, sets.all_foreign, extractor, earlier)
    flag = calibrate_flag(score, unseen, guarantees.false_alarm_rate, splits.supply)
    return Learnt(tuned, flag, splits)


def write(out: Location, calibrated: CalibratedClassifier) -> ClassifierBundle:
    """Store a bundle, with a report of its out-of-sample answers."""
    report = partial(calibration_report, scored=calibrated.scored)
    return write_bundle(out, calibrated.bundle, report)
