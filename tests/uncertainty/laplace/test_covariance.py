"""The structured forms against dense autograd Jacobians, in float64."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import demur
from demur.uncertainty.laplace.covariance import COVARIANCES, KroneckerCovariance, with_bias
from demur.uncertainty.laplace.curvature import Curvature
from demur.uncertainty.laplace.posterior import InnerActivation, InnerCovariance, inner_jacobians

CLASSES, PRIOR = 4, 0.7
CENTRING = torch.eye(CLASSES).double() - 1 / CLASSES
EXACT = {"rtol": 1e-9, "atol": 1e-11}


class Network:
    """3 → 5 → 6 → 4 with tanh between; the weights run from the last layer back."""

    def __init__(self):
        torch.manual_seed(0)
        self.weights = [torch.randn(shape).double() for shape in [(CLASSES, 7), (6, 6), (5, 4)]]
        self.training, self.test = torch.randn(40, 3).double(), torch.randn(5, 3).double()

    @staticmethod
    def forward(weights, x):
        inputs = [x]
        for matrix in weights[:0:-1]:
            inputs.append((with_bias(inputs[-1]) @ matrix.T).tanh())
        return with_bias(inputs[-1]) @ weights[0].T, inputs[::-1]

    def activations(self, x, layers):
        _, inputs = self.forward(self.weights, x)
        inner = [
            InnerActivation(inputs[depth], 1 - inputs[depth - 1] ** 2) for depth in range(1, layers)
        ]
        return SimpleNamespace(features=inputs[0], inner=inner)

    def jacobians(self, x, depth=0):
        """[images, classes, outputs, inputs], for one layer's weights."""
        return torch.func.jacrev(lambda weights: self.forward(weights, x)[0])(self.weights)[depth]

    def rows(self, x, depth=0):
        """Eq. 17c."""
        p = self.forward(self.weights, x)[0].softmax(1)
        return (p * (1 - p)).sqrt()[..., None, None] * self.jacobians(x, depth)

    def posterior(self, form, layers=1):
        curvature = Curvature(self.weights[:layers], form)
        for x in self.training.split(16):
            curvature.add(self.activations(x, layers))
        # A posterior keeps its weights in float32.
        return replace(curvature.posterior(), weights=self.weights[:layers])

    def logit_covariance(self, form, layers=1):
        posterior = self.posterior(form, layers)
        root = posterior.logit_root(posterior.project(self.activations(self.test, layers)), PRIOR)
        return root.square().diag_embed() if root.dim() == 2 else root @ root.mT

    def propagated(self, curvature, depth=0):
        """Eq. 12."""
        jacobians = self.jacobians(self.test, depth).flatten(2)
        return jacobians @ inverse(curvature) @ jacobians.mT

    def eq17(self):
        rows = self.rows(self.training).flatten(2).flatten(0, 1)
        return rows.T @ rows

    def kronecker(self, depth=0):
        inputs = with_bias(self.forward(self.weights, self.training)[1][depth])
        # The gradient for a layer's bias is that for its output.
        outputs = self.rows(self.training, depth)[..., -1].flatten(0, 1)
        return torch.kron(outputs.T @ outputs / len(inputs), inputs.T @ inputs)


def inverse(curvature):
    return (curvature + PRIOR * torch.eye(len(curvature), dtype=torch.float64)).inverse()


@pytest.fixture
def network():
    return Network()


def test_blocks_are_the_covariance_of_eq_17(network):
    blocks = network.posterior("blocks").last
    vectors = blocks.eigenvectors.transpose(0, 1)
    covariance = torch.block_diag(*vectors / (blocks.eigenvalues + PRIOR)[:, None] @ vectors.mT)
    assert_close(covariance, inverse(network.eq17()), **EXACT)


def test_blocks_propagate_as_eq_12(network):
    assert_close(network.logit_covariance("blocks"), network.propagated(network.eq17()), **EXACT)


def test_the_kronecker_form_equals_its_dense_matrix(network):
    expected = network.propagated(network.kronecker())
    assert_close(network.logit_covariance("kronecker"), expected, **EXACT)


def test_a_wide_kronecker_form_is_near_its_dense_matrix():
    torch.manual_seed(0)
    features = with_bias(torch.randn(3020, 400).double() / torch.arange(1, 401).sqrt())
    p = torch.randn(3000, 3).double().softmax(1)
    covariance = KroneckerCovariance.from_statistics(
        KroneckerCovariance.statistics(features[20:], p)
    )
    moments, new = features[20:].T @ features[20:], features[:20]
    dense = [(new @ inverse(b * moments) * new).sum(1) for b in (p * (1 - p)).mean(0)]
    found = covariance.logit_covariance(covariance.project(new), PRIOR)
    assert_close(found, torch.stack(dense, 1), rtol=0.03, atol=0)


def test_the_full_form_is_the_hessian_of_the_loss_less_the_common_shift(network):
    def loss(last):
        # For a last layer, the Hessian is the Gauss-Newton matrix whatever the labels are.
        logits, _ = network.forward(
            [last.view(CLASSES, -1), *network.weights[1:]], network.training
        )
        return torch.nn.functional.cross_entropy(
            logits, torch.arange(40) % CLASSES, reduction="sum"
        )

    hessian = torch.autograd.functional.hessian(loss, network.weights[0].flatten())
    expected = CENTRING @ network.propagated(hessian) @ CENTRING
    assert_close(network.logit_covariance("full"), expected, **EXACT)


@pytest.mark.parametrize("layers", [2, 3])
def test_several_layers_equal_their_dense_matrices(network, layers):
    inner = sum(network.propagated(network.kronecker(depth), depth) for depth in range(1, layers))
    expected = CENTRING @ (network.propagated(network.eq17()) + inner) @ CENTRING
    assert_close(network.logit_covariance("blocks", layers), expected, **EXACT)


@pytest.mark.parametrize("form", COVARIANCES)
def test_every_form_gives_its_statistics_back(network, form):
    posterior = network.posterior(form, layers=2)
    images = network.activations(network.training, 2)
    probabilities = network.forward(network.weights, network.training)[0].softmax(1)
    (jacobian,) = inner_jacobians(images.inner, network.weights)
    expected = [
        COVARIANCES[form].statistics(with_bias(images.features), probabilities),
        InnerCovariance.statistics(jacobian, probabilities),
    ]
    found = [part.statistics_so_far() for part in (posterior.last, *posterior.inner)]
    assert_close(found, expected, **EXACT)


def test_the_recursion_of_eq_18_reaches_the_inverse(network):
    covariance = torch.eye(CLASSES * 7, dtype=torch.float64) / PRIOR
    for rows in network.rows(network.training).flatten(2):
        covariance = demur.update_covariance(covariance, rows)
    assert_close(covariance, inverse(network.eq17()), **EXACT)
