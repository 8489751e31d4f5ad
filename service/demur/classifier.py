"""The classification head: a network's features in, a PMF and a verdict out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.bundle.manifest import PAPER_THRESHOLD, Manifest
from demur.bundle.serialisation import from_arrays, load_posteriors, optional
from demur.bundle.store import Arrays
from demur.runtime.mc_dropout import DropoutSamples
from demur.schema import Options
from demur.uncertainty.activations import Activations
from demur.uncertainty.laplace.predictive import (
    mean_softmax,
    sample_logits,
    standard_noise,
    vote_shares,
)
from demur.uncertainty.ood.score import OODScore, p_values
from demur.uncertainty.variances import Correction, Spread

PAPER_PRIOR_PRECISION = 1.0

Features = Sequence[NDArray[np.float32] | Tensor]
"""A feature graph's outputs, on the host or still on the GPU."""


@dataclass(frozen=True)
class Verdicts:
    """A row for each image."""

    pmf: NDArray[np.float64]
    strangeness: NDArray[np.float64]
    familiarity: NDArray[np.float64]
    ambiguous: NDArray[np.bool_]
    unfamiliar: NDArray[np.bool_]


@dataclass(frozen=True)
class VerdictsWithVariances(Verdicts):
    variances: dict[str, NDArray[np.float32]]


def logit_moments(passed: DropoutSamples, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """The last layer's step of each pass: [B, T, M, 1]."""
    slopes, (_, means, variances) = weights[:, :-1].T, passed
    logits = (means[..., 0] @ slopes + weights[:, -1])[..., None]
    return logits, None if variances is None else (variances[..., 0] @ slopes.square())[..., None]


def activations(outputs: Features, weights: Tensor) -> Activations:
    """`outputs` are the thumbnail, the hidden taps and features, and any inner layers' tensors."""
    thumbnail, layers, *inner = (torch.as_tensor(x, device=weights.device) for x in outputs)
    features = layers[:, 1 - weights.shape[1] :]
    logits = torch.addmm(weights[:, -1], features, weights[:, :-1].T)
    return Activations(thumbnail, layers, features, logits, inner)


class Classifier:
    def __init__(self, manifest: Manifest, arrays: Arrays, device: torch.device) -> None:
        posteriors = load_posteriors(manifest.fitting, arrays, device)
        self.manifest = manifest
        self.published, self.posterior = posteriors[0], posteriors[-1]
        self.weights = self.posterior.weights[0]
        self._novelty = from_arrays(OODScore, "novelty", arrays, device)
        self._reference = arrays["reference"]
        self.true_probabilities = arrays.get("true_probabilities", np.empty(0))
        """Of the calibration images' own classes, descending."""
        self._correction = optional(Correction, "correction", arrays, device)

    @torch.inference_mode()
    def judge(self, outputs: Features, options: Options) -> Verdicts:
        images, votes = activations(outputs, self.weights), options.method == "votes"
        shares = (vote_shares if votes else mean_softmax)(
            *self.logit_gaussian(images, options), self.noise(options.samples)
        )
        return self._verdicts(images, shares, options)

    @torch.inference_mode()
    def judge_passes(self, passed: DropoutSamples, noise_std: float, options: Options) -> Verdicts:
        logits, variances = logit_moments(passed, self.weights)
        spread = Spread.of(logits, variances)
        if noise_std and options.corrected and self._correction:
            spread = self._correction.apply(spread, noise_std)
        if options.method == "dropout":  # Eq. 21 of Malmström et al.
            votes = (logits - logits.amax(2, keepdim=True) == 0).sum((1, 3)).double()
            shares = votes / votes.sum(1, keepdim=True)
        else:
            shares = self._mixture(logits[..., 0], spread.data[..., 0], options)
        verdicts = self._verdicts(activations(passed.outputs, self.weights), shares, options)
        parts = {"data": spread.data, "model": spread.model, "total": spread.total}
        columns = {name: part[..., 0].cpu().numpy() for name, part in parts.items()}
        return VerdictsWithVariances(**vars(verdicts), variances=columns)

    def _mixture(self, logits: Tensor, variance: Tensor, options: Options) -> Tensor:
        """The mean softmax over K samples, which take the T passes in turn."""
        assert self.manifest.dropout is not None
        sampling, temperature = self.manifest.sampling, self.manifest.dropout.temperature
        _, passes, classes = logits.shape
        each = -(-(options.samples or sampling.samples) // passes)
        noise = self.noise(each * passes).view(classes, passes, each)
        pmfs = [
            (means.T[..., None] + std[:, None, None] * noise).softmax(0).mean((1, 2))
            for means, std in zip(logits / temperature, variance.sqrt() / temperature, strict=True)
        ]
        return torch.stack(pmfs)

    def _verdicts(self, images: Activations, shares: Tensor, options: Options) -> Verdicts:
        # One copy back from the device.
        both = torch.column_stack([shares, self._novelty.strangeness(images)])
        results = both.cpu().numpy().astype(np.float64)
        pmf, strangeness = results[:, :-1], results[:, -1]
        familiarity = p_values(self._reference, strangeness)
        thresholds, method = self.manifest.thresholds, options.method
        gamma = PAPER_THRESHOLD if method in ("votes", "dropout") else thresholds.confidence
        ambiguous = pmf.max(1) < (gamma if options.gamma is None else options.gamma)
        unfamiliar = (familiarity <= thresholds.familiarity) & (method != "votes")
        return Verdicts(pmf, strangeness, familiarity, ambiguous, unfamiliar)

    @torch.inference_mode()
    def softmax_samples(self, outputs: Features, options: Options) -> NDArray[np.float32]:
        """[B, M, K]: the ensemble behind the PMF."""
        gaussian = self.logit_gaussian(activations(outputs, self.weights), options)
        return sample_logits(*gaussian, self.noise(options.samples)).softmax(1).cpu().numpy()

    def noise(self, samples: int | None = None) -> Tensor:
        sampling = self.manifest.sampling
        return _noise(
            len(self.weights), samples or sampling.samples, sampling.seed, self.weights.device
        )

    def logit_gaussian(self, images: Activations, options: Options) -> tuple[Tensor, Tensor]:
        """The mean of the logits as they are sampled, and a root of their covariance."""
        if options.method == "votes":
            projected = self.published.project(images)
            return images.logits, self.published.logit_root(projected, PAPER_PRIOR_PRECISION)
        sampling = self.manifest.sampling
        root = self.posterior.logit_root(self.posterior.project(images), sampling.prior_precision)
        spread = sampling.scale**0.5 / sampling.temperature
        return images.logits / sampling.temperature, root * spread


@lru_cache(maxsize=16)
def _noise(classes: int, samples: int, seed: int, device: torch.device) -> Tensor:
    return standard_noise(classes, samples, seed).to(device)
