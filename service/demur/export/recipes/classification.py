"""Make a classifier's bundle: fit, tune, calibrate and write."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from demur.bundle.classification import CovarianceFitting
from demur.bundle.contents import ClassifierBundle
from demur.bundle.locations import Location
from demur.bundle.manifest import Guarantees
from demur.bundle.store import write_bundle
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED, Classes, read_names
from demur.datasets.layouts import find_validation_set
from demur.datasets.ledger import DataLedger, Role
from demur.datasets.sets import open_set
from demur.errors import DataError, ModelError
from demur.evaluation.report import calibration_report
from demur.evaluation.scoring import Scored
from demur.export.backbone.dropout_graphs import DropoutConfig, add_dropout
from demur.export.backbone.feature_graph import HEAD_INPUT, FeatureGraph
from demur.export.backbone.int8 import in_int8, measure_loss
from demur.export.backbone.splitting import headless_network, split_network
from demur.export.calibration.classification import (
    CalibratedClassifier,
    TunedClassifier,
    calibrate_classifier,
)
from demur.export.calibration.guarantees import check_named_classes, parse_guarantees
from demur.export.checks.classes import new_classes, trained_classes
from demur.export.checks.diagnosis import check_answers
from demur.export.config import CalibrateConfig, ExportConfig, UpdateConfig
from demur.export.fitting.classifier import FittedClassifier
from demur.export.fitting.dropout import fit_for_classes
from demur.export.fitting.familiarity import fit_ood_score
from demur.export.fitting.head import fit_head
from demur.export.fitting.posterior import choose_covariance, fit_posterior
from demur.export.fitting.splits import (
    Sets,
    familiar_rows,
    make_splits,
    open_sets,
    read_for_calibration,
    rows_among,
    tuning_and_threshold_sets,
)
from demur.export.fitting.tuning import Tempered, confidences, fit_sampling
from demur.export.sources.opening import open_model
from demur.runtime.devices import to_device
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.system.spelling import option
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.laplace.curvature import Curvature

OWN_OPTIONS = frozenset(
    {"new_head", "labels", "layers", "covariance", "expect_accuracy"}
    | {"precision", "max_accuracy_loss"}
    | {"gamma", "max_error", "max_miss", "max_flagged"}
)
_SUSPICIOUSLY_UNFAMILIAR = 0.2

log = logging.getLogger("demur")


def export(config: ExportConfig, device: torch.device) -> ClassifierBundle:
    """Make a bundle from a network and its images."""
    guarantees = parse_guarantees(config)
    unseen = config.unseen or (config.new_head and config.calibration is None)
    read = partial(open_set, selection=config.selection)
    sets = open_sets(config.data, config.calibration, unseen, read)
    if config.expect_accuracy and not (config.expect_accuracy <= 1 and sets.labels):
        raise DataError(
            f"{option('expect_accuracy')} is a share, such as 0.9 or 90%, and needs labels."
        )
    exact, weights, classes = _open_network(config, sets)
    check_named_classes(guarantees, classes)
    form = choose_covariance(exact.layout, len(classes.names), config.covariance)
    # Now, so that an operator without a rule is named before the long part.
    dropout = None
    if config.asks_for_dropout:
        wanted = DropoutConfig(config.adf, config.dropout_layers)
        dropout = add_dropout(exact, HEAD_INPUT, wanted, device)
    backbone = in_int8(exact, sets.data) if config.precision == "int8" else exact

    extractor = backbone.extractor(device)
    splits = make_splits(sets, classes, extractor)
    chunks: Iterable[FeatureSet] = splits.fitting(extractor)
    if config.new_head:
        chunks = list(chunks)
        weights = [fit_head(chunks, classes, device)]
    weights = to_device(weights, device)
    posterior, images, ledger = fit_posterior(
        Curvature(weights, form), chunks, DataLedger(), device
    )
    tuning = ledger.drop_leaked(splits.tuning, Role.FITTING)
    fitted = FittedClassifier(
        backbone=backbone,
        classes=classes,
        posterior=posterior,
        fitting=CovarianceFitting(covariance=form, layers=len(weights), images=images),
        ood_score=fit_ood_score(splits.sample, tuning, extractor, weights[0], weights[0]),
        fitting_strays=splits.fitting_strays,
        ledger=ledger,
    )
    if dropout is not None:
        found = fit_for_classes(
            dropout, config.dropout_rate, tuning, backbone.preprocessing, classes, weights[0]
        )
        fitted = replace(fitted, dropout=found)
    tuned = _tune(fitted, tuning, None, device)
    if config.new_head:
        # Labelled photos are dear, so a new head learns from the tuning images too, now that they
        # have shown how sure such a head may be.
        final = fit_head([*chunks, tuning], classes, device).cpu()
        refitted = replace(
            tuned.fitted,
            posterior=replace(posterior, weights=[final]),
            ood_score=replace(fitted.ood_score, energy_head=final),
            ledger=tuned.fitted.ledger.record(Role.FITTING, tuning),
        )
        tuned = tuned._replace(fitted=refitted)
    bundle, scored = calibrate_classifier(
        tuned, splits.thresholds, guarantees, splits.supply, device
    )

    if config.precision == "int8":
        in_float32 = exact.extractor(device)
        head = weights[0]
        if config.new_head:
            learnt = splits.sample.examples + splits.unsampled + splits.tuning.examples
            head = fit_head([in_float32.extract(learnt, "Fitting in float32")], classes, device)
        loss = measure_loss(scored, in_float32, head, config.max_accuracy_loss)
        bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"quantisation": loss}))
    _check_accuracy(config, bundle, scored)
    return _write(config.out, CalibratedClassifier(bundle, scored))


def calibrate(
    old: ClassifierBundle, config: CalibrateConfig, device: torch.device
) -> ClassifierBundle:
    """Tune a bundle and set its thresholds again. Nothing is refitted."""
    examples = open_set(config.data, config.selection)
    guarantees = parse_guarantees(config, old.manifest.targets)
    fitted = FittedClassifier.of(old)
    extractor = fitted.backbone.extractor(device)
    return _write(config.out, _recalibrate(old, fitted, extractor, examples, guarantees, device))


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
    added, _ = familiar_rows(open_set(data, config.selection), fitted.classes)
    held_out = open_set(calibration, config.selection)
    if old.manifest.calibration.labelled and not _any_labelled(held_out, fitted.classes):
        raise DataError(
            f"The probabilities must be tuned again, so {option('calibration')} needs labels."
        )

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
    return _write(config.out, _recalibrate(old, fitted, extractor, held_out, guarantees, device))


def _open_network(config: ExportConfig, sets: Sets) -> tuple[FeatureGraph, list[Tensor], Classes]:
    """Return the backbone, the trained last layers if they are to stay, and the classes."""
    given_names = None if config.labels is None else read_names(config.labels)
    source = open_model(config.model, config.weights)
    options = config.preprocessing
    # Nearest neighbours keep the fine grain that reduced decoding averages away.
    smooth = (source.preprocessing | options).get("interpolation") != "nearest"
    options.setdefault("reduced_decoding", smooth)
    if config.new_head:
        backbone = headless_network(source, sets.data, options, config.asks_for_dropout)
        return backbone, [], new_classes(sets, given_names)

    network = split_network(source, sets.data, options, config.layers, config.asks_for_dropout)
    own_names = source.names
    # Fine-tuning may have changed the classes that the network's author named.
    if source.retrained and len(own_names or ()) != len(network.weights[0]):
        own_names = None
    check_accuracy = config.expect_accuracy is None
    classes = trained_classes(network, sets, given_names or own_names, check_accuracy)
    return network.backbone, [torch.from_numpy(matrix) for matrix in network.weights], classes


def _tune(
    fitted: FittedClassifier, tuning: FeatureSet, earlier: Tempered | None, device: torch.device
) -> TunedClassifier:
    """Fit the probabilities. Without labels, any earlier settings stay."""
    fitted = replace(fitted, ledger=fitted.ledger.record(Role.TUNING, tuning))
    labelled = fitted.classes.indices_of(tuning.examples) != UNLABELLED
    if labelled.any():
        tuning = tuning.rows(labelled)
    elif earlier is not None:
        return _as_tuned(fitted, earlier, tuning, device)
    tempered = fit_sampling(fitted.posterior, tuning, fitted.classes, device)
    return _as_tuned(fitted, tempered, tuning, device)


def _as_tuned(
    fitted: FittedClassifier, tempered: Tempered, tuning: FeatureSet, device: torch.device
) -> TunedClassifier:
    head = LaplaceHead(fitted.posterior, tempered.sampling, device)
    return TunedClassifier(fitted, tempered, confidences(head, tuning))


def _recalibrate(
    old: ClassifierBundle,
    fitted: FittedClassifier,
    extractor: FeatureExtractor,
    examples: list[Example],
    guarantees: Guarantees,
    device: torch.device,
) -> CalibratedClassifier:
    check_named_classes(guarantees, fitted.classes)
    images, supply = read_for_calibration(examples, fitted.classes, extractor)
    earlier = Tempered(old.manifest.sampling, old.manifest.calibration.softmax_temperature)
    ledger = fitted.ledger
    unseen = ledger.drop_leaked(images, Role.FITTING)
    drawn, _ = tuning_and_threshold_sets(unseen.examples)

    learnt = ledger.overlaps(images, Role.TUNING) & ledger.overlaps(images, Role.FITTING)
    if learnt.sum() >= len(drawn) / 2:
        # These tuned a new head and then trained it. What they showed still stands.
        tuned = _as_tuned(fitted, earlier, images.rows(learnt), device)
        held_out = unseen
    else:
        # Images that tuned the bundle before can never set thresholds, so they tune it again.
        tunes = ledger.overlaps(unseen, Role.TUNING)
        if tunes.sum() < len(drawn) / 2 and _any_labelled(drawn, fitted.classes):
            tunes |= rows_among(unseen, drawn)
        tuning = unseen.rows(tunes & ~rows_among(unseen, supply.strays))
        tuned = _tune(fitted, tuning, earlier, device)
        held_out = unseen.rows(~tunes)

    bundle, scored = calibrate_classifier(tuned, held_out, guarantees, supply, device)
    _compare_with_earlier(old, scored)
    return CalibratedClassifier(replace(bundle, origin=old.origin), scored)


def _compare_with_earlier(old: ClassifierBundle, scored: Scored) -> None:
    """Stop if the labels seem wrong, and warn if the images are of another kind."""
    earlier_accuracy = old.manifest.calibration.accuracy
    labelled = scored.rows(scored.labels != UNLABELLED)
    if earlier_accuracy and len(labelled) > 0:
        accuracy = np.mean(labelled.logits.argmax(1) == labelled.labels)
        if accuracy < earlier_accuracy / 3:
            raise DataError(
                f"The network is right on {accuracy:.1%} of these images, and was on "
                f"{earlier_accuracy:.1%} of those before: check their labels."
            )
    as_before = replace(
        scored,
        familiarity=old.state.detector.p_values(scored.ood_score),
        thresholds=scored.thresholds._replace(familiarity=old.manifest.thresholds.familiarity),
    )
    unfamiliar = as_before.unfamiliar.mean()
    if unfamiliar > _SUSPICIOUSLY_UNFAMILIAR:
        log.warning(
            "%.0f%% of these images were unfamiliar; now their kind will pass.", 100 * unfamiliar
        )


def _refusing_repeats(
    chunks: Iterable[FeatureSet], ledger: DataLedger, total: int
) -> Iterable[FeatureSet]:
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


def _check_accuracy(config: ExportConfig, bundle: ClassifierBundle, scored: Scored) -> None:
    expected = config.expect_accuracy
    if expected is None:
        if not config.new_head:
            check_answers(scored.logits.argmax(1), scored.labels, bundle.manifest.classes)
        return
    accuracy = bundle.manifest.calibration.accuracy or 0
    if accuracy < expected:
        raise ModelError(
            f"The network is right on {accuracy:.1%} of the calibration images, below "
            f"{option('expect_accuracy', expected)}. Check the preprocessing and the class order."
        )


def _any_labelled(examples: list[Example], classes: Classes) -> bool:
    return bool(np.any(classes.indices_of(examples) != UNLABELLED))


def _write(out: Location, calibrated: CalibratedClassifier) -> ClassifierBundle:
    report = partial(calibration_report, scored=calibrated.scored)
    return write_bundle(out, calibrated.bundle, report)
