"""Fit the prior, the covariance's scale and the temperature to held-out log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from demur.uncertainty.laplace.predictive import mean_softmax
from demur.uncertainty.optimisation import minimise

# The standard deviations of a weak log-normal hyperprior that each setting is 1. Without it, a
# held-out set with no mistakes in it would drive the temperature to zero.
_HYPERPRIOR_WIDTHS = (3.0, 2.0, 1.0)
# In nats for each unit of the tempered logits' standard deviation. The covariance must earn its
# say, or on a small held-out set it would only add noise to what a temperature does.
_COST_OF_SPREAD = 4.0
_MAX_UNTUNED_SPREAD = 0.3
_MAX_LOG_SETTING = 12


@dataclass(frozen=True)
class Tempering:
    """The three settings that calibrate a posterior's probabilities."""

    prior_precision: float = 1.0
    scale: float = 1.0
    """What the logits' covariance is multiplied by, before the temperature applies."""
    temperature: float = 1.0
    """What the logits are divided by."""


def fit_tempering(
    mean: Tensor, root_for_prior: Callable[[Tensor], Tensor], labels: Tensor, noise: Tensor
) -> Tempering:
    """Return the settings under which held-out labels are likeliest.

    Args:
        mean: [B, M], the held-out images' logits.
        root_for_prior: Gives a root of the logits' covariance for a prior precision.
        labels: [B], the images' classes.
        noise: [M, K], standard normal draws.
    """
    # The scale that is fitted is that of the tempered logits: scale / temperature².
    log_settings = mean.new_zeros(3, requires_grad=True)

    def loss() -> Tensor:
        settings = log_settings.clamp(-_MAX_LOG_SETTING, _MAX_LOG_SETTING).exp()
        prior_precision, tempered_scale, temperature = settings
        root = root_for_prior(prior_precision) * tempered_scale.sqrt()
        # In float64 even a very wrong answer has a probability, and so a gradient.
        pmf = mean_softmax(mean.double() / temperature, root.double(), noise.double())
        log_likelihood = pmf.gather(1, labels[:, None]).log().sum()
        standardised = log_settings / log_settings.new_tensor(_HYPERPRIOR_WIDTHS)
        hyperprior_cost = standardised.square().sum() / 2
        spread_cost = _COST_OF_SPREAD * _typical_std(root)
        return hyperprior_cost + spread_cost - log_likelihood

    minimise(loss, log_settings, steps=40, tolerance=1e-5)
    prior_precision, tempered_scale, temperature = log_settings.detach().exp().tolist()
    return Tempering(
        prior_precision=_to_four_digits(prior_precision),
        scale=_to_four_digits(tempered_scale * temperature**2),
        temperature=_to_four_digits(temperature),
    )


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Fit plain temperature scaling, the baseline. It is the same fit with no covariance."""
    zero_root = torch.zeros_like(logits)
    one_draw = logits.new_zeros(logits.shape[1], 1)
    tempering = fit_tempering(logits, lambda _: zero_root, labels, one_draw)
    return tempering.temperature


def untuned_tempering(root: Tensor) -> Tempering:
    """Return the settings to use where there are no labels to fit them to.

    A prior precision of 1 can make answers far too unsure, so a large spread is scaled down.
    """
    shrinkage = min(1, _MAX_UNTUNED_SPREAD / _typical_std(root).item())
    return Tempering(scale=_to_four_digits(shrinkage**2))


def _typical_std(root: Tensor) -> Tensor:
    """Return the root mean square of the logits' standard deviations."""
    images, classes = root.shape[:2]
    mean_variance = root.square().sum() / (images * classes)
    return (mean_variance + 1e-12).sqrt()  # At zero, the root would have no gradient.


def _to_four_digits(value: float) -> float:
    return float(f"{value:.4g}")
