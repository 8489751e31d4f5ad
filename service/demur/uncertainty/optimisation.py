"""Small fits: a minimiser for smooth losses, logistic regression and k-means."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_WEIGHT_DECAY = 0.02
_MAX_CLUSTERS = 8
_MIN_IMAGES_PER_CLUSTER = 20
_CLUSTERING_STEPS = 20


def minimise(loss: Callable[[], Tensor], parameters: Tensor, steps: int, tolerance: float) -> None:
    """Move `parameters`, in place, to the minimum of a smooth loss, by L-BFGS.

    Args:
        loss: Computes the loss from the present values of `parameters`.
        parameters: A tensor that requires a gradient.
        steps: The greatest number of iterations.
        tolerance: The change of the loss, or of the parameters, below which the search ends.
    """
    optimiser = torch.optim.LBFGS(
        [parameters], max_iter=steps, tolerance_change=tolerance, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        value = loss()
        (gradient,) = torch.autograd.grad(value, parameters)
        parameters.grad = gradient
        return value.detach()

    optimiser.step(evaluate)  # type: ignore[no-untyped-call]


def fit_linear_head(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Fit a logistic regression, and return its weights [M, D], with the bias last.

    Args:
        features: [B, D − 1], without the 1 for the bias.
        labels: [B], each image's class.
        classes: M.
    """
    centre = features.mean(0)
    centred = features - centre
    # At unit length, one weight decay suits every backbone.
    typical_length = centred.square().sum(1).mean().sqrt().clamp(min=1e-9)
    normalised = centred / typical_length
    weights = features.new_zeros(classes, features.shape[1] + 1, requires_grad=True)

    def loss() -> Tensor:
        logits = normalised @ weights[:, :-1].T + weights[:, -1]
        penalty = _WEIGHT_DECAY / 2 * weights[:, :-1].square().sum()
        return cross_entropy(logits, labels, reduction="sum") + penalty

    minimise(loss, weights, steps=200, tolerance=1e-5)

    # The normalisation is folded into the weights, so that they apply to the features as given.
    fitted = weights.detach()
    slopes = fitted[:, :-1] / typical_length
    biases = fitted[:, -1] - slopes @ centre
    return torch.column_stack([slopes, biases])


def cluster(features: Tensor) -> Tensor:
    """Return each row's cluster by k-means. The first rows are the starting centres."""
    most_supported = len(features) // _MIN_IMAGES_PER_CLUSTER
    clusters = max(2, min(_MAX_CLUSTERS, most_supported))
    centres = features[:clusters]
    for _ in range(_CLUSTERING_STEPS):
        nearest = torch.cdist(features, centres).argmin(1)
        rows = nearest[:, None].expand_as(features)
        centres = centres.scatter_reduce(0, rows, features, "mean", include_self=False)
    return torch.cdist(features, centres).argmin(1)
