"""Data, model and total variance (Loquercio et al.), and the correction that ADF needs.

ADF is assumed density filtering, which carries the input's noise through a network as a variance.
A network gives C outputs at each of P places: P is 1 unless the output is dense.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

NOISE_LEVELS = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4)
"""The standard deviations at which anything that depends on the noise is fitted."""
_TINY = 1e-30
_SLOPE_PRIOR_WEIGHT = 1.0
"""The weight of a prior that the slope is 1, beside the sum of squares that measures it."""
_MAX_SLOPE = 3


class PredictiveMoments(NamedTuple):
    """The mean of a network's outputs, and the two parts of their variance. Each is [B, C, P]."""

    mean: Tensor
    data: Tensor
    """The variance that comes from noise in the input."""
    model: Tensor
    """The variance between dropout passes."""

    @classmethod
    def from_passes(cls, means: Tensor, variances: Tensor | None) -> Self:
        """Summarise T dropout passes.

        Args:
            means: [B, T, C, P], the outputs of each pass.
            variances: Their variances by ADF, in the same shape, or None without ADF.
        """
        # Measured from the first pass, equal passes have a variance of exactly zero.
        deviations = means - means[:, :1]
        model = deviations.var(1, correction=0)
        data = torch.zeros_like(model) if variances is None else variances.mean(1)
        return cls(means.mean(1), data, model)

    @property
    def total(self) -> Tensor:
        """The sum of the data variance and the model variance."""
        return self.data + self.model

    @property
    def variances(self) -> dict[str, Tensor]:
        """The two parts and their sum, under the names that answers give them."""
        return {"data": self.data, "model": self.model, "total": self.total}


@dataclass(frozen=True)
class ADFCorrection:
    """A power law that takes ADF's variance to the true one, at each of the `NOISE_LEVELS`.

    ADF drops the correlations between activations, which training makes strong. With u its
    variance and v the true one, each over the noise's, log v = offset + slope × log u.
    """

    slopes: Tensor  # [levels]
    offsets: Tensor  # [levels, C]

    @classmethod
    def fit(cls, predicted: Tensor, sampled: Tensor, draws: int) -> Self:
        """Fit the law by least squares, with one slope for all of the outputs.

        Args:
            predicted: [levels, B, C, P], the variances by ADF.
            sampled: The unbiased variances of outputs for noisy inputs, in the same shape.
            draws: How many noisy inputs each sampled variance comes from.
        """
        log_predicted = _log_over_noise(predicted)
        # The log of a sampled variance is too low by about 1 / (draws − 1).
        log_sampled = _log_over_noise(sampled) + 1 / (draws - 1)

        centred_predicted = log_predicted - log_predicted.mean(2, keepdim=True)
        centred_sampled = log_sampled - log_sampled.mean(2, keepdim=True)
        products = (centred_predicted * centred_sampled).mean(1).sum(1)
        squares = (centred_predicted * centred_predicted).mean(1).sum(1)
        slopes = (products + _SLOPE_PRIOR_WEIGHT) / (squares + _SLOPE_PRIOR_WEIGHT)
        slopes = slopes.clamp(0, _MAX_SLOPE)

        residuals = log_sampled - slopes.view(-1, 1, 1) * log_predicted
        return cls(slopes, offsets=residuals.mean(2))

    def apply(self, spread: PredictiveMoments, noise_std: float) -> PredictiveMoments:
        """Return `spread` with its data variance corrected, for input noise of `noise_std`."""
        slope = interpolate_at_noise(self.slopes, noise_std)
        offsets = interpolate_at_noise(self.offsets, noise_std)
        noise_variance = noise_std**2
        over_noise = spread.data / max(noise_variance, _TINY)
        log_predicted = over_noise.clamp(min=_TINY).log()
        log_corrected = offsets[:, None] + slope * log_predicted
        return spread._replace(data=log_corrected.exp() * noise_variance)


def interpolate_at_noise(
    table: Tensor, noise_std: float, levels: tuple[float, ...] = NOISE_LEVELS
) -> Tensor:
    """Interpolate a table that has a row for each noise level. Beyond its ends it is constant."""
    position = float(np.interp(noise_std, levels, range(len(levels))))
    lower = int(position)
    upper = min(lower + 1, len(table) - 1)
    return table[lower].lerp(table[upper], position - lower)


def _log_over_noise(variances: Tensor) -> Tensor:
    """Return the logs of variances [levels, B, C, P] over the noise's, as [levels, C, B P]."""
    noise_variances = variances.new_tensor(NOISE_LEVELS).square().view(-1, 1, 1)
    ratios = variances.transpose(1, 2).flatten(2) / noise_variances
    # Without a floor, outputs that no noise reaches would dominate the fit.
    floor = 1e-4 * ratios.mean(2, keepdim=True) + _TINY
    return ratios.maximum(floor).log()
