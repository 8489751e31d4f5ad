"""Add up the curvature of the loss over images (eq. 17), and make a posterior of it."""

from typing import Self

from torch import Tensor

from demur.uncertainty.laplace.covariance import (
    COVARIANCES,
    BlockCovariance,
    CovarianceForm,
    Statistics,
    with_bias,
)
from demur.uncertainty.laplace.posterior import (
    InnerActivation,
    InnerCovariance,
    LayerInputs,
    Posterior,
    inner_jacobians,
)


class Curvature:
    """The running sums behind every covariance of a posterior, in float64. It needs no labels.

    Args:
        weights: Of the uncertain layers, from the last back.
        form: That of the last layer's covariance.
    """

    def __init__(self, weights: list[Tensor], form: CovarianceForm) -> None:
        self._weights = weights
        self._form = form
        self._last: Statistics = ()
        self._published: Statistics = ()
        self._inner: list[Statistics] = [() for _ in weights[1:]]

    @classmethod
    def behind(cls, posterior: Posterior, form: CovarianceForm) -> Self:
        """Return the sums that a posterior was made of, so that more images can be added."""
        curvature = cls(posterior.weights, form)
        curvature._last = posterior.last.statistics_so_far()
        if posterior.published is not None:
            curvature._published = posterior.published.statistics_so_far()
        curvature._inner = [layer.statistics_so_far() for layer in posterior.inner]
        return curvature

    def add(self, images: LayerInputs) -> None:
        """Add some images' part."""
        weights = [matrix.double() for matrix in self._weights]
        features = with_bias(images.features.double())
        probabilities = (features @ weights[0].T).softmax(1)

        last = COVARIANCES[self._form].statistics(features, probabilities)
        self._last = _sum(self._last, last)
        if self._form == "full":
            published = BlockCovariance.statistics(features, probabilities)
            self._published = _sum(self._published, published)

        layers = [
            InnerActivation(layer.inputs.double(), layer.slopes.double()) for layer in images.inner
        ]
        for depth, jacobian in enumerate(inner_jacobians(layers, weights)):
            inner = InnerCovariance.statistics(jacobian, probabilities)
            self._inner[depth] = _sum(self._inner[depth], inner)

    def posterior(self) -> Posterior:
        """Return the posterior for the images so far."""
        return Posterior(
            weights=[matrix.float() for matrix in self._weights],
            last=COVARIANCES[self._form].from_statistics(self._last),
            inner=[InnerCovariance.from_statistics(layer) for layer in self._inner],
            published=BlockCovariance.from_statistics(self._published) if self._published else None,
        )


def _sum(totals: Statistics, more: Statistics) -> Statistics:
    if not totals:
        return more
    # The new terms are ours to overwrite, and the totals may still be a bundle's.
    return tuple(term.add_(total) for total, term in zip(totals, more, strict=True))
