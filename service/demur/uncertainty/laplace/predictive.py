"""From a Gaussian over the logits to a probability for each class, by sampling (eq. 13 to 15).

A `root` is a square root of the logits' covariance: standard deviations [B, M] where they are
independent, and otherwise a matrix R [B, M, M] with RRᵀ the covariance.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

MOST_CLASSES_SAMPLED = 64
_LEADERS = 32
"""How many classes are sampled for each image where there are more than that."""
_SAMPLES_IN_CACHE = 1 << 18
_SAMPLES_ON_GPU = 1 << 26
_FEW_IMAGES = 4
_LOG2_E = math.log2(math.e)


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
    deviations = root.unsqueeze(2) * noise if root.dim() == 2 else root @ noise
    return deviations.add_(mean.unsqueeze(2))  # addcmul would not vectorise these broadcasts.


def vote_shares(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Eq. 15: the share of the samples in which each class has the largest logit."""

    def votes(mean: Tensor, root: Tensor) -> Tensor:
        samples = sample_logits(mean, root, noise)
        return (samples - samples.amax(1, keepdim=True) == 0).sum(2)  # No vote if it overflowed.

    counts = _in_parts(votes, mean, root, noise.numel())
    # In float32, 900 votes of 1,000 would fall short of a threshold of 0.9.
    return counts.double() / counts.sum(1, keepdim=True)


def mean_softmax(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Eq. 15 with Gumbel measurement noise in eq. 10, which turns each vote into a softmax."""

    def all_classes(mean: Tensor, root: Tensor) -> Tensor:
        return _mean_of_softmax(sample_logits(mean, root, noise))

    many = len(noise) > MOST_CLASSES_SAMPLED and root.dim() == 2
    method = partial(_leaders_and_tail, noise=noise) if many else all_classes
    pmf = _in_parts(method, mean, root, noise[:MOST_CLASSES_SAMPLED].numel())
    return pmf.clamp(min=torch.finfo(pmf.dtype).tiny)


def _mean_of_softmax(samples: Tensor) -> Tensor:
    if samples.is_cuda or samples.requires_grad or len(samples) < _FEW_IMAGES:
        return samples.softmax(1).mean(2)
    # On a CPU exp2 is four times as fast as exp, which repays these extra steps.
    weights = samples.sub_(samples.amax(1, keepdim=True)).mul_(_LOG2_E).exp2_()
    return weights.div_(weights.sum(1, keepdim=True)).mean(2)


def _leaders_and_tail(mean: Tensor, std: Tensor, noise: Tensor) -> Tensor:
    """Sample the leading classes. The others are many and small, so their sum hardly varies: they
    act as one more class, in which each has its expected weight, exp(μ + σ²/2)."""
    log_weights = torch.addcmul(mean, std, std, value=0.5)
    leaders = log_weights.topk(_LEADERS).indices
    tail = log_weights.scatter(1, leaders, -torch.inf)
    samples = sample_logits(mean.gather(1, leaders), std.gather(1, leaders), noise[leaders])
    together = tail.logsumexp(1)[:, None, None].expand(-1, 1, noise.shape[1])
    shares = _mean_of_softmax(torch.cat([samples, together], 1))
    return (tail.softmax(1) * shares[:, -1:]).scatter(1, leaders, shares[:, :-1])


def _in_parts(
    method: Callable[[Tensor, Tensor], Tensor], mean: Tensor, root: Tensor, draws: int
) -> Tensor:
    rows = max(1, (_SAMPLES_ON_GPU if mean.is_cuda else _SAMPLES_IN_CACHE) // draws)
    if len(mean) <= rows:
        return method(mean, root)
    return torch.cat(list(map(method, torch.split(mean, rows), torch.split(root, rows))))
