"""One Gaussian over the thumbnails of tiny images.

A small network can be blind to a change of texture, or to ink where its own images have none. The
pixels are not. Photos vary too much for this to tell anything, and have P = 0.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_VARIANCE_FLOOR = 0.02
"""Over the mean variance. Without it, a pixel that never changes would decide everything."""


@dataclass(frozen=True)
class PixelGaussian:
    """A Gaussian over the first P values of an embedding, which are the thumbnail's."""

    whitening: Tensor  # [P, P]
    whitened_mean: Tensor  # [P]

    @classmethod
    def fit(cls, units: Tensor, pixels: int) -> Self:
        """Fit it to familiar images' embeddings, of which `pixels` values are the thumbnail's."""
        if pixels == 0:
            return cls(units.new_zeros(0, 0), units.new_zeros(0))
        cells = _stretched(units[:, :pixels])
        mean = cells.mean(0)
        covariance = (cells - mean).T @ (cells - mean) / len(cells)
        covariance.diagonal().add_(_VARIANCE_FLOOR * covariance.diagonal().mean() + 1e-6)
        whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T.contiguous()
        whitening = whitening.half().float()  # It is then stored in half of the space.
        return cls(whitening, mean @ whitening)

    @property
    def pixels(self) -> int:
        """P."""
        return len(self.whitened_mean)

    def log_distance(self, units: Tensor) -> Tensor:
        """Return the logs of the squared Mahalanobis distances, or zeros if there are no pixels."""
        if self.pixels == 0:
            return units.new_zeros(len(units))
        cells = _stretched(units[:, : self.pixels])
        whitened = torch.addmm(self.whitened_mean, cells, self.whitening, beta=-1)
        return whitened.square().sum(1).clamp(min=1e-9).log()


def _stretched(cells: Tensor) -> Tensor:
    """Scale each thumbnail to the full range, which cancels its brightness."""
    return cells / cells.amax(1, keepdim=True).clamp(min=1e-6)
