"""Uncertainty over the last q layers (eq. 16), which are taken to be independent of each other.

The logits' Jacobian for the weights of an inner layer is G ⊗ h, where h [I] is the layer's input
with a 1 appended and G [M, H] is the Jacobian for its output. Eq. 17 is then factored as B ⊗ A,
with A = Σ hhᵀ and B the mean of Gᵀ diag(p(1 − p)) G.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from demur.uncertainty.laplace.covariance import (
    BlockCovariance,
    Covariance,
    Statistics,
    eigendecomposition,
    with_bias,
)


class InnerActivation(NamedTuple):
    """What an uncertain layer before the last does for B images."""

    inputs: Tensor
    """[B, I − 1]"""
    slopes: Tensor
    """[B, H], of its activation function."""


class LayerInputs(Protocol):
    """What reaches the uncertain layers."""

    @property
    def features(self) -> Tensor: ...

    @property
    def inner(self) -> Sequence[InnerActivation]: ...


class InnerJacobian(NamedTuple):
    """The two factors of the logits' Jacobian for an inner layer's weights."""

    inputs: Tensor
    """h, [B, I]"""
    outputs: Tensor
    """G, [B, M, H]"""


@dataclass(frozen=True)
class InnerCovariance:
    """The eigendecompositions of A and B."""

    input_values: Tensor  # [I]
    input_vectors: Tensor  # [I, I]
    output_values: Tensor  # [H]
    output_vectors: Tensor  # [H, H]

    @staticmethod
    def statistics(jacobian: InnerJacobian, probabilities: Tensor) -> Statistics:
        """Return A and the sum that B is the mean of, for these images."""
        weights = (probabilities * (1 - probabilities)).sqrt()
        rows = (jacobian.outputs * weights[..., None]).flatten(0, 1)
        return jacobian.inputs.T @ jacobian.inputs, rows.T @ rows

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> Self:
        """Build the covariance from the sum of all images' statistics."""
        moments, summed_outputs = statistics
        images = moments[-1, -1]
        return cls(*eigendecomposition(moments), *eigendecomposition(summed_outputs / images))

    def statistics_so_far(self) -> Statistics:
        """Return the statistics that this was built from."""
        moments = (self.input_vectors * self.input_values) @ self.input_vectors.T
        mean_outputs = (self.output_vectors * self.output_values) @ self.output_vectors.T
        images = moments[-1, -1]
        return moments, mean_outputs * images

    def project(self, jacobian: InnerJacobian) -> InnerJacobian:
        """Return each factor along its eigenvectors, with the inputs' squared."""
        inputs = (jacobian.inputs @ self.input_vectors).square()
        return InnerJacobian(inputs, jacobian.outputs @ self.output_vectors)

    def logit_covariance(self, projected: InnerJacobian, prior_precision: float | Tensor) -> Tensor:
        """Return this layer's part of the logits' covariance, [B, M, M]."""
        curvature = torch.outer(self.input_values, self.output_values)
        variances = projected.inputs @ (curvature + prior_precision).reciprocal()
        return (projected.outputs * variances[:, None]) @ projected.outputs.mT


class Projected(NamedTuple):
    """The part of eq. 12 that does not depend on the prior."""

    last: Tensor
    inner: list[InnerJacobian]


@dataclass(frozen=True)
class Posterior:
    """A Gaussian over the weights of the last layers: N(weights, (H + αI)⁻¹), for any prior α."""

    weights: list[Tensor]
    """From the last layer back, each with its bias as a last column."""
    last: Covariance
    inner: list[InnerCovariance]
    published: BlockCovariance | None = None
    """The last layer's covariance by eq. 17, where `last` couples the classes instead."""

    def as_published(self) -> Self:
        """Return the posterior of the paper, which leaves out the terms between classes."""
        if self.published is None:
            return self
        return replace(self, last=self.published, published=None)

    def logits(self, features: Tensor) -> Tensor:
        """Return the mean of the logits, [B, M]."""
        return linear(features, self.weights[0])

    def project(self, images: LayerInputs) -> Projected:
        """Do the part of eq. 12 that does not depend on the prior."""
        jacobians = inner_jacobians(images.inner, self.weights)
        inner = [
            covariance.project(jacobian)
            for covariance, jacobian in zip(self.inner, jacobians, strict=True)
        ]
        return Projected(self.last.project(with_bias(images.features)), inner)

    def logit_root(self, projected: Projected, prior_precision: float | Tensor) -> Tensor:
        """Finish eq. 12, and return a root of the logits' covariance.

        Correlated logits are given less their mean, which no decision depends on.
        """
        covariance = self.last.logit_covariance(projected.last, prior_precision)
        independent = covariance.dim() == 2
        if independent and not self.inner:
            return covariance.sqrt()
        if independent:
            covariance = covariance.diag_embed()
        for layer, jacobian in zip(self.inner, projected.inner, strict=True):
            covariance = covariance + layer.logit_covariance(jacobian, prior_precision)
        return _centred_root(covariance)


def linear(features: Tensor, weights: Tensor) -> Tensor:
    """Apply a layer whose bias is the last column of its weights."""
    return torch.addmm(weights[:, -1], features, weights[:, :-1].T)


def inner_jacobians(
    layers: Sequence[InnerActivation], weights: list[Tensor]
) -> Iterator[InnerJacobian]:
    """Yield each inner layer's Jacobian by the chain rule, from the last layer back."""
    outputs = None
    for layer, weights_above in zip(layers, weights, strict=False):
        step = weights_above[:, :-1]
        outputs = step if outputs is None else outputs @ step
        outputs = outputs * layer.slopes[:, None]
        yield InnerJacobian(with_bias(layer.inputs), outputs)


def _centred_root(covariance: Tensor) -> Tensor:
    # Cholesky needs full rank: lend the common shift some variance, and then remove it.
    lent = covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
    identity = torch.eye(covariance.shape[1]).to(lent)
    rounding = 100 * torch.finfo(covariance.dtype).eps * identity
    root: Tensor = torch.linalg.cholesky_ex(covariance.double() + lent + lent * rounding).L
    return (root - root.mean(1, keepdim=True)).to(covariance.dtype)
