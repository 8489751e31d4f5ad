"""Make a classifier's bundle from an older one: `calibrate` and `update`."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from demur.bundle.contents import ClassifierBundle, first_stage_of
from demur.bundle.manifest import Guarantees
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.datasets.layouts import FOR_CALIBRATION, FOR_FITTING, best_split, find_validation_set
from demur.datasets.ledger import DataLedger, Role
from demur.datasets.sets import open_set
from demur.datasets.splits import count_groups
from demur.errors import DataError
from demur.evaluation.scoring import Scored
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.calibration.classification import CalibratedClassifier, calibrate_classifier
from demur.export.calibration.counts import check_class_counts, check_counts
from demur.export.calibration.familiarity import recalibrate_flag
from demur.export.calibration.guarantees import check_named_classes, parse_guarantees
from demur.export.config import CalibrateConfig, UpdateConfig
from demur.export.fitting.cascade import FittedFirstStage, answer_by, least_familiarity
from demur.export.fitting.classifier import (
    FittedClassifier,
    TunedClassifier,
    UnfittedClassifier,
    as_tuned,
    tune,
)
from demur.export.fitting.dropout import FittedDropout
from demur.export.fitting.posterior import fit_posterior
from demur.export.fitting.sets import Sets, Supply, familiar_rows
from demur.export.fitting.splits import (
    FEWEST_CALIBRATION_IMAGES,
    draw_tuning,
    likely_threshold_images,
    read_for_calibration,
    unseen_by,
)
from demur.export.fitting.tuning import Tempered
from demur.export.recipes.classification.cascading import compare
from demur.export.recipes.classification.steps import Learner, Learnt, write
from demur.runtime.devices import to_device
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.system.spelling import option
from demur.uncertainty.laplace.curvature import Curvature

_REGROUPING_ALLOWED = 1.1
"""The search for near-duplicates may find a few groups more in another set."""
_GROUPS_LEFT_OUT = 5

log = logging.getLogger("demur")


def calibrate(
    old: ClassifierBundle, config: CalibrateConfig, device: torch.device
) -> ClassifierBundle:
    """Tune a bundle and set its thresholds again."""
    examples = best_split(open_set(config.data, config.selection), FOR_CALIBRATION)
    sets = Sets(examples, None, config.open_foreign(open_set))
    guarantees = parse_guarantees(config, old.manifest.targets)
    fitted = FittedClassifier.of(old)
    _check_rates(guarantees, fitted.classes, sets.data)
    extractor = fitted.backbone.extractor(device)
    return write(config.out, _recalibrate(old, fitted, extractor, sets, guarantees, device))


def update(old: ClassifierBundle, config: UpdateConfig, device: torch.device) -> ClassifierBundle:
    """Fold more of the network's training images into the covariance, and calibrate again."""
    guarantees = parse_guarantees(config, old.manifest.targets)
    data, calibration = find_validation_set(config.data, config.calibration)
    if calibration is None:
        raise DataError(
            "A smaller covariance makes every answer surer, the wrong ones too, so the bundle "
            "must be calibrated again: give images that the network never saw with "
            f"{option('calibration')}."
        )
    fitted = FittedClassifier.of(old)
    examples = best_split(open_set(data, config.selection), FOR_FITTING)
    given = Sets(examples, None, config.open_foreign(open_set))
    added, _ = familiar_rows(given.data, fitted.classes)
    held_out = best_split(open_set(calibration, config.selection), FOR_CALIBRATION)
    unseen = Sets(held_out, None, given.all_foreign)
    if old.manifest.calibration.labelled and not _any_labelled(unseen.data, fitted.classes):
        raise DataError(
            f"The probabilities must be tuned again, so {option('calibration')} needs labels."
        )
    _check_rates(guarantees, fitted.classes, unseen.data)

    extractor = fitted.backbone.extractor(device)
    precise = to_device(fitted.posterior, device, torch.float64)
    curvature = Curvature.behind(precise, fitted.fitting.covariance)
    chunks = _refusing_repeats(extractor.stream(added, "Adding"), fitted.ledger, len(added))
    posterior, images, ledger = fit_posterior(curvature, chunks, fitted.ledger, device)
    log.info(
        "This is not retraining: the weights, and so the network's mistakes, stay as they are. "
        "To learn from corrected labels, export with %s.",
        option("new_head"),
    )
    fitting = fitted.fitting.model_copy(update={"images": fitted.fitting.images + images})
    fitted = replace(fitted, posterior=posterior, fitting=fitting, ledger=ledger)
    return write(config.out, _recalibrate(old, fitted, extractor, unseen, guarantees, device))


def _check_rates(guarantees: Guarantees, classes: Classes, examples: list[Example]) -> None:
    """Refuse at once what the counts rule out."""
    check_named_classes(guarantees, classes)
    likely = likely_threshold_images(Sets([], examples)) if guarantees.chooses_gamma else []
    # How many of them tune depends on which did so before, which shows only once they are read.
    slack = len(examples) / max(1, len(likely))
    check_counts(guarantees, examples, likely, slack)
    check_class_counts(guarantees, classes, examples, likely, slack)


def _recalibrate(
    old: ClassifierBundle,
    fitted: FittedClassifier,
    extractor: FeatureExtractor,
    sets: Sets,
    guarantees: Guarantees,
    device: torch.device,
) -> CalibratedClassifier:
    images, supply = read_for_calibration(sets.data, fitted.classes, extractor)
    _check_groups_kept(old, images)
    if _are_its_own_folds(old, images, supply):
        log.info("The head was fitted on all of these images, so it is fitted on them again.")
        learnt, first_stage = _learn_again(old, Learner(sets, guarantees, device))
        tuned = learnt.tuned
        flag = learnt.flag
        supply = learnt.splits.supply
    else:
        unseen = unseen_by(fitted.ledger, old.state.detector, images, sets.data)
        tuned = _tune_again(old, fitted, images, unseen, supply, device)
        rate = guarantees.false_alarm_rate
        flag = recalibrate_flag(old, unseen, sets.all_foreign, extractor, rate, supply)
        first_stage = _keep_first_stage(
            old, unseen.examples, sets.all_foreign, flag.false_alarm_rate, device
        )

    dropout = FittedDropout.of(old)
    bundle, scored = calibrate_classifier(
        tuned, flag, first_stage, dropout, guarantees, supply, device
    )
    _check_labels(old, scored)
    manifest = bundle.manifest.model_copy(update={"quantisation": old.manifest.quantisation})
    # A flag that is fitted again keeps the foreign examples that it had.
    ledger = bundle.state.ledger.inherit(Role.FOREIGN, old.state.ledger)
    state = replace(bundle.state, ledger=ledger)
    bundle = replace(bundle, manifest=manifest, state=state, origin=old.origin)
    return CalibratedClassifier(bundle, scored)


def _check_groups_kept(old: ClassifierBundle, images: FeatureSet) -> None:
    """Refuse a bundle's own calibration images if they have lost their groups."""
    before = old.manifest.calibration
    if not before.grouped:
        return
    ledger = old.state.ledger
    counted = np.isin(images.digests, ledger.fingerprints(Role.CALIBRATION))
    if before.kind == "held-out":
        counted &= ~ledger.overlaps(images, Role.FITTING, Role.TUNING)
    known = images.rows(counted)
    if count_groups(known.examples) > _REGROUPING_ALLOWED * before.images + _GROUPS_LEFT_OUT:
        raise DataError(
            f"These images were in {before.images:,} groups when they calibrated the bundle, and "
            f"would now count as independent. Give their groups again, with {option('group_by')} "
            "or a `group` column."
        )


def _are_its_own_folds(old: ClassifierBundle, images: FeatureSet, supply: Supply) -> bool:
    """Return whether these are just the labelled images that a head was cross-fitted on.

    None of them is held out, so they can calibrate only by being folded again.

    Raises:
        DataError: They are only a part of those, or lack their labels.
    """
    if old.manifest.calibration.kind != "cross-fitted":
        return False
    own = np.isin(images.digests, old.state.ledger.fingerprints(Role.FITTING))
    if len(images.rows(~own).without(supply.strays)) >= FEWEST_CALIBRATION_IMAGES:
        return False
    whole = own.sum() >= old.manifest.fitting.images
    if not whole or not _any_labelled(images.examples, old.manifest.classes):
        raise DataError(
            "The bundle's head was fitted on these images. Give all of those with their labels, to "
            f"have it fitted again, or at least {FEWEST_CALIBRATION_IMAGES} new ones."
        )
    return True


def _learn_again(old: ClassifierBundle, learner: Learner) -> tuple[Learnt, FittedFirstStage | None]:
    """Fit new heads on a bundle's backbones, as export does."""
    manifest = old.manifest
    classes = manifest.classes
    network = UnfittedClassifier(FeatureGraph.of(old), classes, manifest.fitting.covariance, None)
    learnt = learner.learn(network, earlier=old.state.detector.score)
    stage = first_stage_of(old)
    if stage is None:
        return learnt, None

    backbone = FeatureGraph(stage.graph, manifest.input, stage.settings.layout)
    network = UnfittedClassifier(backbone, classes, stage.settings.fitting.covariance, None)
    small = learner.learn(network, like=learnt.splits, teach_foreign=False)
    candidates = compare(small, learnt, ("the small network", "the large network"), learner)
    first_stage = candidates.cascade.first_stage
    assert first_stage is not None
    # Foreign examples that were given before may have raised this, and are no longer at hand.
    return learnt, first_stage.passing_on_up_to(stage.settings.passing_on.familiarity)


def _keep_first_stage(
    old: ClassifierBundle,
    unseen: list[Example],
    foreign: list[Example],
    false_alarm_rate: float,
    device: torch.device,
) -> FittedFirstStage | None:
    """Return a cascade's small network as it is, with its answers for some new images."""
    stage = first_stage_of(old)
    if stage is None:
        return None
    manifest = old.manifest
    graph, settings, state = stage
    backbone = FeatureGraph(graph, manifest.input, settings.layout)
    first_stage = FittedFirstStage(
        backbone=backbone,
        fitting=settings.fitting,
        sampling=settings.sampling,
        flag=settings.flag,
        state=state,
        passing_on=settings.passing_on,
        answers=answer_by(backbone, state, settings.sampling, manifest.classes, unseen, device),
    )
    first_stage = first_stage.passing_on_up_to(least_familiarity(false_alarm_rate))
    return first_stage.wary_of(foreign, manifest.classes, device)


def _tune_again(
    old: ClassifierBundle,
    fitted: FittedClassifier,
    images: FeatureSet,
    unseen: FeatureSet,
    supply: Supply,
    device: torch.device,
) -> TunedClassifier:
    earlier = Tempered(old.manifest.sampling, old.manifest.calibration.softmax_temperature)
    ledger = fitted.ledger
    drawn = draw_tuning(unseen.examples)
    learnt = ledger.overlaps(images, Role.TUNING) & ledger.overlaps(images, Role.FITTING)
    if learnt.sum() >= len(drawn) / 2:
        # These tuned a new head and then trained it. What they showed still stands.
        return as_tuned(fitted, earlier, images.rows(learnt), unseen, device)

    # Images that tuned the bundle before can never set thresholds, so they tune it again.
    tunes = ledger.overlaps(unseen, Role.TUNING)
    if tunes.sum() < len(drawn) / 2 and _any_labelled(drawn, fitted.classes):
        tunes |= unseen.among(drawn)
    tuning = unseen.rows(tunes).without(supply.strays)
    return tune(fitted, tuning, unseen.rows(~tunes), earlier, device)


def _check_labels(old: ClassifierBundle, scored: Scored) -> None:
    earlier_accuracy = old.manifest.calibration.accuracy
    labelled = scored.rows(scored.labels != UNLABELLED)
    if not earlier_accuracy or len(labelled) == 0:
        return
    accuracy = np.mean(labelled.softmax.best == labelled.labels)
    if accuracy < earlier_accuracy / 3:
        raise DataError(
            f"The network is right on {accuracy:.1%} of these images, and was on "
            f"{earlier_accuracy:.1%} of those before: check their labels."
        )


def _refusing_repeats(
    chunks: Iterable[FeatureSet], ledger: DataLedger, total: int
) -> Iterator[FeatureSet]:
    """Pass on images for a covariance, and at the end object to those that it holds already."""
    held = ledger.fingerprints(Role.FITTING)
    repeated = 0
    for chunk in chunks:
        repeated += int(np.isin(chunk.digests, held).sum())
        yield chunk
    if repeated > total / 2:
        raise DataError(
            f"The covariance holds {repeated:,} of these images already, and would count them "
            "twice: give only the new ones."
        )
    if repeated:
        log.warning(
            "About %d of these images were in the covariance, and now count twice.", repeated
        )


def _any_labelled(examples: list[Example], classes: Classes) -> bool:
    return bool(np.any(classes.indices_of(examples) != UNLABELLED))
