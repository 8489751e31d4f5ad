import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch.testing import assert_close

from demur.uncertainty.laplace.predictive import (
    mean_softmax,
    sample_logits,
    standard_noise,
    vote_shares,
)

SAMPLES = 100_000
TWO_CLASSES = [((0.3, -0.2), (1.0, 0.5)), ((0, 0), (2.0, 0.1)), ((-1, 2), (0.7, 1.5))]


def pmf(method, mean, root):
    noise = standard_noise(2, SAMPLES, seed=0)
    return method(torch.tensor([mean]).float(), torch.tensor([root]), noise)[0].numpy()


@pytest.mark.parametrize(("mean", "std"), TWO_CLASSES)
def test_two_class_votes_match_their_closed_form(mean, std):
    first = stats.norm.cdf((mean[0] - mean[1]) / np.hypot(*std))
    four_sigma = 4 * np.sqrt(first * (1 - first) / SAMPLES)
    assert pmf(vote_shares, mean, std) == pytest.approx([first, 1 - first], abs=four_sigma)


def test_votes_follow_correlated_logits():
    root = [[1.0, 0.0], [0.9, 0.3]]
    first = stats.norm.cdf(0.2 / np.hypot(0.1, 0.3))
    assert pmf(vote_shares, (0.2, 0), root)[0] == pytest.approx(first, abs=0.005)


@pytest.mark.parametrize(("mean", "std"), TWO_CLASSES)
def test_two_class_mean_softmax_matches_its_integral(mean, std):
    gap = stats.norm(mean[0] - mean[1], np.hypot(*std))
    first, _ = integrate.quad(lambda z: special.expit(z) * gap.pdf(z), -30, 30)
    assert pmf(mean_softmax, mean, std) == pytest.approx([first, 1 - first], abs=0.002)


@pytest.mark.parametrize("method", [vote_shares, mean_softmax])
def test_a_row_does_not_depend_on_its_batch(method):
    torch.manual_seed(0)
    mean, root, noise = torch.randn(200, 10), torch.rand(200, 10), standard_noise(10, 1000, 0)
    alone = torch.cat([method(mean[[row]], root[[row]], noise) for row in range(200)])
    assert_close(method(mean, root, noise), alone)


def test_more_samples_extend_the_same_noise():
    assert_close(standard_noise(5, 1000, 3)[:, :101], standard_noise(5, 101, 3))


def test_nine_votes_in_ten_reach_the_threshold_of_nine_tenths():
    noise = torch.tensor([[1.0] * 900 + [-1.0] * 100, [0.0] * 1000])
    assert vote_shares(torch.zeros(1, 2), torch.ones(1, 2), noise)[0, 0].item() == 0.9


def test_many_classes_match_sampling_them_all_and_none_is_impossible():
    torch.manual_seed(0)
    mean, std = 2 * torch.randn(8, 1000), 0.3 + torch.rand(8, 1000)
    mean[:, 0], mean[:4, 1] = -200, 12
    found = mean_softmax(mean, std, standard_noise(1000, 1000, 0))
    noises = (standard_noise(1000, 1000, seed) for seed in range(1, 12))
    first, *rest = (sample_logits(mean, std, noise).softmax(1).mean(2) for noise in noises)
    truth = torch.stack(rest).mean(0)
    assert (found - truth).abs().sum() < 1.25 * (first - truth).abs().sum()
    assert found.min() > 0
    assert_close(found.sum(1), torch.ones(8))


def test_a_batch_gets_the_pmfs_of_its_images_alone():
    torch.manual_seed(0)
    mean = torch.randn(8, 10) * torch.logspace(-1, 4, 8)[:, None]
    std, noise = mean.abs().flip(0), standard_noise(10, 1000, 0)
    alone = torch.cat(
        [mean_softmax(m[None], s[None], noise) for m, s in zip(mean, std, strict=True)]
    )
    torch.testing.assert_close(mean_softmax(mean, std, noise), alone)
