"""Data, model and total variance (Loquercio et al.), and the correction that ADF needs.

A network gives C outputs at each of P places: P is 1 unless the output is dense. `means` and
`variances` are [B, T, C, P], for T dropout passes.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

NOISE_LEVELS = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4)
"""The standard deviations at which anything that depends on the noise is fitted."""
_TINY = 1e-30
_BELIEF_IN_ADF = 1.0
"""The weight of a belief that the slope is 1, beside the sum of squares that measures it."""


class Spread(NamedTuple):
    """Each is [B, C, P]."""

    mean: Tensor
    data: Tensor
    model: Tensor

    @classmethod
    def of(cls, means: Tensor, variances: Tensor | None) -> Self:
        model = (means - means[:, :1]).var(1, correction=0)  # Equal passes give exactly zero.
        data = torch.zeros_like(model) if variances is None else variances.mean(1)
        return cls(means.mean(1), data, model)

    @property
    def total(self) -> Tensor:
        return self.data + self.model


@dataclass(frozen=True)
class Correction:
    """ADF drops the correlations between activations, which training makes strong.

    With u its variance and v the true one, each over the noise's, log v = offset + slope × log u.
    """

    slopes: Tensor  # [levels]
    offsets: Tensor  # [levels, C]

    @classmethod
    def fit(cls, predicted: Tensor, sampled: Tensor, draws: int) -> Self:
        """Both are [levels, B, C, P]; `sampled` is an unbiased variance of `draws` outputs."""
        noise = predicted.new_tensor(NOISE_LEVELS).square().view(-1, 1, 1)
        x, y = (_floored_log(v.transpose(1, 2).flatten(2) / noise) for v in (predicted, sampled))
        y = y + 1 / (draws - 1)  # The log of such a variance is too low by about this.
        dx, dy = (z - z.mean(2, keepdim=True) for z in (x, y))
        products, squares = ((dx * z).mean(1).sum(1) + _BELIEF_IN_ADF for z in (dy, dx))
        slopes = (products / squares).clamp(0, 3)
        return cls(slopes, (y - slopes.view(-1, 1, 1) * x).mean(2))

    def apply(self, spread: Spread, noise_std: float) -> Spread:
        slope, offsets = (at_noise(table, noise_std) for table in (self.slopes, self.offsets))
        logs = (spread.data / max(noise_std**2, _TINY)).clamp(min=_TINY).log()
        return spread._replace(data=(offsets[:, None] + slope * logs).exp() * noise_std**2)


def at_noise(table: Tensor, noise_std: float, levels: tuple[float, ...] = NOISE_LEVELS) -> Tensor:
    """Interpolate the rows of a table, which keeps its last values beyond its ends."""
    place = float(np.interp(noise_std, levels, range(len(levels))))
    return table[int(place)].lerp(table[min(int(place) + 1, len(table) - 1)], place % 1)


def _floored_log(values: Tensor) -> Tensor:
    """Outputs that no noise reaches would otherwise dominate the fit."""
    return values.maximum(1e-4 * values.mean(2, keepdim=True) + _TINY).log()
