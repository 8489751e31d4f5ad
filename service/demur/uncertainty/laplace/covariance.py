"""The covariance of the last layer's weights, in three forms, and what it implies for the logits.

Logit m is wₘ·φ, so its Jacobian is φ in block m and zero elsewhere: no Jacobian is ever built.
Each form has `statistics` that add up over images and can be had back, so that more can be added
later. It keeps the curvature H as V diag(h) Vᵀ, which gives the covariance (H + αI)⁻¹ as
V diag(1 / (h + α)) Vᵀ for any prior precision α.

`project` does the part of eq. 12 that does not depend on α, and `logit_covariance` the rest: it
gives variances [B, M] where the logits are independent, and otherwise matrices [B, M, M].
Throughout, `features` are φ, [B, D], and `probabilities` are p, [B, M].
"""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

CovarianceForm = Literal["blocks", "kronecker", "full"]
Statistics = tuple[Tensor, ...]

_KRONECKER_RANK = 256
_BLOCKS_AT_ONCE = 16


def with_bias(features: Tensor) -> Tensor:
    """Return φ of eq. 16b: the features with a 1 appended."""
    return torch.nn.functional.pad(features, (0, 1), value=1.0)


def eigendecomposition(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, ascending, and the eigenvectors of a positive semi-definite matrix.

    An eigenvalue that rounding has made negative becomes zero, as a variance cannot be negative.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    return eigenvalues.clamp(min=0), eigenvectors


@dataclass(frozen=True)
class BlockCovariance:
    """The form of eq. 17: H is Σ pₘ(1 − pₘ) φφᵀ for each class, with no terms between classes."""

    eigenvalues: Tensor  # [M, D]
    eigenvectors: Tensor  # [D, M, D]: feature, class, eigenvector

    @staticmethod
    def statistics(features: Tensor, probabilities: Tensor) -> Statistics:
        """Return the blocks of H for these images, [M, D, D]."""
        weights = probabilities * (1 - probabilities)
        weights_by_class = weights.T.contiguous()[..., None]  # [M, B, 1]
        # A few classes at a time, since each takes a weighted copy of the features.
        parts = torch.split(weights_by_class, _BLOCKS_AT_ONCE)
        blocks = [(part * features).mT @ features for part in parts]
        return (torch.cat(blocks),)

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> Self:
        """Build the covariance from the sum of all images' statistics."""
        (blocks,) = statistics
        eigenvalues, eigenvectors = eigendecomposition(blocks)
        return cls(eigenvalues, eigenvectors.transpose(0, 1).contiguous())

    def statistics_so_far(self) -> Statistics:
        """Return the statistics that this was built from."""
        eigenvectors = self.eigenvectors.transpose(0, 1)
        scaled = eigenvectors * self.eigenvalues[:, None]
        return (scaled @ eigenvectors.mT,)

    def project(self, features: Tensor) -> Tensor:
        """Return the squares of the features along each class's eigenvectors, [B, M, D]."""
        projected = features @ self.eigenvectors.flatten(1)
        return projected.square().view(-1, *self.eigenvalues.shape)

    def logit_covariance(self, projected: Tensor, prior_precision: float | Tensor) -> Tensor:
        """Return the logits' variances, [B, M]."""
        precisions = self.eigenvalues + prior_precision
        return (projected / precisions).sum(2)


@dataclass(frozen=True)
class KroneckerCovariance:
    """Eq. 17 for a large head: H is diag(b) ⊗ A, with b the mean of p(1 − p) and A = Σ φφᵀ.

    Beyond the leading R eigenvalues of A, their mean stands for each.
    """

    moments: Tensor  # [D, D]: A. Its last element counts the images.
    class_weights: Tensor  # [M]: b
    eigenvalues: Tensor  # [R + 1]: that mean, and then the leading ones
    eigenvectors: Tensor  # [D, R]

    @staticmethod
    def statistics(features: Tensor, probabilities: Tensor) -> Statistics:
        """Return A and the sum of p(1 − p) for these images."""
        moments = features.T @ features
        summed_weights = (probabilities * (1 - probabilities)).sum(0)
        return moments, summed_weights

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> Self:
        """Build the covariance from the sum of all images' statistics."""
        moments, summed_weights = statistics
        images = moments[-1, -1]
        eigenvalues, eigenvectors = eigendecomposition(moments)
        first_leading = max(1, len(eigenvalues) - _KRONECKER_RANK)
        mean_of_rest = eigenvalues[:first_leading].mean()
        return cls(
            moments=moments,
            class_weights=summed_weights / images,
            eigenvalues=torch.cat([mean_of_rest[None], eigenvalues[first_leading:]]),
            eigenvectors=eigenvectors[:, first_leading:].contiguous(),
        )

    def statistics_so_far(self) -> Statistics:
        """Return the statistics that this was built from."""
        images = self.moments[-1, -1]
        return self.moments, self.class_weights * images

    def project(self, features: Tensor) -> Tensor:
        """Return the features' squared lengths off and along the eigenvectors, [B, R + 1]."""
        leading = (features @ self.eigenvectors).square()
        rest = features.square().sum(1) - leading.sum(1)
        return torch.column_stack([rest.relu(), leading])

    def logit_covariance(self, projected: Tensor, prior_precision: float | Tensor) -> Tensor:
        """Return the logits' variances, [B, M]."""
        curvature = torch.outer(self.eigenvalues, self.class_weights)
        precisions = curvature + prior_precision
        return projected @ precisions.reciprocal()


@dataclass(frozen=True)
class FullCovariance:
    """The exact form: H is the Gauss-Newton matrix Σ (diag p − ppᵀ) ⊗ φφᵀ, coupling the classes."""

    eigenvalues: Tensor  # [M D]
    eigenvectors: Tensor  # [D, M, M D]: feature, class, eigenvector

    @staticmethod
    def statistics(features: Tensor, probabilities: Tensor) -> Statistics:
        """Return H for these images, [M, D, M, D]."""
        weighted = probabilities[:, :, None] * features[:, None, :]
        curvature = -torch.einsum("bmi,bnj->minj", weighted, weighted)  # −ppᵀ ⊗ φφᵀ
        diagonal_blocks = curvature.diagonal(dim1=0, dim2=2)
        diagonal_blocks.add_(torch.einsum("bmi,bj->ijm", weighted, features))  # diag p ⊗ φφᵀ
        return (curvature,)

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> Self:
        """Build the covariance from the sum of all images' statistics."""
        (curvature,) = statistics
        classes, width = curvature.shape[:2]
        eigenvalues, eigenvectors = eigendecomposition(curvature.reshape(classes * width, -1))
        by_class = eigenvectors.reshape(classes, width, -1)
        return cls(eigenvalues, by_class.transpose(0, 1).contiguous())

    def statistics_so_far(self) -> Statistics:
        """Return the statistics that this was built from."""
        scaled = self.eigenvectors * self.eigenvalues
        return (torch.einsum("imk,jnk->minj", scaled, self.eigenvectors),)

    def project(self, features: Tensor) -> Tensor:
        """Return each logit's gradient along each eigenvector, [B, M, M D]."""
        projected = features @ self.eigenvectors.flatten(1)
        projected = projected.view(-1, *self.eigenvectors.shape[1:])
        # Only the prior holds back a shift of all logits together. That direction has a huge
        # variance and changes no decision, so it is removed.
        return projected - projected.mean(1, keepdim=True)

    def logit_covariance(self, projected: Tensor, prior_precision: float | Tensor) -> Tensor:
        """Return the logits' covariance matrices, [B, M, M]."""
        precisions = self.eigenvalues + prior_precision
        return (projected / precisions) @ projected.mT


Covariance = BlockCovariance | KroneckerCovariance | FullCovariance
COVARIANCES: dict[CovarianceForm, type[Covariance]] = {
    "blocks": BlockCovariance,
    "kronecker": KroneckerCovariance,
    "full": FullCovariance,
}


def form_of(covariance: Covariance) -> CovarianceForm:
    """Return the name of a covariance's form."""
    return next(form for form, kind in COVARIANCES.items() if isinstance(covariance, kind))
