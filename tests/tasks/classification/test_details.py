import numpy as np
import pytest

import demur
from demur.datasets.example import Example
from demur.errors import DemurError
from demur.tasks.classification.details import prediction_set


def test_the_logits_gaussian_is_what_the_votes_are_drawn_from(mlp_bundle, mnist):
    answers = demur.load(mlp_bundle).predict_many(
        [e.source for e in mnist[2000:2040]], method="votes", logits=True
    )
    answer = min(answers, key=lambda one: one["confidence"])
    classes, mean, covariance = answer["logits"].values()
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 20_000)
    assert classes == list("0123456789")
    assert np.bincount(draws.argmax(1), minlength=10) / 20_000 == pytest.approx(
        answer["pmf"], abs=0.04
    )


def test_the_spread_lies_around_the_probability(mlp_bundle, mnist):
    answers = demur.load(mlp_bundle).predict_many([e.source for e in mnist[2000:2040]], spread=True)
    best = min(answers, key=lambda one: one["confidence"])["top"][0]
    assert best["spread"][0] < best["probability"] < best["spread"][1]


@pytest.mark.parametrize("coverage", [0.95, 0.99])
def test_sets_meet_their_coverage_over_random_splits(mlp_bundle, mnist, coverage):
    predictor, unseen = demur.load(mlp_bundle), mnist[2000:]
    answers = list(predictor.predict_many([e.source for e in unseen], coverage=coverage))
    held = [e.label in a["prediction_set"] for e, a in zip(unseen, answers, strict=True)]
    assert np.mean(held) == pytest.approx(
        coverage, abs=3 * (coverage * (1 - coverage) / 400) ** 0.5
    )
    assert all(answer["prediction_set"][0] == answer["class"] for answer in answers)

    truths = np.array([a["pmf"][int(e.label)] for e, a in zip(unseen, answers, strict=True)])
    random, shares = np.random.default_rng(0), []
    for _ in range(200):
        calibration, test = np.split(random.permutation(len(unseen)), [199])
        descending = -np.sort(-truths[calibration])
        for row in test[:100]:
            members = prediction_set(np.array(answers[row]["pmf"]), coverage, descending)
            shares.append(int(unseen[row].label) in members)
    assert np.mean(shares) == pytest.approx(coverage, abs=0.006)


def test_sets_need_labels_and_enough_images(mlp_bundle, mnist, tmp_path):
    with pytest.raises(DemurError, match=r"at most 0\.998"):
        demur.load(mlp_bundle).predict(mnist[0].source, coverage=0.9999)
    demur.calibrate_bundle(mlp_bundle, [Example("", e.source) for e in mnist[2000:2200]], tmp_path)
    with pytest.raises(DemurError, match="had labels"):
        demur.load(tmp_path).predict(mnist[0].source, coverage=0.9)
