"""Find other exposures or copies of the images that a score was fitted on.

A bundle holds no images to compare with, but its score holds their vectors. A new image is about as
far from the nearest of those as from the nearest of another group. A repeat is far closer to one.
The stored images, each measured against the other groups, show how small that ratio is by chance.
"""

import torch
from torch import Tensor

from demur.uncertainty.ood.embedding import Activations
from demur.uncertainty.ood.kernel import KernelScore

_RARE = 0.01
_SUSPECT = 0.1
"""Each is the share of new images whose ratio is as small."""
_SUSPICIOUS_SHARE = 0.25
_FEWEST_REPEATS = 5
_ROUNDING = 1e-3
"""Of a distance to a vector that is stored in half precision."""


def distance_ratios(score: KernelScore, images: Activations) -> Tensor:
    """Return each image's distance to the nearest stored one, over that to another group's, [B]."""
    vectors = score.signals.vectors
    distances = 1 - score.embedding(images) @ vectors.familiar.float().T
    return _ratios(distances, vectors.folds)


def repeated(score: KernelScore, ratios: Tensor) -> Tensor:
    """Return which images of a set are suspect, if far too many of its ratios are small."""
    vectors = score.signals.vectors
    stored = vectors.familiar.float()
    originals = vectors.is_copy == 0
    distances = 1 - stored[originals] @ stored.T
    same_fold = vectors.folds[originals, None] == vectors.folds
    by_chance = _ratios(distances.masked_fill(same_fold, 2), vectors.folds)

    rare = (ratios < by_chance.quantile(_RARE)).sum()
    if rare < max(_FEWEST_REPEATS, _SUSPICIOUS_SHARE * len(ratios)):
        return torch.zeros_like(ratios, dtype=torch.bool)
    return ratios < by_chance.quantile(_SUSPECT)


def _ratios(distances: Tensor, folds: Tensor) -> Tensor:
    nearest, columns = distances.min(1)
    # All of a group's images and copies are in one fold.
    next_nearest = distances.masked_fill(folds[columns, None] == folds, 2).amin(1)
    return nearest.clamp(min=_ROUNDING) / next_nearest.clamp(min=_ROUNDING)
