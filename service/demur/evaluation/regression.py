"""Measure a regression bundle."""

import numpy as np
import torch
from numpy.typing import NDArray

from demur.bundle.contents import Bundle
from demur.datasets.example import Example
from demur.datasets.ledger import one_per_group, overlaps
from demur.datasets.regression_targets import target_of
from demur.errors import DataError
from demur.evaluation.promises import (
    Evidence,
    Promise,
    blank_note,
    false_alarms,
    judge,
    unjudged,
    vouched_for,
)
from demur.evaluation.results import OutputQuality, RegressionEvaluation
from demur.images.sources import Pixels
from demur.regressor import Regressor
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.mc_dropout import MCDropout
from demur.runtime.session import Outputs
from demur.schema import Options


class _Estimator:
    """Stands in for a graph's runner, so that an `FeatureExtractor` can stream images through a bundle."""

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self._passes = MCDropout(bundle, device)
        self._regressor = Regressor(bundle.manifest, bundle.arrays, device)

    def run(self, images: Pixels) -> list[NDArray[np.generic]]:
        found = self._regressor.judge(*self._passes.spread(images, 0, Options()), 0, Options())
        variance = found.variances["calibrated"]
        sound = found.strangeness + found.upper.reshape(len(images), -1).sum(1)
        return [found.unfamiliar, sound[:, None], found.mean, variance, found.upper - found.mean]


def evaluate_regression(
    bundle: Bundle,
    examples: list[Example],
    foreign: dict[str, list[Example]],
    reviewed: set[str],
    device: torch.device,
) -> RegressionEvaluation:
    """`reviewed` names the images from review tables, which are no fair sample."""
    manifest, arrays = bundle.manifest, bundle.arrays
    assert manifest.regression is not None
    observer = FeatureExtractor(manifest.input, _Estimator(bundle, device))
    shape = manifest.regression.shape
    flags: list[bool] = []
    outcomes: list[FeatureSet] = []
    totals, fitted, reused = np.zeros((5, shape[0])), 0, 0
    for chunk in observer.stream(examples, "Familiar"):
        seen = overlaps(chunk, arrays["used.fitting"])
        chunk, fitted = chunk.rows(~seen), fitted + seen.sum()
        reused += overlaps(
            chunk, np.union1d(arrays["used.tuning"], arrays["used.thresholds"])
        ).sum()
        counts = np.zeros((len(chunk), 2, shape[0]), np.float32)
        for example, row, flag, _, mean, variance, reach in zip(
            chunk.examples, counts, *chunk.outputs, strict=True
        ):
            errors = mean - target_of(example, shape)
            nll = (np.log(2 * np.pi * variance) + errors**2 / variance) / 2
            terms = np.array([np.ones(shape), errors**2, nll, np.abs(errors) <= reach, 2 * reach])
            sums = np.where(np.isnan(errors), 0, terms).reshape(*totals.shape, -1).sum(2)
            totals += sums
            known, _, _, covered, _ = sums
            row[:] = known, covered
            flags.append(flag)
        outputs: Outputs = [chunk.outputs[0], counts[:, 0], counts[:, 1]]
        outcomes.append(FeatureSet(chunk.examples, chunk.digests, outputs))
    if not flags:
        raise DataError(
            f"The bundle {bundle.name} was fitted on these images, or on their groups, so they "
            "would flatter it: evaluate on others."
        )
    notes = {
        "No targets were found, so only the flags are measured.": not totals.any(),
        f"Left out {fitted:,} images that the bundle was fitted on.": fitted,
        f"{reused:,} of these images calibrated the bundle, so the figures may flatter it.": reused,
    }
    promises, promise_notes = _promises(bundle, FeatureSet.joined(outcomes), reviewed)
    return RegressionEvaluation(
        model={"name": bundle.name, "version": manifest.version},
        images=len(flags),
        unfamiliar=float(np.mean(flags)),
        outputs={
            name: OutputQuality(
                rmse=(square / n) ** 0.5, nll=nll / n, coverage=held / n, width=width / n
            )
            for name, (n, square, nll, held, width) in zip(manifest.labels, totals.T, strict=True)
            if n
        },
        foreign={
            name: np.concatenate([c.outputs[0] for c in observer.stream(images, "Foreign")]).mean()
            for name, images in foreign.items()
        },
        promises=promises,
        notes=[note for note, count in notes.items() if count] + promise_notes,
    )


def _promises(
    bundle: Bundle, outcomes: FeatureSet, reviewed: set[str]
) -> tuple[list[Promise], list[str]]:
    """`outcomes` has each image's flag, and each output's counts of known and covered places."""
    manifest = bundle.manifest
    assert manifest.regression is not None
    fair = np.array([example.name not in reviewed for example in outcomes.examples])
    calibrating = np.union1d(bundle.arrays["used.tuning"], bundle.arrays["used.thresholds"])
    counted = outcomes.rows(fair & ~overlaps(outcomes, calibrating))
    unfamiliar, known, covered = counted.rows(one_per_group(counted)).outputs
    familiar = vouched_for(np.asarray(known.any(1)))
    evidence = [false_alarms(manifest, unfamiliar[familiar].astype(bool))]
    for output, name in enumerate(manifest.labels):
        # The places of a dense output are far from independent, so each image is one trial.
        images = int(np.count_nonzero(known[:, output]))
        places = known[:, output].sum(dtype=float)
        missed = places - covered[:, output].sum(dtype=float)
        evidence.append(
            Evidence(
                f"{name!r} outside its interval",
                round(1 - manifest.regression.coverage, 12),
                faults=missed * images / places if images else 0,
                images=images,
                calibration_images=manifest.calibration_images,
            )
        )
    if not fair.any():
        return [unjudged(item) for item in evidence], []
    return judge(evidence), blank_note(familiar)
