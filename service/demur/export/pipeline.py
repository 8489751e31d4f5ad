"""From a trained network and its images to a bundle."""

import logging
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demur.bundle import Bundle, Location, check_destination, write_bundle
from demur.classifier import Classifier
from demur.errors import DataError, ModelError
from demur.export.extractor import make_extractor
from demur.export.labels import Names, label_indices, possible_names, read_names
from demur.export.observation import Observed, joined, observe
from demur.export.sources import Model, open_model
from demur.export.splits import fitting_and_calibration
from demur.graph.runner import Runner
from demur.images.sets import Data
from demur.manifest import Covariance, Manifest, Quality, Sampling
from demur.predictor import choose_device
from demur.schema import Options
from demur.uncertainty.covariance import BlockCovariance, with_bias
from demur.uncertainty.predictive import standard_noise
from demur.uncertainty.tempering import fit_tempering

_MAX_COVARIANCE_BYTES = 2**30

log = logging.getLogger("demur")


def export_bundle(
    model: Model,
    data: Data,
    out: Location,
    *,
    calibration: Data | None = None,
    unseen: bool = False,
    weights: str | PathLike[str] | None = None,
    labels: Names | None = None,
    device: str = "auto",
    **preprocessing: Any,
) -> Bundle:
    """Fit on `data`, calibrate on images that the network never saw, and write `out`."""
    check_destination(Path(out))
    chosen_device = choose_device(device)
    fitting, held_out = fitting_and_calibration(data, calibration, unseen)
    extractor = make_extractor(open_model(model, weights), fitting, preprocessing)
    head = torch.from_numpy(extractor.weights).to(chosen_device)
    classes, width = head.shape
    if classes * width**2 * 8 > _MAX_COVARIANCE_BYTES:
        raise ModelError(f"A last layer of {classes} × {width - 1} is too large.")
    found = {example.label for example in fitting + held_out if example.label is not None}
    candidates = possible_names(found, classes, None if labels is None else read_names(labels))
    runner = Runner(extractor.graph, chosen_device.index)

    def phi(observed: Observed) -> Tensor:
        return with_bias(torch.from_numpy(observed.features).to(chosen_device))

    curvature, seen, count = head.new_zeros(classes, width, width).double(), set(), 0
    for batch in observe(fitting, extractor.preprocessing, runner, "Fitting"):
        features = phi(batch).double()
        curvature += BlockCovariance.curvature(features, (features @ head.double().T).softmax(1))
        seen.update(batch.digests)
        count += len(batch)
    covariance = BlockCovariance.from_curvature(curvature)

    observed = joined(observe(held_out, extractor.preprocessing, runner, "Calibrating"))
    observed = observed.rows(
        row
        for row, example in enumerate(observed.examples)
        if observed.digests[row] not in seen and example.label is not None
    )
    if len(observed) < 2:
        raise DataError("Calibration needs labelled images that are not also in --data.")
    mean = phi(observed) @ head.T

    def truth(names: list[str]) -> Tensor:
        indices = label_indices(found, names)
        return torch.tensor([indices[str(e.label)] for e in observed.examples]).to(chosen_device)

    names = max(candidates, key=lambda names: int((mean.argmax(1) == truth(names)).sum()))
    projected = covariance.project(phi(observed)[::2].double())
    tempering = fit_tempering(
        mean[::2],
        lambda prior: covariance.logit_root(projected, prior).float(),
        truth(names)[::2],
        standard_noise(classes, 64, 0).to(chosen_device),
    )
    manifest = Manifest(
        labels=names,
        input=extractor.preprocessing,
        covariance=Covariance(images=count),
        sampling=Sampling(**asdict(tempering)),
    )
    arrays = {"weights": extractor.weights} | {
        name: value.cpu().numpy() for name, value in vars(covariance).items()
    }
    verdicts = Classifier(manifest, arrays, chosen_device).judge(observed.features[1::2], Options())
    wrong = verdicts.pmf.argmax(1) != truth(names)[1::2].cpu().numpy()
    accepted = wrong[~verdicts.ambiguous]
    quality = Quality(
        images=len(wrong),
        accuracy=float(np.mean(~wrong)),
        flagged=float(np.mean(verdicts.ambiguous)),
        accepted_error=float(np.mean(accepted)) if len(accepted) else None,
    )
    return write_bundle(
        out, manifest.model_copy(update={"quality": quality}), extractor.graph, arrays
    )
