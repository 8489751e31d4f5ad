"""Calibrate a finished bundle again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from demur.bundle import Bundle, Location, check_destination, read_bundle
from demur.export.calibration import recalibrate
from demur.export.intervals import calibrate_regression
from demur.export.targets import parse_targets
from demur.graph.runner import Runner
from demur.images.sets import Data, Selection, open_set
from demur.observation import Observer
from demur.predictor import choose_device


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

    `options` are the fields of `Targets`; for regression, `target` and `coverage` too.
    """
    check_destination(Path(out))
    old, chosen_device = read_bundle(bundle), choose_device(device)
    selection = Selection(exclude, group_by)
    if old.manifest.regression:
        return calibrate_regression(old, data, selection, out, options, chosen_device)
    examples, wanted = open_set(data, selection), parse_targets(options, old.manifest.targets)
    observer = Observer(old.manifest.input, Runner(old.graph, chosen_device.index))
    return recalibrate(old, observer, examples, wanted, chosen_device, out)
