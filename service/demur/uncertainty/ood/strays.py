"""Find the images that do not belong in a set: dead frames, and pictures of other things.

Left in, a few of them would set the familiarity threshold or become familiar themselves. Scores
here are in *tail units*: 0 is the set's median and 1 its 90th percentile, which a few strays
cannot move.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.uncertainty.ood.blanks import BLANK_SCORE, contrast

_DEEP_TAPS = 3
_NEIGHBOURS = 3
_RIDGE = 0.1
_ROUNDS = 3
_CORE_SHARE = 0.93
_MOST_CORE_IMAGES = 2048
_LARGEST_CLUMP = 0.03
"""As a share of the set. Strays that resemble each other must not vouch for each other."""
_ORDINARY_CLASS = 0.5
"""The highest median score of a class that needs no allowance."""
_TAIL_DECAY = 2.8
"""Ordinary images' tail, from 10% at one unit, falls by about this exponent with each further."""
_CERTAIN = (2.0, 0.2)
_LIKELY = (1.5, 0.6)
"""Each is a least score, and a false discovery rate."""
_FURTHEST_FENCE = 4.0
_MAX_STRAY_SHARE = 0.05
"""More odd images than this are a rarer kind of the set's own, such as a bridge on a road."""
_FAR_OUT = 12.0
"""For the served score, whose tail is much heavier."""
_DEAD_CONTRAST = 0.2
"""Over the contrast that nine images in ten exceed."""
_FEWEST_IMAGES = 20


def dead_frames(thumbnails: Tensor, classes: Tensor) -> Tensor:
    """Return which images are blank, unless most of their class are, as with an empty tray."""
    contrasts = contrast(thumbnails)
    blank = contrasts < _DEAD_CONTRAST * contrasts.quantile(0.1)
    return blank & (_class_medians(blank.float(), classes) == 0)


def outlying(thumbnails: Tensor, taps: Sequence[Tensor], classes: Tensor, sizes: Tensor) -> Tensor:
    """Return which of some independent images lie too far from the others to be of their kind.

    Args:
        thumbnails: [B, cells], in random order.
        taps: The pooled activations [B, width] at each depth of the network.
        classes: [B], any numbers. A class that is unusual as a whole is not stray for that.
        sizes: [B], how many near-duplicates each image speaks for.
    """
    if len(classes) < _FEWEST_IMAGES:
        return torch.zeros_like(classes, dtype=torch.bool)
    scores = _stray_scores(thumbnails, taps, classes)
    ordered, rows = scores.sort(descending=True)
    stray = torch.zeros_like(classes, dtype=torch.bool)
    stray[rows[: _count_of_strays(ordered, sizes[rows])]] = True
    return stray


def far_out(scores: Tensor) -> Tensor:
    """Return which of the served familiarity scores of a set are beyond any ordinary image's."""
    return (_in_tail_units(scores) > _FAR_OUT) | (scores > BLANK_SCORE / 2)


def _stray_scores(thumbnails: Tensor, taps: Sequence[Tensor], classes: Tensor) -> Tensor:
    """Measure each image against a core of the others, from which each round drops the oddest."""
    deep = [normalize(tap.sign() * tap.abs().sqrt()) for tap in taps[-_DEEP_TAPS:]]
    joined = normalize(torch.cat(deep, 1))
    levels = thumbnails - thumbnails.amin(1, keepdim=True)
    pixels = (levels / (levels.amax(1, keepdim=True) + 1e-3)).sqrt()
    core = torch.arange(min(len(joined), _MOST_CORE_IMAGES), device=joined.device)
    beyond_a_clump = max(_NEIGHBOURS, math.ceil(_LARGEST_CLUMP * len(core)))
    scores = _relative_to_class(_neighbour_distances(joined, core, beyond_a_clump), classes)
    for _ in range(_ROUNDS - 1):
        ordinary = scores <= scores.quantile(_CORE_SHARE)
        core = ordinary.nonzero()[:_MOST_CORE_IMAGES, 0]
        gaussians = torch.stack([_in_tail_units(_mahalanobis(tap, core)) for tap in deep])
        neighbours = _in_tail_units(_neighbour_distances(joined, core, _NEIGHBOURS))
        # A small network's features know little but its classes, and the pixels then tell more.
        scores = torch.maximum(
            _relative_to_class(gaussians.mean(0) + neighbours, classes),
            _relative_to_class(_mahalanobis(pixels, core), classes),
        )
    return scores


def _neighbour_distances(units: Tensor, core: Tensor, count: int) -> Tensor:
    """Return the log of the mean cosine distance to the nearest other images of the core."""
    cosines = units @ units[core].T
    cosines[core, torch.arange(len(core))] = -1
    return (1 - cosines.topk(count).values.mean(1)).clamp(min=1e-6).log()


def _mahalanobis(values: Tensor, core: Tensor) -> Tensor:
    """Return the log of the squared distance to one Gaussian, fitted without the image itself."""
    centred = values - values[core].mean(0)
    scatter = centred[core].T @ centred[core]
    scatter.diagonal().add_(_RIDGE * scatter.diagonal().mean() + 1e-9)
    root = torch.linalg.cholesky(scatter)
    leverage: Tensor = torch.linalg.solve_triangular(root, centred.T, upper=False).square().sum(0)
    # Sherman and Morrison: an image's leverage h becomes h / (1 − h) once it is left out.
    leverage[core] /= (1 - leverage[core]).clamp(min=1e-3)
    return leverage.clamp(min=1e-9).log()


def _relative_to_class(scores: Tensor, classes: Tensor) -> Tensor:
    scores = _in_tail_units(scores)
    return scores - (_class_medians(scores, classes) - _ORDINARY_CLASS).relu()


def _class_medians(values: Tensor, classes: Tensor) -> Tensor:
    """Return for each image the median over its class."""
    medians = torch.empty_like(values)
    for number in torch.unique(classes):
        members = classes == number
        medians[members] = values[members].median()
    return medians


def _in_tail_units(scores: Tensor) -> Tensor:
    median = scores.median()
    return (scores - median) / (scores.quantile(0.9) - median).clamp(min=1e-3)


def _count_of_strays(ordered: Tensor, sizes: Tensor) -> int:
    """Return how many of the highest scores, which come first, are too many to be ordinary."""
    counts = torch.arange(1, len(ordered) + 1, device=ordered.device)
    expected = 0.1 * len(ordered) * (-_TAIL_DECAY * (ordered - 1)).exp()
    # A clump of alike strays is one row here, and yet is as much evidence as so many apart.
    weights = (sizes / sizes.float().mean()).clamp(min=1)
    # Half an image more is allowed for, or a clean set's oddest would often be taken for a stray.
    false_share = (expected + 0.5) / weights.cumsum(0)

    def discoveries(fence: float, rate: float) -> int:
        passing = counts[(false_share <= rate) & (ordered >= fence)]
        return int(passing.max()) if len(passing) > 0 else 0

    certain = max(discoveries(*_CERTAIN), int((ordered >= _FURTHEST_FENCE).sum()))
    most = int((sizes.cumsum(0) <= max(1, _MAX_STRAY_SHARE * sizes.sum().item())).sum())
    if certain > most:
        return 0
    # Where some strays are plain to see, about as many more lie among the oddest ordinary images.
    return max(certain, min(2 * certain, discoveries(*_LIKELY), most))
