"""Mahalanobis distances to each class, at each of T taps.

The taps lie side by side in one vector of W values, each centred and divided by its spread. At a
tap the C classes then share the precision I − AAᵀ, where A holds the R leading eigenvectors of
their covariance, and all other directions have variance 1. So

    d² = |x|² − |Aᵀx|² − 2 xᵀ(I − AAᵀ)μ + μᵀ(I − AAᵀ)μ,

and one product a tap gives the two middle terms.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

_RANK = 128
_QUIETEST = 0.03
"""The least variance that a value is taken to have, over its tap's mean variance."""


@dataclass(frozen=True)
class ClassGaussians:
    widths: Tensor  # [T]
    centre: Tensor  # [W]
    spread: Tensor  # [W]
    projection: Tensor  # [W, R + C]: A beside −2 (I − AAᵀ)μ
    offsets: Tensor  # [T, 1, C]

    @classmethod
    def fit(cls, values: Tensor, classes: Tensor, shifts: Tensor, widths: list[int]) -> Self:
        """`classes` run from 0 to C − 1. `shifts` are moves that should not count as distance."""
        taps = zip(torch.split(values, widths, 1), torch.split(shifts, widths, 1), strict=True)
        fits = [_fit_tap(tap.double(), classes, shift.double()) for tap, shift in taps]
        centre, spread, projection, offsets = (
            torch.cat(x).float() for x in zip(*fits, strict=True)
        )
        return cls(torch.tensor(widths), centre, spread, projection, offsets)

    def squared_distances(self, values: Tensor) -> Tensor:
        """[T, B, C]"""
        x = (values - self.centre) / self.spread
        taps = x.split_with_sizes(self._sizes, 1)
        products = torch.stack(list(map(torch.mm, taps, self._projections)))
        own = self._membership @ x.square().T - products[..., :_RANK].square().sum(2)
        return (own[..., None] + products[..., _RANK:] + self.offsets).clamp(min=1e-3)

    @cached_property
    def _sizes(self) -> list[int]:
        return list(map(int, self.widths.tolist()))

    @cached_property
    def _projections(self) -> tuple[Tensor, ...]:
        return tuple(torch.split(self.projection, self._sizes))

    @cached_property
    def _membership(self) -> Tensor:
        """[T, W]: which tap each value belongs to."""
        return torch.block_diag(*(self.centre.new_ones(1, size) for size in self._sizes))  # type: ignore[no-any-return,no-untyped-call]


def _fit_tap(values: Tensor, classes: Tensor, shifts: Tensor) -> tuple[Tensor, ...]:
    images, width = values.shape
    centre, counts = values.mean(0), classes.bincount()
    means = values.new_zeros(len(counts), width).index_add(0, classes, values) / counts[:, None]
    residuals = values - means[classes]
    covariance = residuals.T @ residuals / images + shifts.T @ shifts / len(shifts)
    # Scaling each value first lets the few eigenvectors kept serve the quiet values too.
    scale = (covariance.diag() + _QUIETEST * covariance.diag().mean() + 1e-12).sqrt()
    covariance = covariance / scale / scale[:, None]
    variances, vectors = (part.flip(-1) for part in torch.linalg.eigh(covariance))
    # With fewer images than values, the small eigenvalues are far too small.
    shrinkage = min(1.0, 1e-3 + 0.3 * (width / images) ** 2)
    variances = variances + shrinkage * variances.mean() + 1e-6
    rank = min(_RANK, width - 1)
    floor = variances[rank:].mean()
    leading = vectors[:, :rank] * (1 - floor / variances[:rank]).clamp(min=0).sqrt()
    spread = scale * floor.sqrt()
    means = (means - centre) / spread
    pulled = means - means @ leading @ leading.T
    projection = torch.cat([torch.nn.functional.pad(leading, (0, _RANK - rank)), -2 * pulled.T], 1)
    return centre, spread, projection, (pulled * means).sum(1)[None, None]
