"""Make a classifier's bundle from a network and its images."""

from dataclasses import replace
from functools import partial
from os import PathLike

import torch
from torch import Tensor

from demur.bundle.classification import Quantisation
from demur.bundle.contents import ClassifierBundle
from demur.bundle.manifest import Guarantees
from demur.datasets.class_names import read_names
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.sets import open_set
from demur.errors import DataError, ModelError
from demur.evaluation.scoring import Scored
from demur.export.backbone.dropout_graphs import DropoutConfig, add_dropout
from demur.export.backbone.feature_graph import HEAD_INPUT
from demur.export.backbone.int8 import in_int8, measure_loss
from demur.export.backbone.splitting import headless_network, split_network
from demur.export.calibration.classification import CalibratedClassifier, calibrate_classifier
from demur.export.calibration.guarantees import check_named_classes, parse_guarantees
from demur.export.checks.classes import new_classes, trained_classes
from demur.export.checks.diagnosis import check_answers
from demur.export.config import ExportConfig
from demur.export.fitting.classifier import UnfittedClassifier
from demur.export.fitting.dropout import fit_for_classes
from demur.export.fitting.head import fit_head
from demur.export.fitting.posterior import choose_covariance
from demur.export.fitting.sets import Sets, open_sets
from demur.export.fitting.splits import check_enough_images
from demur.export.recipes.classification.cascading import compare, quickest_good
from demur.export.recipes.classification.steps import (
    Learnt,
    can_cross_fit,
    learn,
    read_splits,
    write,
)
from demur.export.sources.opening import Model, open_model
from demur.export.sources.source import Source
from demur.images.preprocessing import Preprocessing
from demur.system.spelling import option
from demur.uncertainty.laplace.posterior import linear

_SMALL_BACKBONE = "timm:mobilenetv3_large_100.ra_in1k"
_LARGE_BACKBONE = "hf:facebook/dinov2-small"
"""What demur tries where no model is named. Both are under the Apache 2.0 licence."""


def export(config: ExportConfig, device: torch.device) -> ClassifierBundle:
    """Take a network apart, learn from the images, and write the bundle."""
    guarantees = parse_guarantees(config)
    sets = _open_sets(config)
    check_enough_images(sets, can_cross_fit(config.fits_head, sets, guarantees))
    if config.model is None or config.then is not None:
        return _export_cascade(config, sets, guarantees, device)
    exact = _take_apart(open_model(config.model, config.weights), config, sets)
    check_named_classes(guarantees, exact.classes)
    # Now, so that an operator without a rule is named before the long part.
    graphs = None
    if config.asks_for_dropout:
        wanted = DropoutConfig(config.adf, config.dropout_layers)
        graphs = add_dropout(exact.backbone, HEAD_INPUT, wanted, device)
    network = exact
    if config.precision == "int8":
        network = exact._replace(backbone=in_int8(exact.backbone, sets.data))

    extractor = network.backbone.extractor(device)
    splits = read_splits(network, sets, guarantees, extractor)
    learnt = learn(network, splits, sets, guarantees, extractor, device)
    dropout = None
    if graphs is not None:
        preprocessing = network.backbone.preprocessing
        tuning = learnt.tuned.tuning
        dropout = fit_for_classes(graphs, config.dropout_rate, tuning, preprocessing, exact.classes)
    bundle, scored = calibrate_classifier(
        learnt.tuned, learnt.flag, None, dropout, guarantees, splits.supply, device
    )

    if config.precision == "int8":
        loss = _quantisation_loss(exact, learnt, scored, config.max_accuracy_loss, device)
        bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"quantisation": loss}))
    _check_accuracy(config, bundle, scored)
    return write(config.out, CalibratedClassifier(bundle, scored))


def _export_cascade(
    config: ExportConfig, sets: Sets, guarantees: Guarantees, device: torch.device
) -> ClassifierBundle:
    """Learn two networks from the same splits. Without a model, keep what is worth its time."""
    first = _SMALL_BACKBONE if config.model is None else config.model
    second = _LARGE_BACKBONE if config.then is None else config.then
    large = _take_apart(open_model(second, None), config, sets)
    check_named_classes(guarantees, large.classes)
    small = _take_apart(open_model(first, config.weights), config, sets, beside=large)

    large_extractor = large.backbone.extractor(device)
    splits = read_splits(large, sets, guarantees, large_extractor)
    learnt_large = learn(large, splits, sets, guarantees, large_extractor, device)
    small_extractor = small.backbone.extractor(device)
    small_splits = splits.seen_by(small_extractor)
    learnt_small = learn(small, small_splits, sets, guarantees, small_extractor, device)

    candidates = compare(learnt_small, learnt_large, (_name(first), _name(second)), device)
    chosen = quickest_good(candidates) if config.model is None else candidates.cascade
    learnt = chosen.learnt
    calibrated = calibrate_classifier(
        learnt.tuned, learnt.flag, chosen.first_stage, None, guarantees, splits.supply, device
    )
    _check_accuracy(config, *calibrated)
    return write(config.out, calibrated)


def _name(model: Model) -> str:
    return str(model) if isinstance(model, str | PathLike) else type(model).__name__


def _open_sets(config: ExportConfig) -> Sets:
    unseen = config.unseen or (config.fits_head and config.calibration is None)
    read = partial(open_set, selection=config.selection)
    sets = open_sets(config.data, config.calibration, unseen, read)
    if config.expect_accuracy and not (config.expect_accuracy <= 1 and sets.labels):
        raise DataError(
            f"{option('expect_accuracy')} is a share, such as 0.9 or 90%, and needs labels."
        )
    return replace(sets, foreign=config.open_foreign(open_set))


def _take_apart(
    source: Source, config: ExportConfig, sets: Sets, beside: UnfittedClassifier | None = None
) -> UnfittedClassifier:
    """Split a network. A cascade's small one takes its pixels and classes from `beside`."""
    given_names = None if config.labels is None else read_names(config.labels)
    options = config.preprocessing
    # Nearest neighbours keep the fine grain that reduced decoding averages away.
    smooth = (source.preprocessing | options).get("interpolation") != "nearest"
    options.setdefault("reduced_decoding", smooth)
    if beside is not None:
        given_names = beside.classes
        options |= beside.backbone.preprocessing.geometry

    weights: list[Tensor] | None = None
    if config.fits_head:
        backbone = headless_network(source, sets.data, options, config.asks_for_dropout)
        classes = new_classes(sets, given_names)
    else:
        network = split_network(source, sets.data, options, config.layers, config.asks_for_dropout)
        backbone = network.backbone
        weights = [torch.from_numpy(matrix) for matrix in network.weights]
        own_names = source.names
        # Fine-tuning may have changed the classes that the network's author named.
        if source.retrained and len(own_names or ()) != len(weights[0]):
            own_names = None
        check_accuracy = config.expect_accuracy is None
        own_classes = Classes(own_names) if own_names else None
        classes = trained_classes(network, sets, given_names or own_classes, check_accuracy)
    if beside is not None:
        _check_same_pixels(backbone.preprocessing, beside.backbone.preprocessing)
        classes = beside.classes
    covariance = choose_covariance(backbone.layout, len(classes.names), config.covariance)
    return UnfittedClassifier(backbone, classes, covariance, weights)


def _check_same_pixels(small: Preprocessing, large: Preprocessing) -> None:
    if small.shape != large.shape:
        raise ModelError(
            f"A cascade decodes each image once, but its networks take {small.shape} and "
            f"{large.shape} (height, width, channels): choose two that take the same."
        )


def _quantisation_loss(
    exact: UnfittedClassifier,
    learnt: Learnt,
    scored: Scored,
    limit: float | None,
    device: torch.device,
) -> Quantisation:
    """Compare the out-of-sample answers with those that the same steps give in float32."""
    tuned = learnt.tuned
    examples = [example for trial in tuned.trials for example in trial.images.examples]
    if exact.weights is None and not tuned.cross_fitted:
        examples += learnt.splits.fitting.sample.examples + tuned.tuning.images.examples
    if exact.weights is None:
        examples += learnt.splits.fitting.unsampled
    images = exact.backbone.extractor(device).extract(examples, "Comparing with float32")

    guesses: dict[Example, int] = {}
    for trial in tuned.trials:
        unseen = images.select(trial.images.examples)
        if exact.weights is None:
            others = images.without(trial.images.examples).without(learnt.splits.fitting.strays)
            head = fit_head([others], exact.classes, device).cpu()
        else:
            head = exact.weights[0]
        best = linear(unseen.output.features, head).argmax(1)
        guesses.update(zip(unseen.examples, best.tolist(), strict=True))
    return measure_loss(scored, guesses, limit)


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
