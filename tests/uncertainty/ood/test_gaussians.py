import torch
from torch.testing import assert_close

from demur.uncertainty.ood.gaussians import ClassGaussians


def test_distances_equal_dense_mahalanobis_at_each_tap():
    torch.manual_seed(0)
    classes, widths = torch.arange(4000) % 3, [5, 9]
    values = torch.randn(4000, 14) @ torch.randn(14, 14) + 3 * torch.randn(3, 14)[classes]
    shifts, test = torch.randn(50, 14) * torch.rand(14), 4 * torch.randn(6, 14)
    found = ClassGaussians.fit(values, classes, shifts, widths).squared_distances(test)
    taps = (x.double().split(widths, 1) for x in (values, shifts, test))
    for distances, (seen, shift, new) in zip(found, zip(*taps, strict=True), strict=True):
        means = torch.stack([seen[classes == index].mean(0) for index in range(3)])
        covariance = (seen - means[classes]).T.cov(correction=0) + shift.T @ shift / 50
        floor = covariance.diag() + 0.03 * covariance.diag().mean()
        covariance += 1e-3 * (covariance.diag() / floor).mean() * floor.diag()
        gaps = new[:, None] - means
        expected = (gaps @ covariance.inverse() * gaps).sum(2)
        assert_close(distances.double(), expected, rtol=2e-3, atol=0)


def test_far_fewer_images_than_values_still_rank_a_shifted_image_further():
    torch.manual_seed(0)
    values, shifts = torch.randn(30, 500), torch.zeros(1, 500)
    gaussians = ClassGaussians.fit(values, torch.arange(30) % 2, shifts, [500])
    usual, shifted = (gaussians.squared_distances(torch.randn(100, 500) + by) for by in (0, 1))
    assert usual.max() < shifted.min()
