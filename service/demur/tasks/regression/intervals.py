"""The one method of regression: the passes' mean, in an interval that was calibrated on them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from demur.bundle.regression import RegressionManifest
from demur.images.sources import Pixels
from demur.schema import Options
from demur.tasks.flags import flag_responses
from demur.tasks.protocol import Response
from demur.tasks.regression.network import DropoutNetwork, RegressionOutput
from demur.tasks.supported_options import noise_std
from demur.uncertainty.decision import Flags, Mask, Scores, Thresholds
from demur.uncertainty.intervals import ConformalIntervals
from demur.uncertainty.laplace.covariance import KroneckerCovariance, with_bias
from demur.uncertainty.ood.detector import OODDetector

Values = NDArray[np.float32]
"""A row for each image, shaped as the network's output is."""


@dataclass(frozen=True)
class IntervalScores(Scores):
    """Estimates and their intervals, beside the familiarity test."""

    mean: Values
    variances: dict[str, Values]
    coverage: float
    lower: Values
    upper: Values

    @property
    def finite(self) -> Mask:
        bounded = np.isfinite(self.upper).reshape(len(self.upper), -1).all(1)
        return np.asarray(super().finite & bounded)


@dataclass(frozen=True)
class IntervalMethod:
    """The `Method` of regression. The options say only whether ADF carries noise through it."""

    network: DropoutNetwork
    intervals: ConformalIntervals
    last_layer: KroneckerCovariance | None
    detector: OODDetector
    manifest: RegressionManifest

    def run_network(self, images: Pixels, options: Options) -> RegressionOutput:
        return self.network.run(images, noise_std(options), options.corrected)

    def score(self, outputs: RegressionOutput, options: Options) -> IntervalScores:
        variances = self._variances(outputs, noise_std(options))
        coverage = options.coverage or self.manifest.regression.coverage
        half_widths = self.intervals.half_widths(variances["calibrated"], coverage)
        mean = outputs.moments.mean
        test = self.detector.test(outputs.backbone)
        return IntervalScores(
            ood_score=test.ood_score,
            familiarity=test.familiarity,
            mean=self._shaped(mean),
            variances={name: self._shaped(variance) for name, variance in variances.items()},
            coverage=coverage,
            lower=self._shaped(mean - half_widths),
            upper=self._shaped(mean + half_widths),
        )

    def thresholds(self, options: Options) -> Thresholds:
        return Thresholds(familiarity=self.manifest.thresholds.familiarity)

    def respond(
        self, outputs: RegressionOutput, scores: IntervalScores, flags: Flags, options: Options
    ) -> list[Response]:
        responses = []
        for row, flag in enumerate(flag_responses(scores, flags)):
            response = {
                "outputs": list(self.manifest.labels),
                "mean": scores.mean[row],
                "variance": {name: values[row] for name, values in scores.variances.items()},
                "interval": {
                    "coverage": scores.coverage,
                    "lower": scores.lower[row],
                    "upper": scores.upper[row],
                },
                **flag,
            }
            responses.append(response)
        return responses

    def _variances(self, outputs: RegressionOutput, noise: float) -> dict[str, Tensor]:
        variances = outputs.moments.variances
        variances["residual"] = self.intervals.variance.residual(outputs.moments, noise)
        variances["calibrated"] = self.intervals.variance.calibrated(outputs.moments, noise)
        prior_precision = self.manifest.regression.prior_precision
        if self.last_layer is not None and prior_precision is not None:
            projected = self.last_layer.project(with_bias(outputs.backbone.features))
            variances["last_layer"] = self.last_layer.logit_covariance(projected, prior_precision)
        return variances

    def _shaped(self, values: Tensor) -> Values:
        return values.contiguous().view(-1, *self.manifest.regression.shape).cpu().numpy()
