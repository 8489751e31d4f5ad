"""The classification head: features in, a PMF and a verdict out."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.bundle import Arrays
from demur.errors import UnprocessableError
from demur.manifest import PAPER_THRESHOLD, Manifest
from demur.schema import Options
from demur.uncertainty.covariance import BlockCovariance, with_bias
from demur.uncertainty.predictive import mean_softmax, standard_noise, vote_shares

PAPER_PRIOR_PRECISION = 1.0
MAX_DRAWS = 10_000_000
"""The most classes × samples that one image may ask for."""


@dataclass(frozen=True)
class Verdicts:
    """A row for each image."""

    pmf: NDArray[np.float64]
    ambiguous: NDArray[np.bool_]


class Classifier:
    def __init__(self, manifest: Manifest, arrays: Arrays, device: torch.device) -> None:
        def tensor(name: str) -> Tensor:
            return torch.from_numpy(arrays[name]).to(device, torch.float32)

        self._manifest = manifest
        self._device = device
        self._weights = tensor("weights").T.contiguous()
        self._covariance = BlockCovariance(tensor("eigenvalues"), tensor("eigenvectors"))

    @torch.inference_mode()
    def judge(self, features: NDArray[np.float32], options: Options) -> Verdicts:
        sampling = self._manifest.sampling
        samples = options.samples or sampling.samples
        noise = _noise(len(self._manifest.labels), samples, sampling.seed, self._device)
        phi = with_bias(torch.from_numpy(features).to(self._device))
        mean, projected = phi @ self._weights, self._covariance.project(phi)
        if options.method == "votes":
            root = self._covariance.logit_root(projected, PAPER_PRIOR_PRECISION)
            shares, threshold = vote_shares(mean, root, noise), PAPER_THRESHOLD
        else:
            root = self._covariance.logit_root(projected, sampling.prior_precision)
            spread = sampling.scale**0.5 / sampling.temperature
            shares = mean_softmax(mean / sampling.temperature, root * spread, noise)
            threshold = self._manifest.thresholds.confidence
        pmf = shares.cpu().numpy().astype(np.float64)
        return Verdicts(pmf, pmf.max(1) < (threshold if options.gamma is None else options.gamma))


@lru_cache(maxsize=16)
def _noise(classes: int, samples: int, seed: int, device: torch.device) -> Tensor:
    if classes * samples > MAX_DRAWS:
        raise UnprocessableError(
            f"With {classes:,} classes, samples can be at most {MAX_DRAWS // classes:,}.",
            "invalid_option",
        )
    return standard_noise(classes, samples, seed).to(device)
