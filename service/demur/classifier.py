"""The classification head: a network's features in, a PMF and a verdict out."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.bundle import Arrays
from demur.errors import UnprocessableError
from demur.manifest import PAPER_THRESHOLD, Manifest
from demur.packing import from_arrays, load_posteriors
from demur.schema import Options
from demur.uncertainty.activations import Activations
from demur.uncertainty.novelty import Novelty, p_values
from demur.uncertainty.predictive import mean_softmax, sample_logits, standard_noise, vote_shares

PAPER_PRIOR_PRECISION = 1.0
MAX_DRAWS = 10_000_000
"""The most classes × samples that one image may ask for."""

Outputs = list[NDArray[np.float32]]
"""A feature graph's: the thumbnail, the hidden taps and features, and any inner layers' tensors."""


@dataclass(frozen=True)
class Verdicts:
    """A row for each image."""

    pmf: NDArray[np.float64]
    strangeness: NDArray[np.float64]
    familiarity: NDArray[np.float64]
    ambiguous: NDArray[np.bool_]
    unfamiliar: NDArray[np.bool_]


def activations(outputs: Outputs, weights: Tensor) -> Activations:
    thumbnail, layers, *inner = (torch.from_numpy(output).to(weights.device) for output in outputs)
    features = layers[:, 1 - weights.shape[1] :]
    logits = torch.addmm(weights[:, -1], features, weights[:, :-1].T)
    return Activations(thumbnail, layers, features, logits, inner)


class Classifier:
    def __init__(self, manifest: Manifest, arrays: Arrays, device: torch.device) -> None:
        posteriors = load_posteriors(manifest.fitting, arrays, device)
        self.manifest = manifest
        self._published, self.posterior = posteriors[0], posteriors[-1]
        self.weights = self.posterior.weights[0]
        self._novelty = from_arrays(Novelty, "novelty", arrays, device)
        self._reference = arrays["reference"]

    @torch.inference_mode()
    def judge(self, outputs: Outputs, options: Options) -> Verdicts:
        images, votes = activations(outputs, self.weights), options.method == "votes"
        shares = (vote_shares if votes else mean_softmax)(*self._logit_gaussian(images, options))
        # One copy back from the device.
        both = torch.column_stack([shares, self._novelty.strangeness(images)])
        results = both.cpu().numpy().astype(np.float64)
        pmf, strangeness = results[:, :-1], results[:, -1]
        familiarity = p_values(self._reference, strangeness)
        thresholds = self.manifest.thresholds
        gamma = PAPER_THRESHOLD if votes else thresholds.confidence
        ambiguous = pmf.max(1) < (gamma if options.gamma is None else options.gamma)
        unfamiliar = (familiarity <= thresholds.familiarity) & (not votes)
        return Verdicts(pmf, strangeness, familiarity, ambiguous, unfamiliar)

    @torch.inference_mode()
    def softmax_samples(self, outputs: Outputs, options: Options) -> NDArray[np.float32]:
        """[B, M, K]: the ensemble behind the PMF."""
        gaussian = self._logit_gaussian(activations(outputs, self.weights), options)
        return sample_logits(*gaussian).softmax(1).cpu().numpy()

    def _logit_gaussian(self, images: Activations, options: Options) -> tuple[Tensor, ...]:
        """The logits' mean, a root of their covariance, and the noise to sample them with."""
        sampling = self.manifest.sampling
        samples = options.samples or sampling.samples
        noise = _noise(len(self.weights), samples, sampling.seed, self.weights.device)
        if options.method == "votes":
            projected = self._published.project(images)
            return (
                images.logits,
                self._published.logit_root(projected, PAPER_PRIOR_PRECISION),
                noise,
            )
        root = self.posterior.logit_root(self.posterior.project(images), sampling.prior_precision)
        spread = sampling.scale**0.5 / sampling.temperature
        return images.logits / sampling.temperature, root * spread, noise


@lru_cache(maxsize=16)
def _noise(classes: int, samples: int, seed: int, device: torch.device) -> Tensor:
    if classes * samples > MAX_DRAWS:
        raise UnprocessableError(
            f"With {classes:,} classes, samples can be at most {MAX_DRAWS // classes:,}.",
            "invalid_option",
        )
    return standard_noise(classes, samples, seed).to(device)
