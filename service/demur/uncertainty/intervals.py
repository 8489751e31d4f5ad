"""Conformal intervals for regression, and the model of the errors' variance that scales them.

Tensors are [B, C, P], for C outputs at each of P places, and an unknown error is NaN.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from demur.uncertainty.variances import NOISE_LEVELS, PredictiveMoments, interpolate_at_noise

RESIDUAL_LEVELS = (0.0, *NOISE_LEVELS)
"""The input noise at which the errors' variance is fitted."""
_FITTING_STEPS = 200
_MIN_CONSTANT_TERM = 0.02
"""As a share of the mean squared error. A few lucky images must not make any answer certain."""


@dataclass(frozen=True)
class ErrorVariance:
    """The variance of an answer's error, as a weighted sum of the `variance_terms`."""

    weights: Tensor  # [residual levels, terms, C]

    def calibrated(self, moments: PredictiveMoments, noise_std: float = 0) -> Tensor:
        """Return the whole variance."""
        weights = interpolate_at_noise(self.weights, noise_std, RESIDUAL_LEVELS)
        return weighted_variance(weights, variance_terms(moments))

    def residual(self, moments: PredictiveMoments, noise_std: float = 0) -> Tensor:
        """Return the part of it that the network's own variance does not explain."""
        no_variance = torch.zeros_like(moments.mean)
        return self.calibrated(PredictiveMoments(moments.mean, no_variance, no_variance), noise_std)


@dataclass(frozen=True)
class ConformalIntervals:
    """Intervals of so many standard deviations as held the calibration images' errors."""

    variance: ErrorVariance
    scores: Tensor  # [calibration images, C], as `sorted_scores` gives them

    @classmethod
    def calibrate(cls, variance: ErrorVariance, errors: Tensor, moments: PredictiveMoments) -> Self:
        """Set the intervals on images that had no part in fitting `variance`."""
        return cls(variance, sorted_scores(errors, variance.calibrated(moments)))

    def half_widths(self, calibrated_variance: Tensor, coverage: float) -> Tensor:
        """Return how far each interval reaches to either side of its answer."""
        deviations = self.scores[conformal_rank(coverage, len(self.scores))]
        return deviations[:, None] * calibrated_variance.sqrt()


def gaussian_nll(errors: Tensor, variance: Tensor) -> Tensor:
    """Return each output's mean negative log-likelihood, [C], for Gaussian errors."""
    log_normaliser = (2 * math.pi * variance).log()
    squared_scores = errors.square() / variance
    return (log_normaliser + squared_scores).nanmean((0, 2)) / 2


def variance_terms(moments: PredictiveMoments) -> Tensor:
    """Return the terms, [3, B, C, P], of which an error's variance is a weighted sum.

    They are a constant, the network's total variance, and the square of its answer, since errors
    often grow with the answer.
    """
    total = moments.total
    return torch.stack([torch.ones_like(total), total, moments.mean.square()])


def weighted_variance(weights: Tensor, terms: Tensor) -> Tensor:
    """Return the sum of `terms` [terms, B, C, P] under `weights` [terms, C]."""
    return (weights[:, None, :, None] * terms).sum(0)


def fit_variance_weights(errors: Tensor, terms: Tensor, given: Tensor | float = 0) -> Tensor:
    """Return the weights, [terms, C], under which the errors are likeliest.

    Args:
        errors: The differences between the answers and the truth.
        terms: [terms, B, C, P], of which the first is the constant.
        given: A variance that is added to the weighted sum as it is.
    """
    squared_errors = errors.double().square()
    is_known = squared_errors.isfinite()
    terms = terms.double()
    mean_squared_error = squared_errors.nanmean((0, 2)).clamp(min=1e-20)
    least_constant = _MIN_CONSTANT_TERM * mean_squared_error

    # At first, each term explains an equal part of the error.
    mean_terms = terms.mean((1, 3)).clamp(min=1e-30)
    weights = mean_squared_error / mean_terms / len(terms)
    for _ in range(_FITTING_STEPS):
        variance = given + weighted_variance(weights, terms)
        shares = terms / variance * is_known
        # The gradient is the difference of these two. Multiplying by the root of their ratio
        # follows it, and turns no weight negative.
        upward = (shares * squared_errors / variance).nansum((1, 3))
        downward = shares.sum((1, 3))
        weights = weights * (upward / downward).nan_to_num(0).sqrt()
        weights[0] = weights[0].maximum(least_constant)
    return weights.float()


def sorted_scores(errors: Tensor, variance: Tensor) -> Tensor:
    """Return the sizes of the errors in standard deviations, as [B, C] with ascending columns.

    The places of a dense output are far from independent, so they count as B, not as B × P: the
    rows are B evenly spaced quantiles of the known scores.
    """
    images = len(errors)
    scores = errors.abs() / variance.sqrt()
    scores = scores.transpose(0, 1).flatten(1)  # [C, B P]
    known = scores.isfinite().sum(1, keepdim=True)

    # Row i, counted from 1, takes the score of rank ⌈i × known / B⌉. Integers keep that exact.
    rows = torch.arange(1, images + 1, device=known.device)
    ranks = (rows * known + images - 1) // images
    indices = (ranks - 1).clamp(min=0)
    ascending = scores.sort(1).values  # NaNs come last.
    return ascending.gather(1, indices).T.contiguous()


def conformal_rank(coverage: float, count: int) -> int:
    """Return the row of `sorted_scores` that a new score stays within, with chance `coverage`.

    The result is `count` or more where `count` scores are too few to show that coverage.
    """
    # The tolerance keeps rounding from pushing a whole number up to the next.
    rank = math.ceil((count + 1) * coverage - 1e-9)
    return rank - 1
