import pytest
import torch

from demur.uncertainty.intervals import (
    conformal_rank,
    fit_variance_weights,
    sorted_scores,
    variance_terms,
    weighted_variance,
)
from demur.uncertainty.variances import PredictiveMoments


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.95])
def test_intervals_cover_as_stated_whatever_the_errors(coverage):
    torch.manual_seed(0)
    errors = torch.empty(40, 20_000, 1).cauchy_()  # Each output is a split of its own.
    scores = sorted_scores(errors[1:], torch.ones(1))
    covered = (errors[0, :, 0].abs() <= scores[conformal_rank(coverage, 39)]).float().mean()
    assert covered == pytest.approx(coverage, abs=0.01)


def test_unknown_places_do_not_count():
    errors = torch.tensor([[[1, torch.nan, 4]], [[-3, 2, torch.nan]]])
    assert sorted_scores(errors, torch.ones(1)).tolist() == [[2], [4]]


def test_the_weights_of_an_errors_variance_are_recovered():
    torch.manual_seed(0)
    total, mean = 4 * torch.rand(20_000, 2, 1) ** 2, torch.randn(20_000, 2, 1)
    terms = variance_terms(PredictiveMoments(mean, data=total / 4, model=total * 3 / 4))
    weights = torch.tensor([[1.0, 9], [2, 0.5], [0, 3]])
    errors = torch.randn(total.shape) * weighted_variance(weights, terms).sqrt()
    errors[::7] = torch.nan
    assert fit_variance_weights(errors, terms).numpy() == pytest.approx(weights.numpy(), abs=0.35)
