"""From a regression network and its images to a bundle."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demur.bundle.manifest import Fitting, Manifest, Regression, Sampling, Strays
from demur.bundle.serialisation import to_arrays
from demur.bundle.store import Arrays, Bundle, Location
from demur.datasets.ledger import marks
from demur.export.backbone.dropout_graphs import DropoutConfig, DropoutGraphs
from demur.export.backbone.regression import OUTPUT, regression_network
from demur.export.backbone.splitting import prepare_network
from demur.export.calibration.classification import without_fitted
from demur.export.calibration.intervals import (
    features_observer,
    fit_rate,
    parse_rates,
    require_targets,
    with_intervals,
)
from demur.export.fitting.curvature import fit_novelty
from demur.export.fitting.dropout import fit_correction
from demur.export.fitting.splits import Sets, make_splits
from demur.export.sources.opening import Source
from demur.images.preprocessing import frames_of
from demur.regressor import clustered
from demur.uncertainty.laplace.covariance import KroneckerCovariance, with_bias
from demur.uncertainty.optimisation import fit_clusters


def export_regression(
    source: Source,
    sets: Sets,
    out: Location,
    preprocessing: dict[str, Any],
    wanted: DropoutConfig,
    options: dict[str, Any],
    device: torch.device,
) -> Bundle:
    """`options` may hold `target`, `coverage` and `false_alarm_rate`."""
    columns = np.atleast_1d(options.pop("target", [])).tolist()
    targets, coverage = parse_rates(options)
    frames = {"frames": len(frames_of(sets.data[0].source))}
    whole = regression_network(
        prepare_network(source, sets.data, preprocessing | frames, passes=True)
    )
    extractor = whole.extractor
    require_targets(sets.unseen, whole.shape)
    additions = DropoutGraphs.build(extractor, OUTPUT, wanted)
    observer = features_observer(extractor.graph, extractor.preprocessing, device)

    splits = make_splits(sets, None, observer, extractor.geometry)
    used, count = [], 0
    moments = torch.zeros(extractor.width + 1, extractor.width + 1, dtype=torch.float64)
    for chunk in splits.fitting(observer):
        features = with_bias(_features(chunk.outputs[1], extractor.width).double())
        moments += features.T @ features
        used.append(marks(chunk))
        count += len(chunk)
    arrays: Arrays = {
        "used.fitting": np.unique(np.concatenate(used)),
        "used.tuning": np.empty(0, np.uint32),
    }
    sample = splits.sample
    tuning = without_fitted(splits.tuning, arrays["used.fitting"])
    clusters = fit_clusters(_features(sample.outputs[1], extractor.width)).to(device)
    view = partial(clustered, clusters=clusters)
    novelty = fit_novelty(sample, tuning, observer, view, extractor.hidden_widths)
    arrays |= to_arrays("clusters", clusters) | to_arrays("novelty", novelty)
    if prior := whole.prior_precision:  # Each output's precision is set with the residual variance.
        unit = moments[-1, -1].expand(whole.shape[0])
        arrays |= to_arrays("kronecker", KroneckerCovariance.from_statistics((moments, unit)))

    manifest = Manifest(
        task="regression",
        labels=columns if len(columns) == whole.shape[0] else [*map(str, range(whole.shape[0]))],
        input=extractor.preprocessing,
        fitting=Fitting(covariance="kronecker", images=count, layers=1 if prior else 0),
        sampling=Sampling(prior_precision=prior or 1),
        regression=Regression(shape=whole.shape, columns=columns),
        strays=Strays(fitting=splits.fitting_strays),
    )
    draft = additions.added_to(Bundle("", manifest, extractor.graph, arrays))
    draft = fit_rate(draft, tuning, wanted.dropout_rate, device)
    if wanted.adf:
        correction = fit_correction(draft, tuning, OUTPUT, None, device)
        draft = replace(draft, arrays=draft.arrays | correction)
    held_out = without_fitted(splits.thresholds, arrays["used.fitting"])
    return with_intervals(draft, tuning, held_out, targets, coverage, splits.supply, device, out)


def _features(layers: np.ndarray, width: int) -> Tensor:
    return torch.from_numpy(layers[:, -width:])
