import pytest
import torch

from demur.uncertainty.laplace.predictive import standard_noise
from demur.uncertainty.laplace.tempering import fit_tempering


def fit(mean, labels):
    root = torch.full_like(mean, 0.01)
    noise = standard_noise(mean.shape[1], 32, 0)
    return fit_tempering(mean, lambda prior: root / prior.sqrt(), labels, noise)


@pytest.mark.parametrize("overconfidence", [0.3, 4.0])
def test_the_true_temperature_is_found(overconfidence):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 5)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    assert fit(logits * overconfidence, labels).temperature == pytest.approx(
        overconfidence, rel=0.06
    )


def test_a_few_images_without_a_mistake_do_not_make_it_certain():
    mean = torch.tensor([[3.0, 0.0]] * 20)
    temperature = fit(mean, torch.zeros(20, dtype=torch.long)).temperature
    assert 0.95 < (mean[0] / temperature).softmax(0)[0] < 0.999
