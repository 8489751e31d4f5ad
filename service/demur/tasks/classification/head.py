"""A classifier's last layers: from the backbone's output to a probability for each class."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from demur.bundle.classification import Sampling
from demur.runtime.backbone import BackboneOutput
from demur.runtime.devices import to_device
from demur.runtime.mc_dropout import DropoutSamples
from demur.uncertainty.laplace.posterior import Posterior
from demur.uncertainty.laplace.predictive import mean_softmax, standard_noise, vote_shares

PAPER_PRIOR_PRECISION = 1.0


class LogitGaussian(NamedTuple):
    """A Gaussian over each image's logits."""

    mean: Tensor
    root: Tensor
    """A square root of the covariance, of either kind that `predictive` takes."""


class LaplaceHead:
    """The default method: a tuned posterior, and the mean softmax over its samples.

    Args:
        posterior: The last layers, on any device and in any precision.
        sampling: The tuned settings.
        device: Where to compute.
    """

    def __init__(self, posterior: Posterior, sampling: Sampling, device: torch.device) -> None:
        self.posterior = to_device(posterior, device)
        self.sampling = sampling
        self.device = device

    def posterior_gaussian(self, output: BackboneOutput) -> LogitGaussian:
        """Return the logits' Gaussian (eq. 12), with no fitted scale or temperature."""
        projected = self.posterior.project(output)
        root = self.posterior.logit_root(projected, self.sampling.prior_precision)
        return LogitGaussian(self.posterior.logits(output.features), root)

    def sampled_gaussian(self, output: BackboneOutput) -> LogitGaussian:
        """Return the Gaussian that the logits are drawn from."""
        mean, root = self.posterior_gaussian(output)
        temperature = self.sampling.temperature
        return LogitGaussian(mean / temperature, root * (self.sampling.scale**0.5 / temperature))

    def pmf(self, output: BackboneOutput, samples: int | None = None) -> Tensor:
        """Return each class's probability, [B, M]."""
        return mean_softmax(*self.sampled_gaussian(output), self.noise(samples))

    def noise(self, samples: int | None = None) -> Tensor:
        """Return the standard normal draws, [M, K], that all images share."""
        classes = len(self.posterior.weights[0])
        if samples is None or samples == self.sampling.samples:
            return _usual_noise(classes, self.sampling.samples, self.sampling.seed, self.device)
        return _requested_noise(classes, samples, self.sampling.seed, self.device)

    def as_published(self) -> "VotingHead":
        """Return these layers as Malmström et al. use them."""
        untuned = Sampling(
            seed=self.sampling.seed,
            samples=self.sampling.samples,
            prior_precision=PAPER_PRIOR_PRECISION,
        )
        return VotingHead(self.posterior.as_published(), untuned, self.device)


class VotingHead(LaplaceHead):
    """The published method: each sample of the logits votes for its largest (eq. 15)."""

    def pmf(self, output: BackboneOutput, samples: int | None = None) -> Tensor:
        return vote_shares(*self.sampled_gaussian(output), self.noise(samples))


def pass_logits(samples: DropoutSamples, weights: Tensor) -> DropoutSamples:
    """Carry the dropout passes of the features through the last layer, to [B, T, M, 1]."""
    slopes = weights[:, :-1].T
    bias = weights[:, -1]
    means = samples.means.squeeze(3) @ slopes + bias
    variances = None
    if samples.variances is not None:
        variances = (samples.variances.squeeze(3) @ slopes.square()).unsqueeze(3)
    return DropoutSamples(samples.backbone, means.unsqueeze(3), variances)


def _noise(classes: int, samples: int, seed: int, device: torch.device) -> Tensor:
    return standard_noise(classes, samples, seed).to(device)


_usual_noise = lru_cache(maxsize=16)(_noise)
# A caller can ask for 40 MB of noise, and for a different amount each time.
_requested_noise = lru_cache(maxsize=1)(_noise)
