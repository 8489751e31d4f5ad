"""The score that bundles of format 1 hold. It is served as it was fitted, and never fitted now.

It adds up 2T + 2 standardised signals: at each of T taps, the Mahalanobis distance to the nearest
class, and that over the distance to the average class; the cosine to the nearest stored features;
and the logits' energy. A distance far out in any one tap counts whatever the others say.

The taps lie side by side in one vector of W values, each centred and divided by its spread. At a
tap the C classes share the precision I − AAᵀ, where A holds R eigenvectors of their covariance. So

    d² = |x|² − |Aᵀx|² − 2 xᵀ(I − AAᵀ)μ + μᵀ(I − AAᵀ)μ,

and one product a tap gives the two middle terms.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from demur.uncertainty.laplace.posterior import linear
from demur.uncertainty.ood.blanks import with_blanks
from demur.uncertainty.ood.embedding import Activations

_RANK = 128
_NEIGHBOURS = 5
_MIN_SQUARED_DISTANCE = 1e-3


@dataclass(frozen=True)
class ClassGaussians:
    """A Gaussian for each class at each tap."""

    widths: Tensor  # [T]
    centre: Tensor  # [W]
    spread: Tensor  # [W]
    projection: Tensor  # [W, R + C]: A beside −2 (I − AAᵀ)μ
    offsets: Tensor  # [T, 1, C]: μᵀ(I − AAᵀ)μ

    def squared_distances(self, values: Tensor) -> Tensor:
        """Return d² from each of `values` [B, W] to each class at each tap, [T, B, C]."""
        standardised = (values - self.centre) / self.spread
        taps = standardised.split_with_sizes(self._tap_widths, 1)
        products = torch.stack(list(map(torch.mm, taps, self._tap_projections)))

        squared_lengths = self._tap_membership @ standardised.square().T  # |x|²
        along_eigenvectors = products[..., :_RANK].square().sum(2)  # |Aᵀx|²
        cross_terms = products[..., _RANK:]  # −2 xᵀ(I − AAᵀ)μ
        from_centre = squared_lengths - along_eigenvectors
        squared_distances = from_centre[..., None] + cross_terms + self.offsets
        return squared_distances.clamp(min=_MIN_SQUARED_DISTANCE)

    @cached_property
    def _tap_widths(self) -> list[int]:
        return [int(width) for width in self.widths.tolist()]

    @cached_property
    def _tap_projections(self) -> tuple[Tensor, ...]:
        return tuple(torch.split(self.projection, self._tap_widths))

    @cached_property
    def _tap_membership(self) -> Tensor:
        """A matrix [T, W] that is 1 where a value belongs to a tap, and 0 elsewhere."""
        return one_hot(torch.repeat_interleave(self.widths)).T.contiguous().to(self.centre)


@dataclass(frozen=True)
class GaussianScore:
    """The weighted sum of the signals."""

    gaussians: ClassGaussians
    stored: Tensor  # [D − 1, N]: unit feature vectors
    energy_head: Tensor  # [M, D]
    least_contrast: Tensor  # []
    mean: Tensor  # [2T + 2]
    std: Tensor  # [2T + 2]
    weights: Tensor  # [2T + 2]
    far_out: Tensor  # [T]

    def __call__(self, images: Activations) -> Tensor:
        """Return each image's score, [B]. Larger is stranger."""
        standardised = (self._signals(images).T - self.mean) / self.std
        excess = (standardised[:, : len(self.far_out)] - self.far_out).relu()
        scores = (standardised @ self.weights).add(excess.square().sum(1), alpha=2)
        return with_blanks(scores, images.thumbnail, self.least_contrast)

    def _signals(self, images: Activations) -> Tensor:
        distances = self.gaussians.squared_distances(_tap_values(images))
        nearest = distances.amin(2)
        by_tap = torch.cat([nearest, nearest / distances.mean(2)]).log()

        features = images.taps[:, -len(self.stored) :]
        products = features @ self.stored
        closest = products.topk(min(_NEIGHBOURS, products.shape[1]), sorted=False).values
        cosine = closest.mean(1) * (features.square().sum(1) + 1e-24).rsqrt()
        evidence = linear(features, self.energy_head).logsumexp(1)
        return torch.cat([by_tap, -torch.stack([cosine, evidence])])


def _tap_values(images: Activations) -> Tensor:
    # Stretching each thumbnail to the full range cancels brightness and black level.
    cells = images.thumbnail.flatten(1)
    cells = cells - cells.amin(1, keepdim=True)
    cells = cells / (cells.amax(1, keepdim=True) + 1e-3)
    # Activations are skewed; their signed square roots are nearer to Gaussian.
    values = torch.cat([cells, images.taps], 1)
    return torch.cat([cells, values * (values.abs() + 1e-4).rsqrt()], 1)
