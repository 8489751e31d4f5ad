"""Calibrate a finished bundle again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from demur.bundle.store import Bundle, Location, check_destination, read_bundle
from demur.datasets.sets import Data, Selection, open_set
from demur.export.calibration.classification import recalibrate
from demur.export.calibration.guarantees import parse_targets
from demur.export.calibration.intervals import calibrate_regression
from demur.predictor import choose_device
from demur.runtime.features import FeatureExtractor
from demur.runtime.session import Session


def calibrate_bundle(
    bundle: Location,
    data: Data,
    out: Location,
    *,
    exclude: Sequence[str] = (),
    group_by: str | None = None,
    device: str = "auto",
    **options: Any,
) -> Bundle:
    """Tune and set thresholds again, on new images or for new rates. Nothing is refitted.

    `options` are the fields of `Guarantees`; for regression, `target` and `coverage` too.
    """
    check_destination(Path(out))
    old, chosen_device = read_bundle(bundle), choose_device(device)
    selection = Selection(exclude, group_by)
    if old.manifest.regression:
        return calibrate_regression(old, data, selection, out, options, chosen_device)
    examples, wanted = open_set(data, selection), parse_targets(options, old.manifest.targets)
    observer = FeatureExtractor(old.manifest.input, Session(old.graph, chosen_device.index))
    return recalibrate(old, observer, examples, wanted, chosen_device, out)
