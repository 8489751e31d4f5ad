"""Make a regression's bundle: fit, tune, calibrate and write."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

from demur.bundle.contents import RegressionBundle
from demur.bundle.manifest import Fitting
from demur.bundle.regression import DEFAULT_COVERAGE
from demur.bundle.store import write_bundle
from demur.datasets.layouts import FOR_CALIBRATION, best_split
from demur.datasets.ledger import DataLedger, Role
from demur.datasets.regression_targets import open_regression_set
from demur.errors import BundleError, DataError, DemurError, ModelError
from demur.evaluation.report import regression_report
from demur.export.backbone.dropout_graphs import DropoutConfig, add_dropout
from demur.export.backbone.preparation import prepare_network
from demur.export.backbone.regression import RegressionNetwork, features_alone, regression_network
from demur.export.calibration.counts import check_counts
from demur.export.calibration.familiarity import (
    calibrate_flag,
    recalibrate_flag,
    warn_of_few_images,
)
from demur.export.calibration.guarantees import parse_guarantees
from demur.export.calibration.regression import calibrate_regressor, require_targets
from demur.export.config import CalibrateConfig, ExportConfig, SharedOptions, UpdateConfig
from demur.export.fitting.dropout import with_correction
from demur.export.fitting.errors import ErrorMeter, fit_rate
from demur.export.fitting.familiarity import fit_flag
from demur.export.fitting.regressor import FittedRegressor
from demur.export.fitting.sets import Sets, open_sets
from demur.export.fitting.splits import (
    check_enough_images,
    draw_tuning,
    hold_out,
    read_for_calibration,
    unseen_by,
)
from demur.export.sources.opening import open_model
from demur.images.sources import frames_of
from demur.runtime.backbone import OUTPUT
from demur.runtime.features import FeatureSet
from demur.system.spelling import option
from demur.tasks.regression.network import DropoutNetwork
from demur.uncertainty.laplace.covariance import KroneckerCovariance, with_bias

OWN_OPTIONS = frozenset({"target", "coverage"})

_open_without_targets = partial(open_regression_set, columns=None)


def export(config: ExportConfig, device: torch.device) -> RegressionBundle:
    """Make a bundle from a network and its images."""
    if config.model is None:
        raise ModelError("demur chooses a network only for classes: name your regression network.")
    guarantees = parse_guarantees(config)
    coverage = _coverage(config, DEFAULT_COVERAGE)
    read = partial(open_regression_set, columns=config.columns, selection=config.selection)
    sets = open_sets(config.data, config.calibration, config.unseen, read)
    sets = replace(sets, foreign=config.open_foreign(_open_without_targets))
    check_enough_images(sets)
    check_counts(guarantees, sets.unseen, threshold_images=[])

    options = config.preprocessing | {"frames": len(frames_of(sets.data[0].source))}
    source = open_model(config.model, config.weights)
    network = regression_network(prepare_network(source, sets.data, options, passes=True))
    require_targets(sets.unseen, network.shape)
    preprocessing = network.backbone.preprocessing
    wanted = DropoutConfig(config.adf or not config.dropout, config.dropout_layers, centred=True)
    dropout = add_dropout(network.backbone, OUTPUT, wanted, device)

    extractor = features_alone(network.backbone).extractor(device)
    splits = hold_out(sets, None, extractor)
    last_layer, images, ledger = _fit_last_layer(network, splits.fitting.chunks(extractor))
    tuning = ledger.drop_leaked(splits.tuning, Role.FITTING)
    score = fit_flag(splits.fitting, sets.all_foreign, extractor)
    unseen = splits.held_out.rows(~ledger.overlaps(splits.held_out, Role.FITTING))
    flag = calibrate_flag(score, unseen, guarantees.false_alarm_rate, splits.supply)
    warn_of_few_images(flag, guarantees, splits.supply)

    meter = ErrorMeter(DropoutNetwork(dropout), preprocessing, network.shape)
    rate = fit_rate(meter, tuning) if config.dropout_rate is None else config.dropout_rate
    fitted = FittedRegressor(
        network=network,
        columns=config.columns,
        dropout=with_correction(meter.at_rate(rate).network.dropout, tuning, preprocessing, None),
        last_layer=last_layer,
        fitting=Fitting(images=images),
        ledger=ledger,
    )
    bundle = calibrate_regressor(
        fitted, flag, tuning, splits.thresholds, guarantees, coverage, device
    )
    return write_bundle(config.out, bundle, regression_report)


def calibrate(
    old: RegressionBundle, config: CalibrateConfig, device: torch.device
) -> RegressionBundle:
    """Give a bundle new residual variances, intervals and familiarity. Its dropout stays."""
    manifest = old.manifest
    columns = config.columns or manifest.regression.columns or manifest.labels
    if sorted(columns) == sorted(manifest.labels) and columns != manifest.labels:
        raise DataError(
            f"The network's outputs are {manifest.labels}, in that order: "
            f"leave out {option('target')}."
        )
    examples = open_regression_set(config.data, columns, config.selection)
    examples = best_split(examples, FOR_CALIBRATION)
    guarantees = parse_guarantees(config, manifest.targets)
    coverage = _coverage(config, manifest.regression.coverage)
    require_targets(examples, manifest.regression.shape)

    fitted = FittedRegressor.of(old)
    extractor = features_alone(fitted.network.backbone).extractor(device)
    images, supply = read_for_calibration(examples, None, extractor)
    unseen = unseen_by(fitted.ledger, old.state.detector, images, examples)
    foreign = Sets(examples, None, config.open_foreign(_open_without_targets)).all_foreign
    flag = recalibrate_flag(old, unseen, foreign, extractor, guarantees.false_alarm_rate, supply)
    warn_of_few_images(flag, guarantees, supply)

    # Images that tuned the bundle before can never set intervals, so they tune it again.
    tunes = fitted.ledger.overlaps(unseen, Role.TUNING)
    drawn = draw_tuning(unseen.examples)
    if tunes.sum() < len(drawn) / 2:
        tunes |= unseen.among(drawn)
    tuning = unseen.rows(tunes).without(supply.strays)
    bundle = calibrate_regressor(
        fitted, flag, tuning, unseen.rows(~tunes), guarantees, coverage, device
    )
    return write_bundle(config.out, replace(bundle, origin=old.origin), regression_report)


def update(old: RegressionBundle, config: UpdateConfig, device: torch.device) -> RegressionBundle:
    """Refuse, since a regression's intervals do not rest on a covariance."""
    raise BundleError("Only a classifier can be updated: export this again, with all the images.")


def _coverage(options: SharedOptions, default: float) -> float:
    if options.coverage is None:
        return default
    if not 0 < options.coverage < 1:
        raise DemurError(
            f"{option('coverage')} is a share between 0 and 1, such as 0.9, not {options.coverage}."
        )
    return options.coverage


def _fit_last_layer(
    network: RegressionNetwork, chunks: Iterable[FeatureSet]
) -> tuple[KroneckerCovariance | None, int, DataLedger]:
    """Return the covariance of a linear last layer, and the count and ledger of the images."""
    inputs = network.backbone.layout.feature_width + 1
    moments = torch.zeros(inputs, inputs, dtype=torch.float64)
    fitted = []
    for chunk in chunks:
        features = with_bias(chunk.output.features.double())
        moments += features.T @ features
        fitted.append(chunk.identities)
    images = moments[-1, -1]
    ledger = DataLedger().record(Role.FITTING, *fitted)

    covariance = None
    if network.prior_precision is not None:
        unit_precisions = images.expand(network.shape[0])
        covariance = KroneckerCovariance.from_statistics((moments, unit_precisions))
    return covariance, int(images), ledger
