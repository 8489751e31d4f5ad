"""From a trained network and its images to a bundle."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from demur.bundle.manifest import (
    CovarianceForm,
    Fitting,
    Guarantees,
    Manifest,
    Precision,
    Strays,
    Task,
)
from demur.bundle.serialisation import to_arrays, weight_names
from demur.bundle.store import Arrays, Bundle, Location, check_destination
from demur.classifier import activations
from demur.datasets.labels import Classes, Names, read_names
from demur.datasets.ledger import marks
from demur.datasets.regression_targets import open_measured
from demur.datasets.sets import Data, Selection, open_set
from demur.errors import DataError, ModelError
from demur.evaluation.scoring import Scored
from demur.export.backbone.dropout_graphs import DropoutConfig, DropoutGraphs
from demur.export.backbone.int8 import check_precision, in_int8, measure_loss
from demur.export.backbone.preprocessing import PREPROCESSING_OPTIONS
from demur.export.backbone.splitting import HEAD_INPUT, SplitNetwork, split_network
from demur.export.calibration.classification import calibrated, without_fitted, write_with_report
from demur.export.calibration.guarantees import check_targets, parse_targets
from demur.export.checks.classes import new_classes, trained_classes
from demur.export.checks.diagnosis import check_answers
from demur.export.fitting.curvature import Curvature, fit_head, fit_novelty, plan_fitting
from demur.export.fitting.dropout import fit_for_classes
from demur.export.fitting.splits import Splits, make_splits, open_sets
from demur.export.fitting.tuning import tune
from demur.export.recipes.regression import export_regression
from demur.export.sources.opening import Model, open_model
from demur.predictor import choose_device
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.session import Session


def export_bundle(
    model: Model,
    data: Data,
    out: Location,
    *,
    task: Task = "classification",
    calibration: Data | None = None,
    exclude: Sequence[str] = (),
    group_by: str | None = None,
    unseen: bool = False,
    new_head: bool = False,
    weights: str | PathLike[str] | None = None,
    labels: Names | None = None,
    layers: int = 1,
    covariance: CovarianceForm | None = None,
    expect_accuracy: float | None = None,
    precision: Precision = "float32",
    max_accuracy_loss: float | None = None,
    device: str = "auto",
    **options: Any,
) -> Bundle:
    """Fit on `data`, calibrate on images that the network never saw, and write `out`.

    `options` are `size`, and the fields of `Preprocessing`, `Guarantees` and `DropoutConfig`. Regression
    takes `target` and `coverage` too.
    """
    check_destination(Path(out))
    wanted = DropoutConfig.taken_from(options, task)
    check_precision(precision, max_accuracy_loss, has_dropout=bool(wanted))
    preprocessing = {name: options.pop(name) for name in PREPROCESSING_OPTIONS & options.keys()}
    chosen_device = choose_device(device)
    selection = Selection(exclude, group_by)
    if task == "regression":
        if new_head or labels or layers != 1 or covariance or expect_accuracy is not None:
            raise ModelError(
                "--new-head, --labels, --layers, --covariance and --expect-accuracy are for "
                "classifiers: leave them out."
            )
        assert wanted is not None
        read = partial(open_measured, columns=options.get("target", ()), selection=selection)
        sets, source = open_sets(data, calibration, unseen, read), open_model(model, weights)
        return export_regression(source, sets, out, preprocessing, wanted, options, chosen_device)
    targets = parse_targets(options)
    if covariance not in (None, *get_args(CovarianceForm)):
        raise ModelError(f"--covariance is one of {get_args(CovarianceForm)}, not {covariance!r}.")
    if layers < 1 or (new_head and layers > 1):
        raise ModelError("--layers must be at least 1, and just 1 with --new-head.")
    unseen = unseen or (new_head and calibration is None)
    sets = open_sets(data, calibration, unseen, partial(open_set, selection=selection))
    if expect_accuracy and not (expect_accuracy <= 1 and sets.labels):
        raise DataError("--expect-accuracy is a share, such as 0.9 or 90%, and needs labels.")
    given = None if labels is None else read_names(labels)
    source = open_model(model, weights)
    uncertain = 0 if new_head else layers
    # Nearest neighbours keep the fine grain that reduced decoding averages away.
    smooth = (source.preprocessing | preprocessing).get("interpolation") != "nearest"
    preprocessing.setdefault("reduced_decoding", smooth)
    extractor = split_network(source, sets.data, preprocessing, uncertain, passes=bool(wanted))
    # Now, so that an operator without a rule is named before the long part.
    additions = DropoutGraphs.build(extractor, HEAD_INPUT, wanted) if wanted else None
    if new_head:
        classes = new_classes(sets, given)
    else:
        # Fine-tuning may have changed the classes that the network's author named.
        stale = source.retrained and len(source.names or ()) != len(extractor.weights[0])
        own = None if stale else source.names
        classes = trained_classes(extractor, sets, given or own, expect_accuracy is None)
    del source  # A large network would otherwise stay in memory twice.
    served = in_int8(extractor, sets.data) if precision == "int8" else extractor
    observer = FeatureExtractor(served.preprocessing, Session(served.graph, chosen_device.index))
    check_targets(targets, classes)
    fitting = plan_fitting(served, len(classes.names), covariance)
    splits = make_splits(sets, classes, observer, served.geometry)
    bundle, scored = fit_bundle(
        served, observer, splits, classes, fitting, targets, chosen_device, additions
    )
    if precision == "int8":
        loss = measure_loss(extractor, splits, scored, classes, max_accuracy_loss, chosen_device)
        bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"quantisation": loss}))
    if expect_accuracy is None and not new_head:
        check_answers(scored.logits.argmax(1), scored.labels, classes)
    accuracy = bundle.manifest.calibration and bundle.manifest.calibration.accuracy
    if expect_accuracy and (accuracy or 0) < expect_accuracy:
        raise ModelError(
            f"The network is right on {accuracy or 0:.1%} of the calibration images, below "
            f"--expect-accuracy {expect_accuracy:g}. Check the preprocessing and the class order."
        )
    return write_with_report(out, bundle, scored)


def fit_bundle(
    extractor: SplitNetwork,
    observer: FeatureExtractor,
    splits: Splits,
    classes: Classes,
    fitting: Fitting,
    targets: Guarantees,
    device: torch.device,
    additions: DropoutGraphs | None = None,
) -> tuple[Bundle, Scored]:
    """The bundle, and its answers on the images that set its thresholds."""
    chunks: Iterable[FeatureSet] = splits.fitting(observer)
    weights = [torch.from_numpy(matrix).to(device) for matrix in extractor.weights]
    if not extractor.weights:
        chunks = list(chunks)
        weights = [fit_head(chunks, extractor.width, classes, device)]
    arrays: Arrays = {"reference": np.empty(0)} | dict.fromkeys(
        ("used.fitting", "used.tuning"), np.empty(0, np.uint32)
    )
    for name, matrix in zip(weight_names(fitting.layers), weights, strict=True):
        arrays |= to_arrays(name, matrix)
    curvature = Curvature(fitting, arrays, device)
    for chunk in chunks:
        curvature.add(chunk)
    arrays |= curvature.arrays()

    tuning = without_fitted(splits.tuning, arrays["used.fitting"])
    view = partial(activations, weights=weights[0])
    novelty = fit_novelty(splits.sample, tuning, observer, view, extractor.hidden_widths)
    manifest = Manifest(
        labels=list(classes.names),
        synsets=list(classes.synsets),
        input=extractor.preprocessing,
        fitting=curvature.fitting,
        strays=Strays(fitting=splits.fitting_strays),
    )
    draft = Bundle("", manifest, extractor.graph, arrays | to_arrays("novelty", novelty))
    if additions:
        draft = fit_for_classes(additions.added_to(draft), tuning, additions.wanted, device)
    tuned = tune(draft, tuning, device)
    if not extractor.weights:
        # Labelled photos are dear, so a new head learns from the tuning images too, now that they
        # have shown how sure such a head may be.
        final = fit_head([*chunks, tuning], extractor.width, classes, device)
        used = np.union1d(arrays["used.fitting"], marks(tuning))
        tuned.draft.arrays.update(to_arrays("weights", final) | {"used.fitting": used})
    return calibrated(tuned, splits.thresholds, targets, splits.supply, device)
