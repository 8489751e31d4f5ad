"""The few directions that tiny images span, and a Gaussian over them.

A small network answers in microseconds, so its score must be cheap too: cosines are taken in R
directions and not in W. The same coordinates give a Mahalanobis distance, which finds a change of
texture that the nearest neighbours overlook. Photos gain from neither, and have a rank of 0.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

_VARIANCE_FLOOR = 1e-3
"""Over the mean variance. Without it, a direction that nothing moves along would decide all."""


@dataclass(frozen=True)
class Subspace:
    """A basis of R directions. Off them, the Gaussian has one variance for every direction."""

    basis: Tensor  # [W, R]
    whitening: Tensor  # [R, R]
    whitened_mean: Tensor  # [R]
    residual_precision: Tensor  # []

    @classmethod
    def fit(cls, stored: Tensor, familiar: int, rank: int) -> Self:
        """Fit the basis to unit vectors, and the Gaussian to the first `familiar` of them."""
        width = stored.shape[1]
        if rank == 0:
            empty = stored.new_zeros(0, 0)
            return cls(stored.new_zeros(width, 0), empty, stored.new_zeros(0), stored.new_zeros(()))
        _, basis = leading_directions(stored, rank)
        coordinates = stored[:familiar] @ basis
        mean = coordinates.mean(0)
        covariance = (coordinates - mean).T @ (coordinates - mean) / familiar

        residual = (1 - coordinates.square().sum(1)).clamp(min=0).mean() / max(1, width - rank)
        floor = residual + _VARIANCE_FLOOR * covariance.diagonal().mean() + 1e-7
        covariance.diagonal().add_(floor)
        whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T.contiguous()
        return cls(basis.contiguous(), whitening, mean @ whitening, 1 / floor)

    @property
    def rank(self) -> int:
        """R."""
        return self.basis.shape[1]

    def coordinates(self, units: Tensor) -> Tensor:
        """Return unit vectors in the basis. What lies off it is lost, which shortens them."""
        return units @ self.basis if self.rank > 0 else units

    def unit_coordinates(self, units: Tensor) -> Tensor:
        """Return those at unit length again."""
        return normalize(self.coordinates(units))

    def log_distance(self, coordinates: Tensor) -> Tensor:
        """Return the logs of the squared Mahalanobis distances, or zeros without a basis."""
        if self.rank == 0:
            return coordinates.new_zeros(len(coordinates))
        whitened = torch.addmm(self.whitened_mean, coordinates, self.whitening, beta=-1)
        residual = (1 - coordinates.square().sum(1)).clamp(min=1e-9)
        return whitened.square().sum(1).addcmul(residual, self.residual_precision).log()


def leading_directions(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return a matrix's largest singular values and their right vectors, the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _, values, vectors = torch.svd_lowrank(rows, count, niter=1)
    return values, vectors
