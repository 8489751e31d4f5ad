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


@dataclass(frozen=True)
class FullCovariance:
    """The exact Gauss-Newton matrix, Σ (diag p − ppᵀ) ⊗ φφᵀ, which couples the classes."""

    eigenvalues: Tensor  # [M D]
    eigenvectors: Tensor  # [D, M, M D]: feature, class, eigenvector

    @staticmethod
    def curvature(features: Tensor, probabilities: Tensor) -> Tensor:
        """[M, D, M, D]. It adds up over batches."""
        weighted = probabilities[:, :, None] * features[:, None, :]
        curvature = -torch.einsum("bmi,bnj->minj", weighted, weighted)
        curvature.diagonal(0, 0, 2).add_(torch.einsum("bmi,bj->ijm", weighted, features))
        return curvature

    @classmethod
    def from_curvature(cls, curvature: Tensor) -> Self:
        classes, width = curvature.shape[:2]
        values, vectors = torch.linalg.eigh(curvature.reshape(classes * width, -1))
        vectors = vectors.reshape(classes, width, -1).transpose(0, 1)
        return cls(values.clamp(min=0), vectors.contiguous())

    def project(self, features: Tensor) -> Tensor:
        """The part of eq. 12 that does not depend on the prior: [B, M, M D].

        Only the prior holds back a shift of all logits together. That direction has a huge
        variance and changes no decision, so it is removed.
        """
        projected = (features @ self.eigenvectors.flatten(1)).view(-1, *self.eigenvectors.shape[1:])
        return projected - projected.mean(1, keepdim=True)

    def logit_root(self, projected: Tensor, prior_precision: float | Tensor) -> Tensor:
        """Eq. 12, as a root of the covariance of the logits less their mean: [B, M, M]."""
        covariance = (projected / (self.eigenvalues + prior_precision) @ projected.mT).double()
        # Cholesky needs full rank: lend the removed direction some variance, then take it back.
        lent = covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
        root: Tensor = torch.linalg.cholesky_ex(covariance + lent).L
        return (root - root.mean(1, keepdim=True)).to(projected.dtype)


Covariance = BlockCovariance | FullCovariance
