"""The covariance of the last layer's weights, and what it implies for the logits.

Logit m is wₘ·φ, so its Jacobian is φ in block m and zero elsewhere: no Jacobian is ever built.
A curvature H is kept as its eigendecomposition V diag(h) Vᵀ. The covariance (H + αI)⁻¹ is then
V diag(1 / (h + α)) Vᵀ for any prior precision α, and H itself can be rebuilt to add more images.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


def with_bias(features: Tensor) -> Tensor:
    """φ of eq. 16b: the features with a 1 appended."""
    return torch.nn.functional.pad(features, (0, 1), value=1.0)


@dataclass(frozen=True)
class BlockCovariance:
    """Eq. 17. It leaves out the terms between classes, so the logits are independent."""

    eigenvalues: Tensor  # [M, D]
    eigenvectors: Tensor  # [D, M, D]: feature, class, eigenvector

    @staticmethod
    def curvature(features: Tensor, probabilities: Tensor) -> Tensor:
        """Σ pₘ(1 − pₘ) φφᵀ for each class: [M, D, D]. It adds up over batches."""
        weights = probabilities * (1 - probabilities)
        return (weights.T[:, None, :] * features.T) @ features

    @classmethod
    def from_curvature(cls, curvature: Tensor) -> Self:
        values, vectors = torch.linalg.eigh(curvature)
        return cls(values.clamp(min=0), vectors.transpose(0, 1).contiguous())

    def project(self, features: Tensor) -> Tensor:
        """The part of eq. 12 that does not depend on the prior: [B, M, D]."""
        return (features @ self.eigenvectors.flatten(1)).view(-1, *self.eigenvalues.shape)

    def logit_root(self, projected: Tensor, prior_precision: float | Tensor) -> Tensor:
        """Eq. 12, as the logits' standard deviations: [B, M]."""
        return (projected.square() / (self.eigenvalues + prior_precision)).sum(2).sqrt()
