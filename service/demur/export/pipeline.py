"""From a trained network and its images to a bundle."""

from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demur.bundle import Bundle, Location, check_destination, write_bundle
from demur.classifier import activations, to_arrays
from demur.errors import DataError
from demur.evaluation.report import calibration_report
from demur.evaluation.scoring import Scored
from demur.export.calibration import Calibrator, check_classes, observe_unseen
from demur.export.extractor import Extractor, make_extractor
from demur.export.fitting import check_size, fit_covariance, fit_novelty
from demur.export.sources import Model, open_model
from demur.export.splits import Sets, choose_sets
from demur.export.targets import parse_targets
from demur.graph.runner import Runner
from demur.images.labels import UNLABELLED, Names, label_numbers, possible_names, read_names
from demur.images.sets import Data
from demur.manifest import CovarianceForm, Fitting, Manifest, Targets
from demur.observation import Observed, Observer
from demur.predictor import choose_device
from demur.uncertainty.optimisation import fit_linear_head


def export_bundle(
    model: Model,
    data: Data,
    out: Location,
    *,
    calibration: Data | None = None,
    unseen: bool = False,
    new_head: bool = False,
    weights: str | PathLike[str] | None = None,
    labels: Names | None = None,
    covariance: CovarianceForm = "blocks",
    device: str = "auto",
    **options: Any,
) -> Bundle:
    """Fit on `data`, calibrate on images that the network never saw, and write `out`.

    `options` are `size`, and the fields of `Preprocessing` and of `Targets`.
    """
    check_destination(Path(out))
    targets, chosen_device = parse_targets(options), choose_device(device)
    sets = choose_sets(data, calibration, unseen or (new_head and calibration is None))
    source = open_model(model, weights)
    extractor = make_extractor(source, sets.fitting, options, new_head)
    names = read_names(labels) if labels is not None else None if new_head else source.names
    observer = Observer(extractor.preprocessing, Runner(extractor.graph, chosen_device.index))
    bundle, scored = fit_bundle(
        extractor, observer, sets, chosen_device, names, covariance, targets
    )
    return write_bundle(out, bundle, partial(calibration_report, scored=scored))


def fit_bundle(
    extractor: Extractor,
    observer: Observer,
    sets: Sets,
    device: torch.device,
    names: list[str] | None,
    form: CovarianceForm,
    targets: Targets,
) -> tuple[Bundle, Scored]:
    """The bundle, and its answers on the images that set its thresholds."""
    candidates = _possible_names(extractor, sets, names)
    check_classes(targets, sets.fitting + sets.tuning + sets.thresholds, candidates[0])
    check_size(len(candidates[0]), extractor.width + 1, form)
    chunks: Iterable[Observed] = observer.stream(sets.fitting, "Fitting")
    if extractor.weights is None:
        chunks = list(chunks)
        weights = _new_head(chunks, extractor.width, candidates[0], device)
    else:
        weights = torch.from_numpy(extractor.weights).to(device)
    fitted = fit_covariance(chunks, sets.fitting, weights, form)
    tuning = observe_unseen(observer, sets.tuning, fitted.marks, "Tuning")
    predicted = activations(tuning.outputs, weights).logits.argmax(1).cpu().numpy()
    names = max(
        candidates, key=lambda names: np.sum(label_numbers(tuning.examples, names) == predicted)
    )
    novelty = fit_novelty(fitted.sample, tuning, observer, weights, extractor.hidden_widths)
    # Labelled photos are dear, so a new head learns from the tuning images too once they have
    # shown how sure such a head may be.
    final = weights
    if extractor.weights is None:
        final = _new_head([*chunks, tuning], extractor.width, names, device)
    arrays = {
        **dict(to_arrays("weights", final)),
        **fitted.covariances,
        **dict(to_arrays("novelty", novelty)),
        "reference": np.empty(0),
        "used.fitting": fitted.marks
        if final is weights
        else np.union1d(fitted.marks, tuning.digests),
        "used.tuning": np.empty(0, np.uint32),
    }
    manifest = Manifest(
        labels=names,
        input=extractor.preprocessing,
        fitting=Fitting(covariance=form, images=fitted.images),
    )
    calibrator = Calibrator(Bundle("", manifest, extractor.graph, arrays), device, tuning, weights)
    return calibrator.finish(observer.stream(sets.thresholds, "Thresholds"), targets, sets.supplied)


def _possible_names(extractor: Extractor, sets: Sets, given: list[str] | None) -> list[list[str]]:
    examples = sets.fitting + sets.tuning + sets.thresholds
    found = {example.label for example in examples if example.label is not None}
    if extractor.weights is not None:
        return possible_names(found, len(extractor.weights), given)
    names = given or possible_names(found, len(found), None)[0]
    missing = set(range(len(names))) - set(label_numbers(sets.fitting, names))
    if len(names) < 2:
        raise DataError("--new-head needs labelled images of at least two classes.")
    if missing:
        raise DataError(f"--new-head has too few images of {names[min(missing)]!r} to learn it.")
    return [names]


def _new_head(chunks: list[Observed], width: int, names: list[str], device: torch.device) -> Tensor:
    features = np.concatenate([chunk.outputs[-1][:, -width:] for chunk in chunks])
    labels = label_numbers([example for chunk in chunks for example in chunk.examples], names)
    known = (torch.from_numpy(x[labels != UNLABELLED]).to(device) for x in (features, labels))
    return fit_linear_head(next(known), next(known), len(names))
