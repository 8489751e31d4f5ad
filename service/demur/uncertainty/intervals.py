"""Intervals for regression. Tensors are [B, C, P], and an unknown error is NaN."""

import math

import torch
from torch import Tensor

_STEPS = 200
_LEAST_CONSTANT = 0.02
"""Over the mean squared error, so that a few lucky images cannot make any answer certain."""


def gaussian_nll(errors: Tensor, variance: Tensor) -> Tensor:
    """[C]"""
    return ((2 * math.pi * variance).log() + errors.square() / variance).nanmean((0, 2)) / 2


def variance_terms(total: Tensor, mean: Tensor) -> Tensor:
    """[3, B, C, P]. What an error's variance is made of. Errors often grow with the answer."""
    return torch.stack([torch.ones_like(total), total, mean.square()])


def weighted(weights: Tensor, terms: Tensor) -> Tensor:
    return (weights[:, None, :, None] * terms).sum(0)


def fit_weights(errors: Tensor, terms: Tensor, given: Tensor | float = 0) -> Tensor:
    """[terms, C]: the weights that, beside a `given` variance, make the errors likeliest.

    Each step multiplies the weights by a ratio of the gradient's two signs, so none turns negative.
    """
    squares, terms = errors.double().square(), terms.double()
    typical = squares.nanmean((0, 2)).clamp(min=1e-20)
    weights = typical / terms.mean((1, 3)).clamp(min=1e-30) / len(terms)
    for _ in range(_STEPS):
        variance = given + weighted(weights, terms)
        shares = terms / variance * squares.isfinite()
        ratio = (shares * squares / variance).nansum((1, 3)) / shares.sum((1, 3))
        weights = weights * ratio.nan_to_num(0).sqrt()
        weights[0] = weights[0].maximum(_LEAST_CONSTANT * typical)
    return weights.float()


def sorted_scores(errors: Tensor, variance: Tensor) -> Tensor:
    """[B, C]: the errors in standard deviations, ascending.

    The places of a dense output are far from independent, so they count as B, not as B × P.
    """
    scores, count = (errors.abs() / variance.sqrt()).transpose(0, 1).flatten(1), len(errors)
    known = scores.isfinite().sum(1, keepdim=True)
    ranks = (torch.arange(1, count + 1, device=known.device) * known + count - 1) // count - 1
    return scores.sort(1).values.gather(1, ranks.clamp(min=0)).T.contiguous()


def conformal_rank(coverage: float, count: int) -> int:
    """The row of `sorted_scores` that a new score stays within at least that often.

    It is `count` or more where there are too few to show it.
    """
    return math.ceil((count + 1) * coverage - 1e-9) - 1
