"""Measure a regression bundle."""

import numpy as np
import torch
from numpy.typing import NDArray

from demur.bundle import Bundle
from demur.errors import DataError
from demur.evaluation.results import OutputQuality, RegressionEvaluation
from demur.images.example import Example
from demur.images.measured import target_of
from demur.images.preprocessing import Pixels
from demur.independence import related
from demur.observation import Observer
from demur.passes import Passes
from demur.regressor import Regressor
from demur.schema import Options


class _Estimator:
    """Stands in for a graph's runner, so that an `Observer` can stream images through a bundle."""

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self._passes = Passes(bundle, device)
        self._regressor = Regressor(bundle.manifest, bundle.arrays, device)

    def run(self, images: Pixels) -> list[NDArray[np.generic]]:
        found = self._regressor.judge(*self._passes.spread(images, 0, Options()), 0, Options())
        variance = found.variances["calibrated"]
        sound = found.strangeness + found.upper.reshape(len(images), -1).sum(1)
        return [found.unfamiliar, sound[:, None], found.mean, variance, found.upper - found.mean]


def evaluate_regression(
    bundle: Bundle, examples: list[Example], foreign: dict[str, list[Example]], device: torch.device
) -> RegressionEvaluation:
    manifest, arrays = bundle.manifest, bundle.arrays
    assert manifest.regression is not None
    observer = Observer(manifest.input, _Estimator(bundle, device))
    shape = manifest.regression.shape
    flags: list[bool] = []
    totals, fitted, reused = np.zeros((5, shape[0])), 0, 0
    for chunk in observer.stream(examples, "Familiar"):
        seen = related(chunk, arrays["used.fitting"])
        chunk, fitted = chunk.rows(~seen), fitted + seen.sum()
        reused += related(chunk, np.union1d(arrays["used.tuning"], arrays["used.thresholds"])).sum()
        for example, flag, _, mean, variance, reach in zip(
            chunk.examples, *chunk.outputs, strict=True
        ):
            errors = mean - target_of(example, shape)
            nll = (np.log(2 * np.pi * variance) + errors**2 / variance) / 2
            terms = np.array([np.ones(shape), errors**2, nll, np.abs(errors) <= reach, 2 * reach])
            totals += np.where(np.isnan(errors), 0, terms).reshape(*totals.shape, -1).sum(2)
            flags.append(flag)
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
        notes=[note for note, count in notes.items() if count],
    )
