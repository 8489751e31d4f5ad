"""From a Gaussian over the logits to a probability for each class, by sampling (eq. 13 to 15).

A `root` is a square root of the logits' covariance: standard deviations [B, M] where they are
independent, and otherwise a matrix R [B, M, M] with RRᵀ the covariance.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_SAMPLES_IN_CACHE = 1 << 18
_SAMPLES_ON_GPU = 1 << 26


def standard_noise(classes: int, samples: int, seed: int) -> Tensor:
    """[M, K] standard normal draws, shared by all images so that no answer depends on its batch.

    Each draw is followed by its negative, which cancels the first-order sampling error.
    """
    # NumPy promises that this generator's stream never changes; torch and default_rng do not.
    draws = np.random.RandomState(seed).standard_normal((-(-samples // 2), classes))
    paired = np.stack([draws, -draws], axis=1).reshape(-1, classes)[:samples]
    return torch.from_numpy(np.ascontiguousarray(paired.T, np.float32))


def sample_logits(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Eq. 14: [B, M, K]. With the samples innermost, reductions over classes vectorise."""
    if root.dim() == 2:
        return torch.addcmul(mean[..., None], root[..., None], noise)
    return mean[..., None] + root @ noise


def vote_shares(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Eq. 15: the share of the samples in which each class has the largest logit."""
    votes = _reduce_samples(mean, root, noise, lambda z: (z == z.amax(1, keepdim=True)).sum(2))
    # In float32, 900 votes of 1,000 would fall short of a threshold of 0.9.
    return votes.double() / votes.sum(1, keepdim=True)


def mean_softmax(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Eq. 15 with Gumbel measurement noise in eq. 10, which turns each vote into a softmax."""
    return _reduce_samples(mean, root, noise, lambda z: z.softmax(1).mean(2))


def _reduce_samples(
    mean: Tensor, root: Tensor, noise: Tensor, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    rows = max(1, (_SAMPLES_ON_GPU if mean.is_cuda else _SAMPLES_IN_CACHE) // noise.numel())
    if len(mean) <= rows:
        return reduce(sample_logits(mean, root, noise))
    parts = zip(torch.split(mean, rows), torch.split(root, rows), strict=True)
    return torch.cat([reduce(sample_logits(*part, noise)) for part in parts])
