"""Fold more of a network's training images into a bundle's covariance."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundle.store import Bundle, Location, check_destination, read_bundle
from demur.datasets.labels import UNLABELLED
from demur.datasets.layouts import validation_beside
from demur.datasets.sets import Data, Selection, open_set
from demur.errors import BundleError, DataError
from demur.export.calibration.classification import recalibrate
from demur.export.calibration.guarantees import parse_targets
from demur.export.fitting.curvature import Curvature
from demur.export.fitting.splits import familiar_rows
from demur.predictor import choose_device
from demur.runtime.features import FeatureExtractor
from demur.runtime.session import Session

log = logging.getLogger("demur")


def update_bundle(
    bundle: Location,
    data: Data,
    out: Location,
    *,
    calibration: Data | None = None,
    exclude: Sequence[str] = (),
    group_by: str | None = None,
    device: str = "auto",
    **targets: Any,
) -> Bundle:
    """Add `data` to the covariance, as if it had been there at export, and calibrate again."""
    check_destination(Path(out))
    old, chosen_device = read_bundle(bundle), choose_device(device)
    if old.manifest.regression:
        raise BundleError(
            "Only a classifier can be updated: export this again, with all the images."
        )
    wanted = parse_targets(targets, old.manifest.targets)
    data, calibration = validation_beside(data, calibration)
    if calibration is None:
        raise DataError(
            "A smaller covariance makes every answer surer, the wrong ones too, so the bundle "
            "must be calibrated again: give images that the network never saw with --calibration."
        )
    selection = Selection(exclude, group_by)
    added, _ = familiar_rows(open_set(data, selection), old.manifest.classes)
    held_out = open_set(calibration, selection)
    labelled = np.any(old.manifest.classes.numbers(held_out) != UNLABELLED)
    if not labelled and old.manifest.calibration and old.manifest.calibration.labelled:
        raise DataError("The probabilities must be tuned again, so --calibration needs labels.")
    observer = FeatureExtractor(old.manifest.input, Session(old.graph, chosen_device.index))
    curvature, repeated = Curvature(old.manifest.fitting, old.arrays, chosen_device), 0
    for chunk in observer.stream(added, "Adding"):
        repeated += np.isin(chunk.digests, old.arrays["used.fitting"]).sum()
        curvature.add(chunk)
    if repeated > len(added) / 2:
        raise DataError(
            f"The covariance holds {repeated:,} of these images already, and would count them "
            "twice: give only the new ones."
        )
    if repeated:
        log.warning(
            "About %d of these images were in the covariance, and now count twice.", repeated
        )
    log.info(
        "This is not retraining: the weights, and so the network's mistakes, stay as they are. "
        "To learn from corrected labels, export with --new-head."
    )
    manifest = old.manifest.model_copy(update={"fitting": curvature.fitting})
    draft = replace(old, manifest=manifest, arrays=old.arrays | curvature.arrays())
    return recalibrate(draft, observer, held_out, wanted, chosen_device, out)
