"""Fit the prior, the covariance's scale and the temperature to held-out log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from demur.uncertainty.optimisation import minimise
from demur.uncertainty.predictive import sample_logits

# Standard deviations of a weak log-normal belief that each setting is 1. Without it, a held-out
# set with no mistakes in it would drive the temperature to zero.
_BELIEF_WIDTHS = (3.0, 2.0, 1.0)
# In nats for each unit of the tempered logits' standard deviation. The covariance must earn its
# say, or on a small held-out set it would only add noise to what a temperature does.
_COST_OF_SPREAD = 4.0


@dataclass(frozen=True)
class Tempering:
    prior_precision: float = 1.0
    scale: float = 1.0
    temperature: float = 1.0


def fit_tempering(
    mean: Tensor, root_for_prior: Callable[[Tensor], Tensor], labels: Tensor, noise: Tensor
) -> Tempering:
    logs = mean.new_zeros(3, requires_grad=True)
    rows = torch.arange(len(labels), device=labels.device)

    def loss() -> Tensor:
        prior_precision, tempered_scale, temperature = logs.clamp(-12, 12).exp()
        root = root_for_prior(prior_precision) * tempered_scale.sqrt()
        samples = sample_logits(mean / temperature, root, noise)
        log_likelihood = samples.log_softmax(1)[rows, labels].logsumexp(1).double().sum()
        belief = (logs / logs.new_tensor(_BELIEF_WIDTHS)).square().sum() / 2
        spread = (root.square().sum() / mean.numel() + 1e-12).sqrt()
        total: Tensor = belief + _COST_OF_SPREAD * spread - log_likelihood
        return total

    minimise(loss, logs, steps=40, tolerance=1e-5)
    prior_precision, tempered_scale, temperature = logs.detach().exp().tolist()
    settings = prior_precision, tempered_scale * temperature**2, temperature
    return Tempering(*(float(f"{value:.4g}") for value in settings))


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Plain temperature scaling, the baseline: the same fit with no covariance."""
    still = torch.zeros_like(logits)
    return fit_tempering(logits, lambda _: still, labels, still[0, :, None]).temperature
