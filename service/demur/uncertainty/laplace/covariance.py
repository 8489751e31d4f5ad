"""The covariance of the last layer's weights, in three forms, and what it implies for the logits.

Logit m is wₘ·φ, so its Jacobian is φ in block m and zero elsewhere: no Jacobian is ever built.
Each form has `statistics` that add up over images and can be had back, so that more can be added
later. It keeps the curvature H as V diag(h) Vᵀ, which gives the covariance (H + αI)⁻¹ as
V diag(1 / (h + α)) Vᵀ for any prior precision α.

`project` does the part of eq. 12 that does not depend on α, and `logit_covariance` the rest: it
gives variances [B, M] where the logits are independent, and otherwise matrices [B, M, M].
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

Statistics = tuple[Tensor, ...]

_KRONECKER_RANK = 256
_BLOCKS_AT_ONCE = 16


def with_bias(features: Tensor) -> Tensor:
    """φ of eq. 16b: the features with a 1 appended."""
    return torch.nn.functional.pad(features, (0, 1), value=1.0)


def eigendecomposition(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Of a positive semi-definite matrix, whose rounding must not make a variance negative."""
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp(min=0), vectors


@dataclass(frozen=True)
class BlockCovariance:
    """Eq. 17: H is Σ pₘ(1 − pₘ) φφᵀ for each class, with no terms between classes."""

    eigenvalues: Tensor  # [M, D]
    eigenvectors: Tensor  # [D, M, D]: feature, class, eigenvector

    @staticmethod
    def statistics(features: Tensor, probabilities: Tensor) -> Statistics:
        weights = (probabilities * (1 - probabilities)).T.contiguous()[..., None]
        parts = torch.split(weights, _BLOCKS_AT_ONCE)
        return (torch.cat([(part * features).mT @ features for part in parts]),)

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> Self:
        values, vectors = eigendecomposition(*statistics)
        return cls(values, vectors.transpose(0, 1).contiguous())

    def statistics_so_far(self) -> Statistics:
        vectors = self.eigenvectors.transpose(0, 1)
        return (vectors * self.eigenvalues[:, None] @ vectors.mT,)

    def project(self, features: Tensor) -> Tensor:
        projected = features @ self.eigenvectors.flatten(1)
        return projected.square().view(-1, *self.eigenvalues.shape)

    def logit_covariance(self, projected: Tensor, prior_precision: float | Tensor) -> Tensor:
        return (projected / (self.eigenvalues + prior_precision)).sum(2)


@dataclass(frozen=True)
class KroneckerCovariance:
    """Eq. 17 for a large head: H is diag(b) ⊗ A, with b the mean of p(1 − p) and A = Σ φφᵀ.

    Beyond the leading R eigenvalues of A, their mean stands for each.
    """

    moments: Tensor  # [D, D]: A. Its last element counts the images.
    class_weights: Tensor  # [M]: b
    eigenvalues: Tensor  # [R + 1]
    eigenvectors: Tensor  # [D, R]

    @staticmethod
    def statistics(features: Tensor, probabilities: Tensor) -> Statistics:
        return features.T @ features, (probabilities * (1 - probabilities)).sum(0)

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> Self:
        moments, weights = statistics
        values, vectors = eigendecomposition(moments)
        rest = max(1, len(values) - _KRONECKER_RANK)
        values = torch.cat([values[:rest].mean()[None], values[rest:]])
        return cls(moments, weights / moments[-1, -1], values, vectors[:, rest:].contiguous())

    def statistics_so_far(self) -> Statistics:
        return self.moments, self.class_weights * self.moments[-1, -1]

    def project(self, features: Tensor) -> Tensor:
        leading = (features @ self.eigenvectors).square()
        return torch.column_stack([(features.square().sum(1) - leading.sum(1)).relu(), leading])

    def logit_covariance(self, projected: Tensor, prior_precision: float | Tensor) -> Tensor:
        curvature = torch.outer(self.eigenvalues, self.class_weights)
        return projected @ (curvature + prior_precision).reciprocal()


@dataclass(frozen=True)
class FullCovariance:
    """The exact Gauss-Newton matrix, Σ (diag p − ppᵀ) ⊗ φφᵀ, which couples the classes."""

    eigenvalues: Tensor  # [M D]
    eigenvectors: Tensor  # [D, M, M D]: feature, class, eigenvector

    @staticmethod
    def statistics(features: Tensor, probabilities: Tensor) -> Statistics:
        weighted = probabilities[:, :, None] * features[:, None, :]
        curvature = -torch.einsum("bmi,bnj->minj", weighted, weighted)
        curvature.diagonal(0, 0, 2).add_(torch.einsum("bmi,bj->ijm", weighted, features))
        return (curvature,)

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> Self:
        classes, width = statistics[0].shape[:2]
        values, vectors = eigendecomposition(statistics[0].reshape(classes * width, -1))
        return cls(values, vectors.reshape(classes, width, -1).transpose(0, 1).contiguous())

    def statistics_so_far(self) -> Statistics:
        vectors = self.eigenvectors
        return (torch.einsum("imk,jnk->minj", vectors * self.eigenvalues, vectors),)

    def project(self, features: Tensor) -> Tensor:
        """Only the prior holds back a shift of all logits together. That direction has a huge
        variance and changes no decision, so it is removed."""
        projected = (features @ self.eigenvectors.flatten(1)).view(-1, *self.eigenvectors.shape[1:])
        return projected - projected.mean(1, keepdim=True)

    def logit_covariance(self, projected: Tensor, prior_precision: float | Tensor) -> Tensor:
        return projected / (self.eigenvalues + prior_precision) @ projected.mT


Covariance = BlockCovariance | KroneckerCovariance | FullCovariance
COVARIANCES: dict[str, type[Covariance]] = {
    "blocks": BlockCovariance,
    "kronecker": KroneckerCovariance,
    "full": FullCovariance,
}
