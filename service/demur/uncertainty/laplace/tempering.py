"""Fit the prior, the covariance's scale and the temperature to held-out log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from demur.uncertainty.laplace.predictive import mean_softmax
from demur.uncertainty.optimisation import minimise

# Standard deviations of a weak log-normal belief that each setting is 1. Without it, a held-out
# set with no mistakes in it would drive the temperature to zero.
_BELIEF_WIDTHS = (3.0, 2.0, 1.0)
# In nats for each unit of the tempered logits' standard deviation. The covariance must earn its
# say, or on a small held-out set it would only add noise to what a temperature does.
_COST_OF_SPREAD = 4.0
_UNTUNED_SPREAD = 0.3


@dataclass(frozen=True)
class Tempering:
    prior_precision: float = 1.0
    scale: float = 1.0
    temperature: float = 1.0


def fit_tempering(
    mean: Tensor, root_for_prior: Callable[[Tensor], Tensor], labels: Tensor, noise: Tensor
) -> Tempering:
    logs = mean.new_zeros(3, requires_grad=True)

    def loss() -> Tensor:
        prior_precision, tempered_scale, temperature = logs.clamp(-12, 12).exp()
        root = root_for_prior(prior_precision) * tempered_scale.sqrt()
        # In float64 even a very wrong answer has a probability, and so a gradient.
        pmf = mean_softmax(mean.double() / temperature, root.double(), noise.double())
        log_likelihood = pmf.gather(1, labels[:, None]).log().sum()
        belief = (logs / logs.new_tensor(_BELIEF_WIDTHS)).square().sum() / 2
        total: Tensor = belief + _COST_OF_SPREAD * _spread(root) - log_likelihood
        return total

    minimise(loss, logs, steps=40, tolerance=1e-5)
    prior_precision, tempered_scale, temperature = logs.detach().exp().tolist()
    settings = prior_precision, tempered_scale * temperature**2, temperature
    return Tempering(*(float(f"{value:.4g}") for value in settings))


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Plain temperature scaling, the baseline: the same fit with no covariance."""
    still = torch.zeros_like(logits)
    return fit_tempering(logits, lambda _: still, labels, still[0, :, None]).temperature


def restrained(root: Tensor) -> Tempering:
    """Without labels: a prior of 1 can make answers far too unsure, so scale the spread down."""
    return Tempering(scale=float(f"{min(1, _UNTUNED_SPREAD / _spread(root).item()) ** 2:.4g}"))


def _spread(root: Tensor) -> Tensor:
    """The root mean square of the logits' standard deviations."""
    return (root.square().sum() / root.shape[:2].numel() + 1e-12).sqrt()
