"""Uncertainty over the last q layers (eq. 16), which are taken to be independent of each other.

The logits' Jacobian for the weights of an inner layer is G ⊗ h, where h [I] is the layer's input
with a 1 appended and G [M, H] is the Jacobian for its output. Eq. 17 is then factored as B ⊗ A,
with A = Σ hhᵀ and B the mean of Gᵀ diag(p(1 − p)) G.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from demur.uncertainty.activations import Activations
from demur.uncertainty.laplace.covariance import (
    COVARIANCES,
    Covariance,
    Statistics,
    eigendecomposition,
    with_bias,
)


@dataclass(frozen=True)
class InnerCovariance:
    input_values: Tensor  # [I]
    input_vectors: Tensor  # [I, I]
    output_values: Tensor  # [H]
    output_vectors: Tensor  # [H, H]

    @staticmethod
    def statistics(inputs: Tensor, jacobian: Tensor, probabilities: Tensor) -> Statistics:
        rows = (jacobian * (probabilities * (1 - probabilities)).sqrt()[..., None]).flatten(0, 1)
        return inputs.T @ inputs, rows.T @ rows

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> Self:
        moments, outputs = statistics
        return cls(*eigendecomposition(moments), *eigendecomposition(outputs / moments[-1, -1]))

    def statistics_so_far(self) -> Statistics:
        moments = self.input_vectors * self.input_values @ self.input_vectors.T
        outputs = self.output_vectors * self.output_values @ self.output_vectors.T
        return moments, outputs * moments[-1, -1]

    def project(self, inputs: Tensor, jacobian: Tensor) -> tuple[Tensor, Tensor]:
        return (inputs @ self.input_vectors).square(), jacobian @ self.output_vectors

    def logit_covariance(
        self, projected: tuple[Tensor, Tensor], prior_precision: float | Tensor
    ) -> Tensor:
        inputs, jacobian = projected
        curvature = torch.outer(self.input_values, self.output_values)
        variances = inputs @ (curvature + prior_precision).reciprocal()
        return jacobian * variances[:, None] @ jacobian.mT


Projected = tuple[Tensor, list[tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class Posterior:
    weights: list[Tensor]
    """From the last layer back, each with its bias as a last column."""
    last: Covariance
    inner: list[InnerCovariance]

    def project(self, images: Activations) -> Projected:
        """The part of eq. 12 that does not depend on the prior."""
        layers = zip(self.inner, _inputs_and_jacobians(images, self.weights), strict=True)
        inner = [covariance.project(*layer) for covariance, layer in layers]
        return self.last.project(with_bias(images.features)), inner

    def logit_root(self, projected: Projected, prior_precision: float | Tensor) -> Tensor:
        """Eq. 12, as a root of the logits' covariance.

        Correlated logits are given less their mean, which no decision depends on.
        """
        covariance = self.last.logit_covariance(projected[0], prior_precision)
        if covariance.dim() == 2:
            if not self.inner:
                return covariance.sqrt()
            covariance = covariance.diag_embed()
        for layer, part in zip(self.inner, projected[1], strict=True):
            covariance = covariance + layer.logit_covariance(part, prior_precision)
        # Cholesky needs full rank: lend the common shift some variance, and then remove it.
        lent = covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
        rounding = 100 * torch.finfo(covariance.dtype).eps * torch.eye(covariance.shape[1]).to(lent)
        root: Tensor = torch.linalg.cholesky_ex(covariance.double() + lent + lent * rounding).L
        return (root - root.mean(1, keepdim=True)).to(covariance.dtype)


def statistics(images: Activations, weights: list[Tensor], forms: list[str]) -> list[Statistics]:
    """In float64: those of each form of the last layer, and then of each inner layer."""
    weights = [matrix.double() for matrix in weights]
    features = with_bias(images.features.double())
    probabilities = (features @ weights[0].T).softmax(1)
    precise = images._replace(inner=[tensor.double() for tensor in images.inner])
    return [COVARIANCES[form].statistics(features, probabilities) for form in forms] + [
        InnerCovariance.statistics(inputs, jacobian, probabilities)
        for inputs, jacobian in _inputs_and_jacobians(precise, weights)
    ]


def _inputs_and_jacobians(
    images: Activations, weights: list[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    jacobian = None
    for above, inputs, slopes in zip(weights, images.inner[::2], images.inner[1::2], strict=False):
        jacobian = above[:, :-1] if jacobian is None else jacobian @ above[:, :-1]
        jacobian = jacobian * slopes[:, None]
        yield with_bias(inputs), jacobian
