"""Make a classifier's bundle from a network and its images."""

from dataclasses import replace
from functools import partial

import torch

from demur.bundle.contents import ClassifierBundle
from demur.datasets.sets import open_set
from demur.errors import DataError, ModelError
from demur.evaluation.scoring import Scored
from demur.export.backbone.dropout_graphs import DropoutConfig, add_dropout
from demur.export.backbone.feature_graph import HEAD_INPUT
from demur.export.backbone.int8 import Outcome, in_int8, measure_loss
from demur.export.calibration.classification import CalibratedClassifier, calibrate_classifier
from demur.export.calibration.counts import check_class_counts, check_counts
from demur.export.calibration.guarantees import check_named_classes, parse_guarantees
from demur.export.checks.diagnosis import check_answers
from demur.export.config import ExportConfig
from demur.export.fitting.cascade import FittedFirstStage
from demur.export.fitting.classifier import UnfittedClassifier
from demur.export.fitting.dropout import fit_for_classes
from demur.export.fitting.sets import Sets, open_sets
from demur.export.fitting.splits import check_enough_images, likely_threshold_images
from demur.export.recipes.classification.cascading import compare, quickest_good, warn_if_useless
from demur.export.recipes.classification.networks import take_networks_apart
from demur.export.recipes.classification.steps import Learner, Learnt, can_cross_fit, write
from demur.system.spelling import option


def export(config: ExportConfig, device: torch.device) -> ClassifierBundle:
    """Take the networks apart, learn from the images, and write the bundle."""
    # All that can be refused quickly comes first, before the long passes over the images.
    guarantees = parse_guarantees(config)
    sets = _open_sets(config)
    check_enough_images(sets, can_cross_fit(config.fits_head, sets, guarantees))
    threshold_images = likely_threshold_images(sets) if guarantees.chooses_gamma else []
    check_counts(guarantees, sets.unseen, threshold_images)
    main, small, names = take_networks_apart(config, sets)
    check_named_classes(guarantees, main.classes)
    check_class_counts(guarantees, main.classes, sets.unseen, threshold_images)
    graphs = None
    if config.asks_for_dropout:
        wanted = DropoutConfig(config.adf, config.dropout_layers)
        graphs = add_dropout(main.backbone, HEAD_INPUT, wanted, device)
    int8 = None
    if config.precision == "int8":
        int8 = main._replace(backbone=in_int8(main.backbone, sets.data))

    learner = Learner(sets, guarantees, device)
    learnt = learner.learn(main)
    quantisation = None
    if int8 is not None:
        exact = _outcome(learnt, device)
        learnt = learner.learn(int8, like=learnt.splits)
        quantisation = measure_loss(_outcome(learnt, device), exact, config.max_accuracy_loss)

    first_stage = None
    if small is not None:
        learnt, first_stage = _add_small_network(small, learnt, names, learner, config)

    dropout = None
    if graphs is not None:
        preprocessing = main.backbone.preprocessing
        tuning = learnt.tuned.tuning
        dropout = fit_for_classes(graphs, config.dropout_rate, tuning, preprocessing, main.classes)

    bundle, scored = calibrate_classifier(
        learnt.tuned, learnt.flag, first_stage, dropout, guarantees, learnt.splits.supply, device
    )
    _check_accuracy(config, bundle, scored)
    manifest = bundle.manifest.model_copy(update={"quantisation": quantisation})
    return write(config.out, CalibratedClassifier(replace(bundle, manifest=manifest), scored))


def _open_sets(config: ExportConfig) -> Sets:
    unseen = config.unseen or (config.fits_head and config.calibration is None)
    read = partial(open_set, selection=config.selection)
    sets = open_sets(config.data, config.calibration, unseen, read)
    if config.expect_accuracy and not (config.expect_accuracy <= 1 and sets.labels):
        raise DataError(
            f"{option('expect_accuracy')} is a share, such as 0.9 or 90%, and needs labels."
        )
    return replace(sets, foreign=config.open_foreign(open_set))


def _add_small_network(
    small: UnfittedClassifier,
    large: Learnt,
    names: tuple[str, str],
    learner: Learner,
    config: ExportConfig,
) -> tuple[Learnt, FittedFirstStage | None]:
    """Return the cascade. If the user named no model, either network may do better alone."""
    untaught = learner.learn(small, like=large.splits, teach_foreign=False)
    candidates = compare(untaught, large, names, learner)
    if config.model is not None:
        warn_if_useless(candidates)
        return large, candidates.cascade.first_stage

    chosen = quickest_good(candidates)
    if chosen is candidates.small and learner.sets.all_foreign:
        return learner.learn(small, like=large.splits), None
    return chosen.learnt, chosen.first_stage


def _outcome(learnt: Learnt, device: torch.device) -> Outcome:
    return Outcome(learnt.answers(learnt.tuned.trials, device), learnt.flag.figures)


def _check_accuracy(config: ExportConfig, bundle: ClassifierBundle, scored: Scored) -> None:
    expected = config.expect_accuracy
    if expected is None:
        if not config.fits_head:
            check_answers(scored.softmax.best, scored.labels, bundle.manifest.classes)
        return
    accuracy = bundle.manifest.calibration.accuracy or 0
    if accuracy < expected:
        raise ModelError(
            f"The network is right on {accuracy:.1%} of the calibration images, below "
            f"{option('expect_accuracy', expected)}. Check the preprocessing and the class order."
        )
