import numpy as np
import pytest
from scipy import stats

from demur.errors import DataError
from demur.uncertainty.ood.detector import p_values
from demur.uncertainty.risk_control import (
    THRESHOLD_GRID,
    TooFewImagesError,
    safe_for_error,
    safe_for_flags,
    safe_for_misses,
    upper_bound,
)
from examples import simulation


def test_p_values_count_the_image_and_its_ties():
    reference = np.array([1.0, 2.0, 2.0, 3.0])
    assert p_values(reference, np.array([0, 2, 2.5, 9])).tolist() == [1, 0.8, 0.4, 0.2]
    all_of_them = np.ones(4, bool)
    assert p_values(reference, reference, all_of_them).tolist() == [0.8, 0.6, 0.6, 0.2]


@pytest.mark.parametrize("images", [150, 450, 3000])
def test_false_alarms_stay_within_the_rate(images):
    found = simulation.false_alarms(np.random.default_rng(1).exponential(size=images), 0.01)
    assert 0.007 < found["mean"] <= 0.01 + 3 * found["standard error"]


@pytest.mark.parametrize(("events", "trials"), [(0, 299), (3, 100), (49, 50)])
def test_the_bound_is_clopper_and_pearsons(events, trials):
    exact = stats.binomtest(events, trials, alternative="less").proportion_ci(0.95).high
    assert upper_bound(events, trials) == pytest.approx(exact)


@pytest.mark.parametrize("case", [(0.01, 7000, 1), (0.05, 300, 1), (0.05, 2000, 3)])
def test_the_error_bound_holds_without_refusing_most_answers(case):
    found = simulation.error_bounds(*case)
    assert found["failed"] <= 17
    assert found["refused"] <= 20
    assert found["accepted"] > 0.8 * found["best"]


def test_one_per_cent_takes_299_faultless_answers():
    def safe(images):
        sure = np.full(images, 0.9995)
        return safe_for_error(0.01, sure, np.zeros(images, bool), planning=sure)

    assert safe(299)[-1]
    with pytest.raises(TooFewImagesError):
        safe(298)
    with pytest.raises(TooFewImagesError) as caught:
        safe(100)
    assert caught.value.factor == pytest.approx(2.99, rel=0.02)


def test_a_rate_below_what_the_model_achieves_is_refused_for_any_number_of_images():
    sure = np.ones(1000)
    with pytest.raises(DataError, match=r"10\.00%"):
        safe_for_error(0.05, sure, np.arange(1000) % 10 == 0, planning=sure)


def test_the_bounds_on_misses_and_on_flags_hold():
    # With uniform confidence and every answer wrong, 1 − γ are missed and γ are flagged.
    random, always = np.random.default_rng(0), np.ones(200, bool)
    draws = random.random((200, 200))
    misses = np.array(
        [1 - THRESHOLD_GRID[safe_for_misses(0.28, draw, always)][-1] for draw in draws]
    )
    flags = np.array([THRESHOLD_GRID[safe_for_flags(0.28, draw, ~always)][0] for draw in draws])
    for rates in (misses, flags):
        assert np.sum(rates > 0.28) <= 17
        assert rates.mean() > 0.18
