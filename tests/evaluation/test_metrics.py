import numpy as np
import pytest

from demur.evaluation import metrics


def test_risk_curve_shares_errors_among_ties():
    doubts, wrong = np.array([0.3, 0.1, 0.2, 0.2]), np.array([True, False, False, True])
    assert metrics.risk_curve(doubts, wrong) == pytest.approx([0, 0.5 / 2, 1 / 3, 2 / 4])


def test_auroc_counts_a_tie_as_half():
    assert metrics.auroc(np.array([1.0, 2.0]), np.array([2.0, 3.0])) == 3.5 / 4


def test_the_catch_rate_allows_just_the_stated_false_alarms():
    positives = np.array([196.5, 197.0, 197.5, 300.0])
    assert metrics.tpr_at_fpr(np.arange(200.0), positives, 0.01) == 0.5


def test_calibration_error_weighs_bins_by_their_images():
    confidence, right = np.array([1.0, 1.0, 1.0, 0.5]), np.array([True, True, False, True])
    assert metrics.calibration_error(confidence, right) == pytest.approx(0.75 / 3 + 0.25 * 0.5)


def test_worsening_needs_more_than_chance():
    before = np.arange(100) < 10
    assert not metrics.sign_test(before, before)
    assert not metrics.sign_test(before, np.arange(100) < 14)
    assert metrics.sign_test(before, np.arange(100) < 15)
