"""Turn a Gaussian over the logits into a probability for each class, by sampling (eq. 13 to 15).

The Gaussian has a `mean`, [B, M], and a `root`, which is a square root of its covariance: standard
deviations [B, M] where the logits are independent, and otherwise a matrix R [B, M, M] with RRᵀ the
covariance. `noise` is what `standard_noise` returns.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

MAX_CLASSES_SAMPLED = 64
_LEADING_CLASSES = 32
"""How many classes are sampled for each image where there are more than that."""
_SAMPLES_IN_CACHE = 2**18
_SAMPLES_ON_GPU = 2**26
_MIN_IMAGES_FOR_EXP2 = 4
_LOG2_E = math.log2(math.e)

_Estimator = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function from the mean, the root and the noise to a value for each class, [B, M]."""


def standard_noise(classes: int, samples: int, seed: int) -> Tensor:
    """Return standard normal draws, [M, K].

    All images share them, so that no answer depends on its batch. Each draw is followed by its
    negative, which cancels the first-order sampling error.
    """
    # NumPy promises that this generator's stream never changes; torch and default_rng do not.
    generator = np.random.RandomState(seed)
    pairs = math.ceil(samples / 2)
    draws = generator.standard_normal((pairs, classes))
    antithetic = np.stack([draws, -draws], axis=1).reshape(-1, classes)
    noise = np.ascontiguousarray(antithetic[:samples].T, np.float32)
    return torch.from_numpy(noise)


def sample_logits(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Return samples of the logits (eq. 14), [B, M, K].

    With the samples innermost, reductions over the classes vectorise.
    """
    is_diagonal = root.dim() == 2
    deviations = root.unsqueeze(2) * noise if is_diagonal else root @ noise
    return deviations.add_(mean.unsqueeze(2))  # addcmul would not vectorise these broadcasts.


def vote_shares(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Return the share of the samples in which each class has the largest logit (eq. 15)."""
    votes = _in_chunks(_count_votes, mean, root, noise, draws_per_image=noise.numel())
    # In float32, 900 votes of 1,000 would fall short of a threshold of 0.9.
    return votes.double() / votes.sum(1, keepdim=True)


def mean_softmax(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Return the mean of the samples' softmaxes, [B, M], in which no probability is zero.

    This is eq. 15 with Gumbel measurement noise in eq. 10, which turns each vote into a softmax.
    """
    classes, samples = noise.shape
    if classes > MAX_CLASSES_SAMPLED and root.dim() == 2:
        estimate = _sample_leading_classes
    else:
        estimate = _sample_all_classes
    draws_per_image = min(classes, MAX_CLASSES_SAMPLED) * samples
    pmf = _in_chunks(estimate, mean, root, noise, draws_per_image)
    return pmf.clamp(min=torch.finfo(pmf.dtype).tiny)


def _count_votes(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    samples = sample_logits(mean, root, noise)
    # A sample that overflowed gets a NaN from the subtraction, and so casts no vote.
    is_largest = samples - samples.amax(1, keepdim=True) == 0
    return is_largest.sum(2)


def _sample_all_classes(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    return _average_softmax(sample_logits(mean, root, noise))


def _sample_leading_classes(mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """Estimate the mean softmax of independent logits, from samples of the leading classes alone.

    The others are many and small, so their sum hardly varies. They act as one more class, the
    tail, in which each has its expected weight, exp(μ + σ²/2).
    """
    log_weights = torch.addcmul(mean, root, root, value=0.5)
    leaders = log_weights.topk(_LEADING_CLASSES).indices
    leader_samples = sample_logits(mean.gather(1, leaders), root.gather(1, leaders), noise[leaders])

    tail_log_weights = log_weights.scatter(1, leaders, -torch.inf)
    tail_logit = tail_log_weights.logsumexp(1)
    tail_samples = tail_logit[:, None, None].expand(-1, 1, noise.shape[1])

    shares = _average_softmax(torch.cat([leader_samples, tail_samples], 1))
    leader_shares = shares[:, :-1]
    tail_share = shares[:, -1:]
    tail_pmf = tail_log_weights.softmax(1) * tail_share
    return tail_pmf.scatter(1, leaders, leader_shares)


def _average_softmax(samples: Tensor) -> Tensor:
    """Return the softmax over the classes, averaged over `samples`, which may be overwritten."""
    if samples.is_cuda or samples.requires_grad or len(samples) < _MIN_IMAGES_FOR_EXP2:
        return samples.softmax(1).mean(2)
    # On a CPU exp2 is four times as fast as exp, which repays these extra steps.
    samples.sub_(samples.amax(1, keepdim=True))
    weights = samples.mul_(_LOG2_E).exp2_()
    weights.div_(weights.sum(1, keepdim=True))
    return weights.mean(2)


def _in_chunks(
    estimate: _Estimator, mean: Tensor, root: Tensor, noise: Tensor, draws_per_image: int
) -> Tensor:
    """Apply `estimate` to as many images at a time as fit in the CPU's cache, or on the GPU."""
    capacity = _SAMPLES_ON_GPU if mean.is_cuda else _SAMPLES_IN_CACHE
    images_at_once = max(1, capacity // draws_per_image)
    if len(mean) <= images_at_once:
        return estimate(mean, root, noise)
    chunks = zip(torch.split(mean, images_at_once), torch.split(root, images_at_once), strict=True)
    return torch.cat([estimate(mean_chunk, root_chunk, noise) for mean_chunk, root_chunk in chunks])
