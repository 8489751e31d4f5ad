"""How strange an image looks, from its cosines with stored familiar and foreign images.

Cosines are taken in the metric I − AAᵀ, which turns down the directions in which the images of one
class differ most. One product gives them all, and they give two signals:

- the distance to the nearest familiar images, which finds what is far from everything;
- the best class's value in a kernel ridge regression that was taught 1 for an image's own class,
  and 0 for other classes and for foreign images. It finds what lies between the classes or is like
  something foreign, and it too falls to 0 far from everything.

For tiny images, a Gaussian over the pixels adds a third. Their network answers in microseconds, so
to keep the score cheap too, their cosines are taken in S leading directions.

There are F familiar and G foreign vectors, each of W values, and C classes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from demur.uncertainty.ood.blanks import with_blanks
from demur.uncertainty.ood.embedding import Activations, Embedding
from demur.uncertainty.ood.pixels import PixelGaussian

_NEIGHBOURS = 5
_REACH_POWER = 0.25
"""A stored image in a sparse place vouches for a wider one."""
_SHARPNESS = 2.0
"""The kernel falls by this exponent over the mean distance between two familiar images."""
_RIDGE = 0.5


class Ranks(NamedTuple):
    """S, R, and how many values the Gaussian reads. At 0, each is left out."""

    subspace: int
    turned_down: int
    pixels: int


@dataclass(frozen=True)
class StoredVectors:
    """What the signals are learnt from. A bundle keeps it, so that they can be learnt again."""

    familiar: Tensor  # [F, W]: of images, and then of their altered copies
    classes: Tensor  # [F]
    folds: Tensor  # [F]: all of a group's images and copies are in one
    is_copy: Tensor  # [F]
    foreign: Tensor  # [real images, W]
    stand_ins: Tensor  # [G − real images, W]

    def joined(self) -> Tensor:
        """Return all of the vectors, [F + G, W]."""
        return torch.cat([self.familiar, self.foreign, self.stand_ins]).float()


@dataclass(frozen=True)
class Signals:
    """The neighbour distance, the ridge regression and the Mahalanobis distance."""

    vectors: StoredVectors
    basis: Tensor  # [W, S]
    directions: Tensor  # [S or W, R]: A
    reach: Tensor  # [F]: what a distance to each familiar vector is divided by
    sharpness: Tensor  # []
    coefficients: Tensor  # [F + G, C]
    gaussian: PixelGaussian

    @classmethod
    def fit(cls, vectors: StoredVectors, ranks: Ranks) -> Self:
        """Learn the signals."""
        count = len(vectors.familiar)
        units = vectors.joined()
        basis = units.new_zeros(units.shape[1], 0)
        if ranks.subspace > 0:
            _, basis = _leading_directions(units, ranks.subspace)
            basis = basis.half().float()  # It is then stored in half of the space.
        stored = normalize(_coordinates(units, basis))
        rank = ranks.turned_down
        members = one_hot(vectors.classes).float()
        directions = _directions_within_classes(stored[:count], members, rank)
        distances = _distances(stored @ _projection(stored, directions), rank)
        among_familiar = distances[:count, :count]

        # Images of one fold may be of one group, and then say nothing of how sparse a place is.
        same_fold = vectors.folds[:, None] == vectors.folds
        sparseness = _to_nearest(among_familiar.masked_fill(same_fold, 1))
        reach = sparseness.clamp(min=1e-4) ** _REACH_POWER

        sharpness = _SHARPNESS / among_familiar.mean().clamp(min=1e-4)
        kernel = distances.mul_(-sharpness).exp_()
        kernel.diagonal().add_(_RIDGE)
        targets = members.new_zeros(len(stored), members.shape[1])
        targets[:count] = members
        coefficients = torch.cholesky_solve(targets, torch.linalg.cholesky(kernel))
        gaussian = PixelGaussian.fit(units[:count], ranks.pixels)
        return cls(vectors, basis, directions, reach, sharpness, coefficients, gaussian)

    @property
    def ranks(self) -> Ranks:
        """Those that this was fitted with."""
        return Ranks(self.basis.shape[1], self.directions.shape[1], self.gaussian.pixels)

    def __call__(self, units: Tensor) -> Tensor:
        """Return the three signals, [B, 3], of unit vectors [B, W]. Larger is stranger."""
        coordinates = _coordinates(units, self.basis)
        distances = _distances(coordinates @ self._projection, self.directions.shape[1])
        neighbours = _to_nearest(distances[:, : len(self.reach)] / self.reach)
        class_values = distances.mul_(-self.sharpness).exp_() @ self.coefficients
        mahalanobis = self.gaussian.log_distance(units)
        return torch.stack([neighbours, -class_values.amax(1), mahalanobis], 1)

    @cached_property
    def _projection(self) -> Tensor:
        stored = normalize(_coordinates(self.vectors.joined(), self.basis))
        return _projection(stored, self.directions)


@dataclass(frozen=True)
class KernelScore:
    """The weighted sum of the signals. Familiar images have their median near 0."""

    embedding: Embedding
    signals: Signals
    weights: Tensor  # [3]
    offsets: Tensor  # [3]
    floors: Tensor  # [3]: the least that each weighted signal adds
    least_contrast: Tensor  # []

    def __call__(self, images: Activations) -> Tensor:
        """Return each image's score, [B]. Larger is stranger."""
        scores = self.combine(self.signals(self.embedding(images)))
        return with_blanks(scores, images.thumbnail, self.least_contrast)

    def combine(self, signals: Tensor) -> Tensor:
        """Return the sum of signals [B, 3]."""
        return torch.addcmul(self.offsets, signals, self.weights).maximum(self.floors).sum(1)


def _coordinates(units: Tensor, basis: Tensor) -> Tensor:
    """Return vectors in the basis, if there is one. What lies off it then counts as distance."""
    return units @ basis if basis.shape[1] > 0 else units


def _leading_directions(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return a matrix's largest singular values and their right vectors, the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _, values, vectors = torch.svd_lowrank(rows, count, niter=1)
    return values, vectors.contiguous()


def _directions_within_classes(units: Tensor, members: Tensor, rank: int) -> Tensor:
    """Return A such that I − AAᵀ shrinks the R widest directions within a class to the R-th."""
    if rank == 0:
        return units.new_zeros(units.shape[1], 0)
    class_means = members.T @ units / members.sum(0).clamp(min=1)[:, None]
    residuals = units - members @ class_means
    spreads, directions = _leading_directions(residuals, rank)
    spreads = spreads + 1e-3  # Or rounding would be magnified where all images are the same.
    return directions * (1 - (spreads[-1] / spreads) ** 2).sqrt()


def _projection(stored: Tensor, directions: Tensor) -> Tensor:
    """Return A beside (I − AAᵀ)s / |s| for each stored vector s, as [W, R + F + G]."""
    along = stored @ directions
    squared_lengths = stored.square().sum(1) - along.square().sum(1)
    weighted = (stored - along @ directions.T) * squared_lengths.clamp(min=1e-6).rsqrt()[:, None]
    return torch.cat([directions, weighted.T], 1)


def _distances(products: Tensor, rank: int) -> Tensor:
    """Return 1 − cosine to each stored vector, from unit vectors' products with `_projection`.

    The products may be overwritten, since in fitting they are a large matrix.
    """
    if rank == 0:
        return products.neg_().add_(1)
    squared_lengths = 1 - products[:, :rank].square().sum(1, keepdim=True)
    cosines = products[:, rank:] * squared_lengths.clamp(min=1e-6).rsqrt()
    return cosines.neg_().add_(1)


def _to_nearest(distances: Tensor) -> Tensor:
    """Return the mean of each row's few smallest."""
    count = min(_NEIGHBOURS, distances.shape[1])
    return distances.topk(count, largest=False, sorted=False).values.mean(1)
