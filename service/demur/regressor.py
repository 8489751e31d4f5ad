"""The regression head: a network's passes in; a mean, its variances and an interval out."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.bundle.manifest import Manifest
from demur.bundle.serialisation import from_arrays, optional
from demur.bundle.store import Arrays
from demur.classifier import activations
from demur.runtime.session import Outputs
from demur.schema import Options
from demur.uncertainty.activations import Activations
from demur.uncertainty.intervals import conformal_rank, variance_terms, weighted
from demur.uncertainty.laplace.covariance import KroneckerCovariance, with_bias
from demur.uncertainty.ood.score import OODScore, p_values
from demur.uncertainty.variances import NOISE_LEVELS, Spread, at_noise

RESIDUAL_LEVELS = (0.0, *NOISE_LEVELS)

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Estimates:
    """A row for each image, shaped as the network's output is."""

    mean: Values
    variances: dict[str, Values]
    coverage: float
    lower: Values
    upper: Values
    strangeness: NDArray[np.float64]
    familiarity: NDArray[np.float64]
    unfamiliar: NDArray[np.bool_]


def clustered(outputs: Outputs, clusters: Tensor) -> Activations:
    """Familiarity needs classes, so clusters of the features stand in. They have no energy."""
    images = activations(outputs[:2], clusters)
    return images._replace(logits=images.logits.log_softmax(1))


class Regressor:
    def __init__(self, manifest: Manifest, arrays: Arrays, device: torch.device) -> None:
        assert manifest.regression is not None
        self.manifest, self._settings = manifest, manifest.regression
        self._clusters, self._residuals, self._scores = (
            from_arrays(Tensor, name, arrays, device)
            for name in ("clusters", "residuals", "scores")
        )
        self._novelty = from_arrays(OODScore, "novelty", arrays, device)
        self._reference = arrays["reference"]
        self._last_layer = optional(KroneckerCovariance, "kronecker", arrays, device)

    @torch.inference_mode()
    def judge(
        self, outputs: Outputs, spread: Spread, noise_std: float, options: Options
    ) -> Estimates:
        images = clustered(outputs, self._clusters)
        weights = at_noise(self._residuals, noise_std, RESIDUAL_LEVELS)
        terms = variance_terms(spread.total, spread.mean)
        variances = {
            "data": spread.data,
            "model": spread.model,
            "total": spread.total,
            "residual": weighted(weights[::2], terms[::2]),
            "calibrated": weighted(weights, terms),
        }
        if self._last_layer:
            projected = self._last_layer.project(with_bias(images.features))
            prior = self.manifest.sampling.prior_precision
            variances["last_layer"] = self._last_layer.logit_covariance(projected, prior)
        coverage = options.coverage or self._settings.coverage
        score = self._scores[conformal_rank(coverage, len(self._scores)), :, None]
        reach = score * variances["calibrated"].sqrt()
        strangeness = self._novelty.strangeness(images).cpu().numpy().astype(np.float64)
        familiarity = p_values(self._reference, strangeness)
        return Estimates(
            self._shaped(spread.mean),
            {name: self._shaped(values) for name, values in variances.items()},
            coverage,
            self._shaped(spread.mean - reach),
            self._shaped(spread.mean + reach),
            strangeness,
            familiarity,
            familiarity <= self.manifest.thresholds.familiarity,
        )

    def _shaped(self, values: Tensor) -> Values:
        return values.contiguous().view(-1, *self._settings.shape).cpu().numpy()
