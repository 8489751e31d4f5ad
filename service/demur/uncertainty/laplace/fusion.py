"""Combine Gaussians over the logits."""

from collections.abc import Sequence

import torch
from torch import Tensor


def as_covariance(root: Tensor) -> Tensor:
    """[B, M, M]"""
    return root.square().diag_embed() if root.dim() == 2 else root @ root.mT


def pooled(gaussians: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The mean of several classifiers' logits, and a root of its covariance.

    Their weights are independent, but they see the same pixels, so their evidence is not added up.
    """
    means, roots = zip(*gaussians, strict=True)
    if all(root.dim() == 2 for root in roots):
        root = torch.stack(roots).square().sum(0).sqrt()
    else:
        values, vectors = torch.linalg.eigh(torch.stack(list(map(as_covariance, roots))).sum(0))
        root = vectors * values.clamp(min=0).sqrt()[:, None]
    return torch.stack(means).mean(0), root / len(roots)
