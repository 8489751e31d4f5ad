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
        prior_precision, scale, temperature = logs.clamp(-12, 12).exp()
        root = root_for_prior(prior_precision) * scale.sqrt()
        samples = sample_logits(mean / temperature, root / temperature, noise)
        log_likelihood = samples.log_softmax(1)[rows, labels].logsumexp(1).double().sum()
        belief = (logs / logs.new_tensor(_BELIEF_WIDTHS)).square().sum() / 2
        return belief - log_likelihood

    minimise(loss, logs, steps=40, tolerance=1e-3)
    return Tempering(*(float(f"{value:.4g}") for value in logs.detach().exp()))


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Plain temperature scaling, the baseline: the same fit with no covariance."""
    still = torch.zeros_like(logits)
    return fit_tempering(logits, lambda _: still, labels, still[0, :, None]).temperature
