"""Find images that show the same thing: exposures of one part, a burst, a recompressed copy.

No fixed distance can say so, since two strangers' handwritten 1s lie closer than two exposures of
one tile. So a pair is judged by its surroundings. If the number of images within a distance d of
an image grows as a power of d, which is read off its further neighbours, then the number expected
by chance within a near neighbour's distance is a p-value for that pair.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

_RANK = 256
_WHITENING = 0.75
"""What most images share says nothing of any one, so the leading directions are turned down."""
_THUMBNAIL_WEIGHT = 2.0
_CANDIDATES = 16
_FURTHER = 4
"""The neighbours from the 16th to four times as far down the list show how crowded a place is."""
_LEAST_CORRELATION = 0.9
"""Of two thumbnails of one thing."""
_CORRELATION_OF_COPIES = 0.998
_REPETITIVE_SHARE = 0.5
"""Unless this many tiny images have a near-duplicate, only copies are believed."""
_FALSE_DISCOVERY_RATE = 0.03
_LARGEST_GROUP_SHARE = 0.02
"""Or the frames of a video would chain into one group, and leave nothing to split."""
_FEWEST_IMAGES = 20
_ROWS_AT_ONCE = 1024


def near_duplicate_groups(
    thumbnails: Tensor, taps: Sequence[Tensor], tiny: bool
) -> NDArray[np.intp]:
    """Return for each image the row of its group's first member.

    Args:
        thumbnails: [B, cells].
        taps: The pooled activations [B, width] at each depth of the network.
        tiny: Whether the images have so few pixels that two things can look the same.
    """
    count = len(thumbnails)
    if count < _FEWEST_IMAGES:
        return np.arange(count)
    thumbnails = thumbnails.cpu()
    shapes = normalize(thumbnails - thumbnails.mean(1, keepdim=True))
    neighbours, log_p = _candidate_pairs(_signatures(shapes, taps))
    # In a small set, a whole class can stand as far apart from the rest as a burst does.
    correlations = torch.stack([(shapes * shapes[rows]).sum(1) for rows in neighbours.T], 1)
    log_p[correlations < _LEAST_CORRELATION] = 0
    linked = log_p <= _discovery_threshold(log_p.amin(1))
    if tiny and linked.any(1).float().mean() < _REPETITIVE_SHARE:
        linked &= correlations >= _CORRELATION_OF_COPIES
    rows = torch.arange(count)[:, None].expand_as(neighbours)
    pairs = torch.column_stack([rows[linked], neighbours[linked]])
    closest_first = pairs[log_p[linked].argsort(stable=True)]
    largest = max(_CANDIDATES, int(_LARGEST_GROUP_SHARE * count))
    return _connected(count, closest_first.tolist(), largest)


def _signatures(shapes: Tensor, taps: Sequence[Tensor]) -> Tensor:
    """Return a unit vector for each image, which exposure and compression hardly move."""
    parts = [_THUMBNAIL_WEIGHT * _standardised(shapes)]
    parts += [_standardised(tap.sign() * tap.abs().sqrt()).cpu() for tap in taps]
    values = torch.cat(parts, 1)
    rank = min(_RANK, len(values) // 3, values.shape[1])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        directions, strengths, _ = torch.svd_lowrank(values, rank)
    return normalize(directions * strengths ** (1 - _WHITENING))


def _standardised(values: Tensor) -> Tensor:
    std = values.std(0)
    return normalize((values - values.mean(0)) / (std + 0.1 * std.mean() + 1e-12))


def _candidate_pairs(signatures: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's nearest neighbours, and the log of each such pair's p-value."""
    candidates = min(_CANDIDATES, (len(signatures) - 1) // _FURTHER)
    distances, neighbours = _nearest(signatures, _FURTHER * candidates)
    log_distances = distances.clamp(min=1e-6).log()
    edge = log_distances[:, candidates - 1]
    power = math.log(_FURTHER) / (log_distances[:, -1] - edge).clamp(min=1e-3)

    near = log_distances[:, :candidates]
    neighbours = neighbours[:, :candidates]
    from_here = power[:, None] * (near - edge[:, None])
    from_there = power[neighbours] * (near - edge[neighbours])
    return neighbours, math.log(candidates) + torch.maximum(from_here, from_there)


def _nearest(signatures: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosine distances to each image's nearest others, and their rows."""
    distances = []
    neighbours = []
    for start in range(0, len(signatures), _ROWS_AT_ONCE):
        cosines = signatures[start : start + _ROWS_AT_ONCE] @ signatures.T
        cosines.diagonal(start).fill_(-1)
        nearest = cosines.topk(count)
        distances.append(1 - nearest.values)
        neighbours.append(nearest.indices)
    return torch.cat(distances), torch.cat(neighbours)


def _discovery_threshold(log_p: Tensor) -> float:
    """Benjamini and Hochberg's: lenient in a set that is full of repeats, and strict otherwise."""
    ordered = log_p.sort().values
    shares = torch.arange(1, len(ordered) + 1) / len(ordered)
    bounds = (_FALSE_DISCOVERY_RATE * shares).log()
    passed = bounds[ordered <= bounds]
    return passed.max().item() if len(passed) else -math.inf


def _connected(count: int, pairs: list[list[int]], largest: int) -> NDArray[np.intp]:
    """Join the pairs' groups in turn, unless that would make a group too large."""
    groups = np.arange(count)
    members = [[row] for row in range(count)]
    for pair in pairs:
        first, second = sorted(groups[pair])
        if first != second and len(members[first]) + len(members[second]) <= largest:
            groups[members[second]] = first
            members[first] += members[second]
    return groups
