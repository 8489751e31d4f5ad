"""Fit a regression bundle's variances on some unseen images, and set its intervals on others."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from demur.bundle.manifest import Guarantees, Regression, Strays, Thresholds
from demur.bundle.serialisation import from_arrays, to_arrays
from demur.bundle.store import Bundle, Location, write_bundle
from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN
from demur.datasets.ledger import marks, one_per_group, overlaps
from demur.datasets.regression_targets import open_measured, target_of
from demur.datasets.sets import Data, Selection
from demur.errors import DataError, DemurError
from demur.evaluation.report import regression_report
from demur.export.calibration.classification import (
    observe_for_calibration,
    stray_rows,
    unused,
    without_fitted,
)
from demur.export.calibration.guarantees import familiarity_threshold, parse_targets
from demur.export.fitting.dropout import best_rate, in_batches, some_of, thinned, with_settings
from demur.export.fitting.splits import Supply, rows_among, tuning_and_threshold_sets
from demur.graph.editing import cut
from demur.images.preprocessing import Preprocessing
from demur.regressor import RESIDUAL_LEVELS, clustered
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.mc_dropout import MCDropout
from demur.runtime.session import Session
from demur.schema import Options
from demur.uncertainty.intervals import (
    conformal_rank,
    fit_weights,
    gaussian_nll,
    sorted_scores,
    variance_terms,
    weighted,
)
from demur.uncertainty.ood.score import OODScore

_RATE_BATCHES, _NOISY_BATCHES = 32, 8

log = logging.getLogger("demur")


def parse_rates(options: dict[str, Any], earlier: Bundle | None = None) -> tuple[Guarantees, float]:
    """The false-alarm rate and the coverage."""
    settings = (earlier and earlier.manifest.regression) or Regression(shape=[])
    coverage = options.pop("coverage", settings.coverage)
    if not 0 < coverage < 1:
        raise DemurError(f"--coverage is a share between 0 and 1, such as 0.9, not {coverage}.")
    targets = parse_targets(options, earlier.manifest.targets if earlier else None)
    if targets.choose_gamma or targets.gamma is not None:
        raise DemurError("Of the stated rates, regression has --false-alarm-rate and --coverage.")
    return targets, coverage


def require_targets(examples: list[Example], shape: Sequence[int]) -> None:
    for example in examples:
        if example.label == FOREIGN:
            continue
        values = target_of(example, shape)
        if np.isnan(values).reshape(len(values), -1).all(1).any():
            raise DataError(
                f"Intervals need every target of every calibration image, and {example.name} "
                "lacks one. Give a CSV with a column for each output, or an .npz with `targets`."
            )


def features_observer(
    graph: bytes, preprocessing: Preprocessing, device: torch.device
) -> FeatureExtractor:
    """Without the output itself, which may be large."""
    model = onnx.load_from_string(graph)
    features = cut(model, [output.name for output in model.graph.output[:2]])
    return FeatureExtractor(preprocessing, Session(features.SerializeToString(), device.index))


class _Results(NamedTuple):
    """Each is [B, C, P], at some of a dense output's places."""

    errors: Tensor
    total: Tensor
    mean: Tensor

    @property
    def terms(self) -> Tensor:
        return variance_terms(self.total, self.mean)

    def fit(self) -> Tensor:
        return fit_weights(self.errors, self.terms)


class _Trial:
    def __init__(self, draft: Bundle, device: torch.device) -> None:
        assert draft.manifest.regression is not None
        self._input, self._shape = draft.manifest.input, draft.manifest.regression.shape
        self._passes = MCDropout(draft, device)

    def run(
        self, examples: list[Example], noise_std: float = 0, rate: float | None = None
    ) -> _Results:
        random, remaining, parts = np.random.default_rng(0), iter(examples), []
        for images in in_batches(examples, self._input):
            if noise_std:
                noisy = random.normal(images, 255 * noise_std)
                images = noisy.round().clip(0, 255).astype(np.uint8)
            _, spread = self._passes.spread(images, noise_std, Options(), rate)
            truth = np.array([target_of(next(remaining), self._shape) for _ in images])
            errors = spread.mean - spread.mean.new_tensor(truth).view_as(spread.mean)
            parts.append([thinned(part) for part in (errors, spread.total, spread.mean)])
        return _Results(*map(torch.cat, zip(*parts, strict=True)))


def fit_rate(
    draft: Bundle, tuning: FeatureSet, given: float | None, device: torch.device
) -> Bundle:
    trial, examples = _Trial(draft, device), some_of(tuning, draft.manifest.input, _RATE_BATCHES)

    def loss(rate: float) -> float:
        """Only a constant is added, so that the model variance itself must follow the errors."""
        log.info("Trying a dropout rate of %g", rate)
        errors, total, _ = results = trial.run(examples, rate=rate)
        constant = fit_weights(errors, results.terms[:1], given=total)
        return gaussian_nll(errors, total + constant.T).mean().item()

    return with_settings(draft, rate=best_rate(loss) if given is None else given)


def calibrate_regression(
    old: Bundle,
    data: Data,
    selection: Selection,
    out: Location,
    options: dict[str, Any],
    device: torch.device,
) -> Bundle:
    """New residual variances, intervals and familiarity. The dropout rate and ADF stay."""
    assert old.manifest.regression is not None
    stored = old.manifest.labels
    columns = options.pop("target", None) or old.manifest.regression.columns or stored
    if sorted(columns) == sorted(stored) and list(columns) != stored:
        raise DataError(f"The network's outputs are {stored}, in that order: leave out --target.")
    examples = open_measured(data, columns, selection)
    targets, coverage = parse_rates(options, old)
    require_targets(examples, old.manifest.regression.shape)
    observer = features_observer(old.graph, old.manifest.input, device)
    observed, supply = observe_for_calibration(old, observer, examples)
    observed = without_fitted(observed, old.arrays["used.fitting"])
    drawn = set(tuning_and_threshold_sets(observed.examples)[0])
    tunes = overlaps(observed, old.arrays["used.tuning"])
    if tunes.sum() < len(drawn) / 2:
        tunes |= [example in drawn for example in observed.examples]
    tuning = observed.rows(tunes & ~rows_among(observed, supply.strays))
    return with_intervals(
        old, tuning, observed.rows(~tunes), targets, coverage, supply, device, out
    )


@torch.inference_mode()
def with_intervals(
    draft: Bundle,
    tuning: FeatureSet,
    held_out: FeatureSet,
    targets: Guarantees,
    coverage: float,
    supply: Supply,
    device: torch.device,
    out: Location,
) -> Bundle:
    manifest, arrays, trial = draft.manifest, dict(draft.arrays), _Trial(draft, device)
    assert manifest.regression is not None and manifest.dropout is not None
    arrays["used.tuning"] = np.union1d(arrays["used.tuning"], marks(tuning))
    arrays["used.thresholds"] = marks(held_out)
    held_out = held_out.rows(unused(held_out, overlaps(held_out, arrays["used.tuning"])))
    held_out = held_out.rows(one_per_group(held_out))
    if (rank := conformal_rank(coverage, len(held_out))) >= len(held_out):
        raise DataError(
            f"A coverage of {coverage:g} takes {math.ceil(coverage / (1 - coverage) - 1e-9)} "
            f"independent images to set the intervals, and there are {len(held_out)}."
        )

    log.info("Fitting the residual variance")
    clean = trial.run(some_of(tuning, manifest.input, _RATE_BATCHES))
    residuals = [clean.fit()] * len(RESIDUAL_LEVELS)
    if manifest.dropout.adf:  # Noise also shifts the mean, which no variance of ADF's covers.
        # No promise is made under noise, so these fits may use the other images too.
        few = some_of(FeatureSet.joined([tuning, held_out]), manifest.input, _NOISY_BATCHES)
        residuals[1:] = [trial.run(few, level).fit() for level in RESIDUAL_LEVELS[1:]]
    if manifest.fitting.layers:
        precisions = clean.errors.double().square().mean((0, 2)).clamp(min=1e-20).reciprocal()
        arrays |= to_arrays("kronecker.class_weights", precisions)

    log.info("Setting the intervals")
    final = trial.run(held_out.examples)
    errors, variance = final.errors, weighted(residuals[0], final.terms)
    scores = sorted_scores(errors, variance)
    images = clustered(held_out.outputs, from_arrays(Tensor, "clusters", arrays, device))
    strangeness = from_arrays(OODScore, "novelty", arrays, device).strangeness(images)
    arrays |= to_arrays("residuals", torch.stack(residuals)) | to_arrays("scores", scores)
    ood_scores = strangeness.double().cpu().numpy()
    stray = stray_rows(held_out.examples, ood_scores, supply)
    arrays["reference"] = np.sort(ood_scores[~stray])
    rate = familiarity_threshold(targets.false_alarm_rate, len(arrays["reference"]), supply.images)
    results = Regression(
        shape=manifest.regression.shape,
        columns=manifest.regression.columns,
        coverage=coverage,
        images=len(held_out),
        rmse=errors.square().nanmean((0, 2)).sqrt().tolist(),
        width=(2 * scores[rank] * variance.sqrt().mean((0, 2))).tolist(),
    )
    settings = {
        "regression": results,
        "targets": targets,
        "strays": Strays(fitting=manifest.strays.fitting, calibration=int(stray.sum())),
        "thresholds": Thresholds(confidence=0, familiarity=rate),
    }
    bundle = replace(draft, manifest=manifest.model_copy(update=settings), arrays=arrays)
    return write_bundle(out, bundle, regression_report)
