"""Fit a `KernelScore`, and score each of its images by a fit that never saw that image's group.

So every familiar image both defines what is familiar and calibrates the test. A fold's fit has a
tenth fewer images than the served one, which makes its scores a little high and the test cautious.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from demur.uncertainty.ood.blanks import least_contrast, with_blanks
from demur.uncertainty.ood.embedding import Activations, Embedding
from demur.uncertainty.ood.kernel import KernelScore, Ranks, Signals, StoredVectors

# Each answer reads every stored value. Wide vectors come from slow networks, which can afford more.
_MAX_VECTORS = 2048
_MAX_VALUES = 3 * 2**20
_FEWEST_VECTORS = 1280
_TINY_LEVELS = 256
_FOREIGN_SHARE = 0.4
"""Of the stored vectors, the most that real foreign images and stand-ins take between them."""
_COPIES_SHARE = 0.2
"""Of the familiar vectors, the most that altered copies take."""
_MAX_CLASSES = 64
_FOLDS = 10
_IMAGES_FOR_SCALES = 200
_SUBSPACE_RANK = 128
_TURNED_DOWN = 32

# For the neighbour distance, the ridge regression and the Mahalanobis distance. Each is measured
# from its median in steps to its 90th percentile, which a few strays cannot move. The last has a
# heavy tail, so it counts only far out.
_WEIGHTS = (0.6, 1.0, 4.0)
_ZERO_AT = (0.0, 0.0, 2.4)
_FLOORS = (-math.inf, -math.inf, 0.0)
_ROWS_AT_ONCE = 2048


class FamiliarImages(NamedTuple):
    """B images in random order, of at least two groups."""

    activations: Activations
    groups: Tensor
    """[B], any numbers."""
    classes: Tensor
    """[B], from 0 up."""
    copies: Activations
    """Of the first images, in their order, after a harmless change."""


class FittedScore(NamedTuple):
    """A score, and each image's by a fit that never saw it."""

    score: KernelScore
    familiar: Tensor
    """NaN where none was needed."""
    foreign: Tensor


def fit_kernel_score(
    images: FamiliarImages,
    stand_ins: Activations,
    foreign: Activations | None,
    earlier: KernelScore | None,
    tiny: bool,
    score_all: bool = True,
) -> FittedScore:
    """Fit a score. Time and memory grow only in step with the images, since few are stored.

    Args:
        images: What is familiar.
        stand_ins: Generated pictures, in random order.
        foreign: Any real foreign images, independent and in random order.
        earlier: A score of the same backbone, whose real foreign images are to be kept.
        tiny: Whether the network reads images of few pixels.
        score_all: False if other images will calibrate, so that a few folds are enough.
    """
    embedding = Embedding.choose(images.activations, tiny)
    units = embedding(images.activations)
    _, group_numbers = torch.unique(images.groups, return_inverse=True)
    folds = group_numbers % _FOLDS
    # A small network's classes say nothing of what is foreign.
    classes = torch.zeros_like(folds) if tiny else images.classes % _MAX_CLASSES

    room = _room(units.shape[1])
    real = units[:0] if earlier is None else earlier.signals.vectors.foreign
    if foreign is not None:
        real = _distinct(embedding(foreign), real)
    real, generated = _share_room(real, embedding(stand_ins), int(_FOREIGN_SHARE * room))
    room -= len(real) + len(generated)
    copies = embedding(images.copies)[: int(_COPIES_SHARE * room)]
    originals = units[: room - len(copies)]
    rows = torch.cat([torch.arange(len(originals)), torch.arange(len(copies))])
    vectors = StoredVectors(
        familiar=_compact(torch.cat([originals, copies]), tiny),
        classes=classes[rows],
        folds=folds[rows],
        is_copy=(torch.arange(len(rows)) >= len(originals)).long(),
        foreign=real,
        stand_ins=_compact(generated, tiny),
    )

    ranks = _ranks(vectors, embedding, tiny)
    thumbnails = images.activations.thumbnail
    wanted = len(units) if score_all or len(real) > 0 else _IMAGES_FOR_SCALES
    fitted = _fit(embedding, vectors, ranks, least_contrast(thumbnails), units, folds, wanted)
    familiar = with_blanks(fitted.familiar, thumbnails, fitted.score.least_contrast)
    return fitted._replace(familiar=familiar)


def add_foreign(score: KernelScore, foreign: Activations) -> FittedScore:
    """Fit a score again with more real foreign images, which displace stand-ins if need be."""
    vectors = score.signals.vectors
    room = _room(vectors.familiar.shape[1])
    foreign_room = max(room - len(vectors.familiar), int(_FOREIGN_SHARE * room))
    real = _distinct(score.embedding(foreign), vectors.foreign)
    real, generated = _share_room(real, vectors.stand_ins, foreign_room)
    vectors = replace(vectors, foreign=real, stand_ins=generated)

    originals = vectors.is_copy == 0
    units = vectors.familiar[originals].float()
    folds = vectors.folds[originals]
    ranks = score.signals.ranks
    return _fit(score.embedding, vectors, ranks, score.least_contrast, units, folds, len(units))


def _room(width: int) -> int:
    return min(_MAX_VECTORS, max(_FEWEST_VECTORS, _MAX_VALUES // width))


def _compact(units: Tensor, tiny: bool) -> Tensor:
    """Beside a small network the vectors would be most of the bundle, and few levels compress."""
    if tiny:
        units = (units * _TINY_LEVELS).round() / _TINY_LEVELS
    return units.half()


def _ranks(vectors: StoredVectors, embedding: Embedding, tiny: bool) -> Ranks:
    images, width = vectors.familiar.shape
    if not tiny:
        return Ranks(0, turned_down=min(_TURNED_DOWN, images // 4, width // 4), pixels=0)
    # A small network's few wide directions are the shape itself, and must keep their weight.
    return Ranks(min(_SUBSPACE_RANK, width), turned_down=0, pixels=int(embedding.widths[0]))


def _distinct(new: Tensor, known: Tensor) -> Tensor:
    """Return the new unit vectors that are not known already, and then the known ones."""
    repeated = (new @ known.float().T > 0.9995).any(1)
    return torch.cat([new[~repeated].half(), known.half()])


def _share_room(real: Tensor, generated: Tensor, room: int) -> tuple[Tensor, Tensor]:
    """Return those of each that fit. Real images come first, but stand-ins keep a quarter."""
    real = real[: room - min(len(generated), room // 4)]
    return real.half(), generated[: room - len(real)].half()


def _fit(
    embedding: Embedding,
    vectors: StoredVectors,
    ranks: Ranks,
    least: Tensor,
    units: Tensor,
    folds: Tensor,
    wanted: int,
) -> FittedScore:
    """Fit to the stored vectors, and score `units` fold by fold until `wanted` have been."""
    foreign_folds = torch.arange(len(vectors.foreign)) % _FOLDS
    familiar = units.new_full((len(units), 3), torch.nan)
    foreign = units.new_empty(len(vectors.foreign), 3)
    for fold in range(_FOLDS):
        others = _without(vectors, vectors.folds == fold, foreign_folds == fold)
        signals = Signals.fit(others, ranks)
        for rows in torch.split((folds == fold).nonzero()[:, 0], _ROWS_AT_ONCE):
            familiar[rows] = signals(units[rows])
        foreign[foreign_folds == fold] = signals(vectors.foreign[foreign_folds == fold].float())
        if (folds <= fold).sum() > wanted:
            break

    median, high = familiar.nanquantile(torch.tensor([0.5, 0.9]), dim=0)
    steps = (high - median).clamp(min=1e-4)
    weights = torch.tensor(_WEIGHTS) / steps
    offsets = -weights * (median + torch.tensor(_ZERO_AT) * steps)
    signals = Signals.fit(vectors, ranks)
    score = KernelScore(embedding, signals, weights, offsets, torch.tensor(_FLOORS), least)
    return FittedScore(score, score.combine(familiar), score.combine(foreign))


def _without(vectors: StoredVectors, familiar: Tensor, foreign: Tensor) -> StoredVectors:
    """Return the vectors that neither mask selects."""
    return StoredVectors(
        familiar=vectors.familiar[~familiar],
        classes=vectors.classes[~familiar],
        folds=vectors.folds[~familiar],
        is_copy=vectors.is_copy[~familiar],
        foreign=vectors.foreign[~foreign],
        stand_ins=vectors.stand_ins,
    )
