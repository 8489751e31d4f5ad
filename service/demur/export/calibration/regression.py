"""Set a regression's intervals, on images that it never saw."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from demur.bundle.contents import Bundle, RegressionBundle
from demur.bundle.manifest import FamiliarityThreshold, Guarantees
from demur.bundle.regression import Regression, RegressionManifest, RegressionState
from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN
from demur.datasets.ledger import Role, one_per_group
from demur.datasets.regression_targets import target_of
from demur.errors import DataError
from demur.export.calibration.familiarity import CalibratedFlag
from demur.export.fitting.errors import fit_error_variance
from demur.export.fitting.regressor import FittedRegressor
from demur.runtime.devices import CPU, to_device
from demur.runtime.features import FeatureSet
from demur.system.spelling import option
from demur.uncertainty.intervals import ConformalIntervals, conformal_rank

log = logging.getLogger("demur")


def require_targets(examples: list[Example], shape: Sequence[int]) -> None:
    """Raise DataError unless every familiar image has a target for every output."""
    for example in examples:
        if example.label == FOREIGN:
            continue
        unknown = np.isnan(target_of(example, shape)).reshape(shape[0], -1)
        if unknown.all(1).any():
            raise DataError(
                f"Intervals need every target of every calibration image, and {example.name} "
                "lacks one. Give a CSV with a column for each output, or an .npz with `targets`."
            )


@torch.inference_mode()
def calibrate_regressor(
    fitted: FittedRegressor,
    flag: CalibratedFlag,
    tuning: FeatureSet,
    held_out: FeatureSet,
    guarantees: Guarantees,
    coverage: float,
    device: torch.device,
) -> RegressionBundle:
    """Fit the errors' variance on `tuning`, and set the intervals on `held_out`.

    Raises:
        DataError: The images cannot show a rate that was asked for.
    """
    ledger = fitted.ledger.record(Role.TUNING, tuning)
    ledger = ledger.forget(Role.CALIBRATION).record(Role.CALIBRATION, held_out)
    images = one_per_group(ledger.drop_leaked(held_out, Role.FITTING, Role.TUNING))
    _check_enough_for(coverage, len(images))

    meter = fitted.meter(device)
    variance, mean_squared_errors = fit_error_variance(meter, tuning, images)
    last_layer = fitted.last_layer
    if last_layer is not None:
        precisions = mean_squared_errors.clamp(min=1e-20).reciprocal()
        last_layer = replace(last_layer, class_weights=precisions.cpu())

    log.info("Setting the intervals")
    errors, moments = meter.measure(images.examples)
    intervals = ConformalIntervals.calibrate(variance, errors, moments)
    half_widths = intervals.half_widths(variance.calibrated(moments), coverage)

    backbone = fitted.network.backbone
    manifest = RegressionManifest(
        labels=fitted.labels,
        input=backbone.preprocessing,
        layout=backbone.layout,
        dropout=fitted.dropout.settings,
        fitting=fitted.fitting,
        thresholds=FamiliarityThreshold(familiarity=flag.false_alarm_rate),
        targets=guarantees,
        flag=flag.figures,
        strays=flag.strays,
        regression=Regression(
            shape=fitted.network.shape,
            columns=fitted.columns,
            coverage=coverage,
            images=len(images),
            rmse=errors.square().nanmean((0, 2)).sqrt().tolist(),
            width=(2 * half_widths.mean((0, 2))).tolist(),
            prior_precision=fitted.network.prior_precision,
        ),
    )
    state = RegressionState(
        detector=flag.detector,
        ledger=ledger.record(Role.FOREIGN, flag.taught),
        correction=fitted.dropout.correction,
        intervals=to_device(intervals, CPU),
        last_layer=last_layer,
    )
    return Bundle(manifest, state, backbone.graph, fitted.dropout.graphs)


def _check_enough_for(coverage: float, images: int) -> None:
    if conformal_rank(coverage, images) < images:
        return
    needed = math.ceil(coverage / (1 - coverage) - 1e-9)
    raise DataError(
        f"A coverage of {coverage:g} takes {needed} independent images to set the intervals, "
        f"and there are {images}. Give {needed / max(images, 1):.1f} times as many, or ask for "
        f"{option('coverage', 100 * images // (images + 1) / 100)}."
    )
