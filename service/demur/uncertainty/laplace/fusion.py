"""Combine Gaussians over the logits. A `root` is a covariance's square root, as in `predictive`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from demur.uncertainty.laplace.covariance import eigendecomposition


def as_covariance(root: Tensor) -> Tensor:
    """Return the covariance matrices, [B, M, M], for either kind of root."""
    if root.dim() == 2:
        return root.square().diag_embed()
    return root @ root.mT


def pool_gaussians(gaussians: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the mean of several classifiers' logits, and a root of that mean's covariance.

    Their weights are independent, but they see the same pixels, so their evidence is not added up.

    Args:
        gaussians: Each classifier's mean logits, and a root of their covariance.
    """
    means, roots = zip(*gaussians, strict=True)
    mean = torch.stack(means).mean(0)
    root = _root_of_sum(roots) / len(roots)
    return mean, root


def _root_of_sum(roots: Sequence[Tensor]) -> Tensor:
    """Return a root of the sum of the covariances that have these roots."""
    if all(root.dim() == 2 for root in roots):
        return torch.stack(list(roots)).square().sum(0).sqrt()
    covariances = [as_covariance(root) for root in roots]
    eigenvalues, eigenvectors = eigendecomposition(torch.stack(covariances).sum(0))
    return eigenvectors * eigenvalues.sqrt()[:, None]
