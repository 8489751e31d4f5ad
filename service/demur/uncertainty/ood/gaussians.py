"""Mahalanobis distances to each class, at each of T taps.

The taps lie side by side in one vector of W values, each centred and divided by its spread. At a
tap the C classes then share the precision I − AAᵀ, where A holds the R leading eigenvectors of
their covariance, and all other directions have variance 1. So

    d² = |x|² − |Aᵀx|² − 2 xᵀ(I − AAᵀ)μ + μᵀ(I − AAᵀ)μ,

and one product a tap gives the two middle terms.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

_RANK = 128
_VARIANCE_FLOOR = 0.03
"""The least variance that a value is taken to have, over its tap's mean variance."""
_MIN_SQUARED_DISTANCE = 1e-3


@dataclass(frozen=True)
class ClassGaussians:
    """A Gaussian for each class at each tap. At one tap, the classes share their covariance."""

    widths: Tensor  # [T]
    centre: Tensor  # [W]
    spread: Tensor  # [W]
    projection: Tensor  # [W, R + C]: A beside −2 (I − AAᵀ)μ
    offsets: Tensor  # [T, 1, C]: μᵀ(I − AAᵀ)μ

    @classmethod
    def fit(cls, values: Tensor, classes: Tensor, shifts: Tensor, widths: list[int]) -> Self:
        """Fit the Gaussians to some images.

        Args:
            values: [B, W], the images' taps side by side.
            classes: [B], each image's class, from 0 to C − 1.
            shifts: Rows of W values: moves that should not count as distance.
            widths: How many values each tap has.
        """
        values_by_tap = torch.split(values, widths, 1)
        shifts_by_tap = torch.split(shifts, widths, 1)
        taps = [
            _fit_tap(tap_values.double(), classes, tap_shifts.double())
            for tap_values, tap_shifts in zip(values_by_tap, shifts_by_tap, strict=True)
        ]
        return cls(
            widths=torch.tensor(widths),
            centre=torch.cat([tap.centre for tap in taps]).float(),
            spread=torch.cat([tap.spread for tap in taps]).float(),
            projection=torch.cat([tap.projection for tap in taps]).float(),
            offsets=torch.stack([tap.offsets for tap in taps]).unsqueeze(1).float(),
        )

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
        rows = [self.centre.new_ones(1, width) for width in self._tap_widths]
        membership: Tensor = torch.block_diag(*rows)  # type: ignore[no-untyped-call]
        return membership


class _Tap(NamedTuple):
    """One tap's part of `ClassGaussians`."""

    centre: Tensor
    spread: Tensor
    projection: Tensor
    offsets: Tensor


def _fit_tap(values: Tensor, classes: Tensor, shifts: Tensor) -> _Tap:
    images, width = values.shape
    centre = values.mean(0)
    counts = classes.bincount()
    class_sums = values.new_zeros(len(counts), width).index_add(0, classes, values)
    class_means = class_sums / counts[:, None]

    residuals = values - class_means[classes]
    within_classes = residuals.T @ residuals / images
    of_shifts = shifts.T @ shifts / len(shifts)
    spread, directions = _low_rank_precision(within_classes + of_shifts, images)

    means = (class_means - centre) / spread  # μ
    weighted_means = means - means @ directions @ directions.T  # (I − AAᵀ)μ
    # A narrow tap has fewer eigenvectors, and zeros give every tap's projection the same width.
    padded_directions = torch.nn.functional.pad(directions, (0, _RANK - directions.shape[1]))
    projection = torch.cat([padded_directions, -2 * weighted_means.T], 1)
    offsets = (weighted_means * means).sum(1)
    return _Tap(centre, spread, projection, offsets)


def _low_rank_precision(covariance: Tensor, images: int) -> tuple[Tensor, Tensor]:
    """Return the spread, and A such that values over their spread have the precision I − AAᵀ."""
    width = len(covariance)
    # Scaling each value first lets the few eigenvectors kept serve the quiet values too.
    variances = covariance.diag()
    scale = (variances + _VARIANCE_FLOOR * variances.mean() + 1e-12).sqrt()
    ascending_values, ascending_vectors = torch.linalg.eigh(covariance / scale / scale[:, None])
    eigenvalues = ascending_values.flip(-1)
    eigenvectors = ascending_vectors.flip(-1)

    # With fewer images than values, the small eigenvalues are far too small.
    shrinkage = min(1.0, 1e-3 + 0.3 * (width / images) ** 2)
    eigenvalues = eigenvalues + shrinkage * eigenvalues.mean() + 1e-6

    rank = min(_RANK, width - 1)
    residual_variance = eigenvalues[rank:].mean()
    discounts = (1 - residual_variance / eigenvalues[:rank]).clamp(min=0)
    directions = eigenvectors[:, :rank] * discounts.sqrt()
    spread = scale * residual_variance.sqrt()
    return spread, directions
