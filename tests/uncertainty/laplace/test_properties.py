import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from demur.uncertainty.laplace.covariance import COVARIANCES, with_bias
from demur.uncertainty.laplace.predictive import mean_softmax, standard_noise, vote_shares
from demur.uncertainty.ood.detector import p_values
from demur.uncertainty.risk_control import upper_bound


def tensors(shape, low, high, dtype=np.float32):
    return arrays(dtype, shape, elements=st.floats(low, high, width=32)).map(torch.from_numpy)


gaussians = st.sampled_from([2, 10, 70]).flatmap(
    lambda classes: st.tuples(tensors((3, classes), -1e4, 1e4), tensors((3, classes), 0, 1e3))
)


@given(gaussians, st.sampled_from([mean_softmax, vote_shares]))
def test_any_gaussian_gives_a_pmf_that_ignores_its_batch(gaussian, method):
    mean, std = gaussian
    noise = standard_noise(mean.shape[1], 50, seed=0)
    pmf = method(mean, std, noise)
    assert (pmf >= 0).all()
    assert pmf.sum(1).numpy() == pytest.approx(1, abs=1e-4)
    assert method(mean[1:2], std[1:2], noise).numpy() == pytest.approx(pmf[1:2].numpy(), abs=1e-5)


@given(tensors((2, 70), -30, 30), st.integers(2, 70))
def test_without_variance_the_pmf_is_the_softmax(logits, classes):
    logits = logits[:, :classes]
    pmf = mean_softmax(logits, torch.zeros_like(logits), standard_noise(classes, 10, seed=0))
    assert pmf.numpy() == pytest.approx(logits.softmax(1).numpy(), abs=1e-5)


@given(
    tensors((12, 4), -50, 50, np.float64),
    tensors((12, 3), -30, 30, np.float64),
    st.sampled_from(["blocks", "full"]),
)
def test_more_images_never_add_variance(features, logits, form):
    kind, features = COVARIANCES[form], with_bias(features)

    def variances(images):
        statistics = kind.statistics(features[:images], logits[:images].softmax(1))
        covariance = kind.from_statistics(statistics)
        found = covariance.logit_covariance(covariance.project(features), 1.0)
        return found if found.dim() == 2 else found.diagonal(0, 1, 2)

    assert (variances(12) >= 0).all()
    assert (variances(12) <= variances(6) * (1 + 1e-6) + 1e-9).all()


@given(arrays(np.float64, st.integers(2, 60), elements=st.integers(0, 20)), st.floats(0, 1))
def test_p_values_bound_false_alarms_even_with_ties(scores, rate):
    left_out = [
        p_values(np.sort(np.delete(scores, row)), scores[row : row + 1])[0]
        for row in range(len(scores))
    ]
    assert np.mean(np.array(left_out) <= rate) <= rate


@given(st.integers(1, 5000), st.floats(0, 1))
def test_an_error_bound_is_above_the_share_seen_and_falls_with_evidence(trials, share):
    errors = int(share * trials)
    assert (
        errors / trials <= upper_bound(2 * errors, 2 * trials) <= upper_bound(errors, trials) <= 1
    )
