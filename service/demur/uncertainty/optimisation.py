"""Small fits."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_WEIGHT_DECAY = 0.02
_CLUSTERS, _LEAST_PER_CLUSTER, _CLUSTERING_STEPS = 8, 20, 20


def minimise(loss: Callable[[], Tensor], parameters: Tensor, steps: int, tolerance: float) -> None:
    """Move `parameters` to the minimum of a smooth loss, by L-BFGS."""
    optimiser = torch.optim.LBFGS(
        [parameters], max_iter=steps, tolerance_change=tolerance, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        value = loss()
        (parameters.grad,) = torch.autograd.grad(value, parameters)
        return value.detach()

    optimiser.step(evaluate)  # type: ignore[no-untyped-call]


def fit_linear_head(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Logistic regression on features without their 1: weights [M, D], with the bias last."""
    centre = features.mean(0)
    # At unit length, one weight decay suits every backbone.
    length = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-9)
    unit = (features - centre) / length
    weights = features.new_zeros(classes, features.shape[1] + 1, requires_grad=True)

    def loss() -> Tensor:
        logits = unit @ weights[:, :-1].T + weights[:, -1]
        penalty = _WEIGHT_DECAY / 2 * weights[:, :-1].square().sum()
        return cross_entropy(logits, labels, reduction="sum") + penalty

    minimise(loss, weights, steps=200, tolerance=1e-5)
    slopes = weights.detach()[:, :-1] / length
    return torch.column_stack([slopes, weights.detach()[:, -1] - slopes @ centre])


def fit_clusters(features: Tensor) -> Tensor:
    """k-means, from the first rows, as a linear layer whose largest output is the nearest mean."""
    centres = features[: max(2, min(_CLUSTERS, len(features) // _LEAST_PER_CLUSTER))]
    for _ in range(_CLUSTERING_STEPS):
        nearest = torch.cdist(features, centres).argmin(1)
        rows = nearest[:, None].expand_as(features)
        centres = centres.scatter_reduce(0, rows, features, "mean", include_self=False)
    return torch.column_stack([centres, -centres.square().sum(1) / 2])
