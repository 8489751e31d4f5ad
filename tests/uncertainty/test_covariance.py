"""The structured forms against dense autograd Jacobians, in float64."""

import pytest
import torch
from torch.testing import assert_close

from demur.uncertainty.covariance import BlockCovariance, FullCovariance, with_bias

CLASSES, FEATURES, PRIOR = 4, 6, 0.7


@pytest.fixture
def problem():
    torch.manual_seed(0)
    weights = torch.randn(CLASSES, FEATURES + 1, dtype=torch.float64)
    return weights, torch.randn(40, FEATURES).double(), torch.randn(5, FEATURES).double()


def logits(weights, features):
    return features @ weights[:, :-1].T + weights[:, -1]


def jacobian(weights, features):
    """[classes, parameters], for one image."""
    return torch.func.jacrev(logits)(weights, features).flatten(1)


def dense_eq17(weights, training):
    precision = PRIOR * torch.eye(weights.numel(), dtype=torch.float64)
    for features in training:
        p = logits(weights, features).softmax(0)
        u = (p * (1 - p)).sqrt()[:, None] * jacobian(weights, features)
        precision += u.T @ u
    return precision.inverse()


def fitted(form, weights, training):
    parts = [
        form.curvature(with_bias(x), logits(weights, x).softmax(1)) for x in training.split(16)
    ]
    return form.from_curvature(sum(parts))


def test_blocks_are_the_covariance_of_eq_17(problem):
    weights, training, _ = problem
    covariance = fitted(BlockCovariance, weights, training)
    blocks = [
        vectors / (values + PRIOR) @ vectors.T
        for values, vectors in zip(
            covariance.eigenvalues, covariance.eigenvectors.unbind(1), strict=True
        )
    ]
    assert_close(torch.block_diag(*blocks), dense_eq17(weights, training), rtol=1e-10, atol=1e-12)


def test_blocks_propagate_as_eq_12(problem):
    weights, training, test = problem
    covariance, dense = fitted(BlockCovariance, weights, training), dense_eq17(weights, training)
    expected = torch.stack([jacobian(weights, x) @ dense @ jacobian(weights, x).T for x in test])
    root = covariance.logit_root(covariance.project(with_bias(test)), PRIOR)
    assert_close(root.square().diag_embed(), expected, rtol=1e-10, atol=1e-12)


def test_the_full_form_is_the_hessian_of_the_loss_less_the_common_shift(problem):
    weights, training, test = problem

    def loss(flat):
        # For a linear layer, the Hessian is the Gauss-Newton matrix whatever the labels are.
        scores = logits(flat.view_as(weights), training)
        labels = torch.arange(len(training)) % CLASSES
        penalty = PRIOR / 2 * flat.square().sum()
        return torch.nn.functional.cross_entropy(scores, labels, reduction="sum") + penalty

    dense = torch.autograd.functional.hessian(loss, weights.flatten()).inverse()
    centring = torch.eye(CLASSES).double() - 1 / CLASSES
    jacobians = torch.stack([centring @ jacobian(weights, features) for features in test])
    covariance = fitted(FullCovariance, weights, training)
    root = covariance.logit_root(covariance.project(with_bias(test)), PRIOR)
    assert_close(root @ root.mT, jacobians @ dense @ jacobians.mT, rtol=1e-9, atol=1e-11)
