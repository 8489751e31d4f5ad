from dataclasses import dataclass

import numpy as np

from demur.uncertainty.decision import Scores, Thresholds, decide


@dataclass(frozen=True)
class ConfidentScores(Scores):
    sureness: np.ndarray

    @property
    def confidence(self):
        return self.sureness


def scores(confidence, familiarity):
    return ConfidentScores(np.zeros(len(confidence)), np.array(familiarity), np.array(confidence))


def around(value):
    return [np.nextafter(value, 0), value, np.nextafter(value, 1)]


def test_a_confidence_at_its_threshold_is_accepted():
    flags = decide(scores(around(0.9), [1, 1, 1]), Thresholds(0.9, 0.01))
    assert flags.ambiguous.tolist() == [True, False, False]
    assert not flags.unfamiliar.any()


def test_a_familiarity_at_its_threshold_is_flagged():
    flags = decide(scores([1, 1, 1], around(0.01)), Thresholds(0.9, 0.01))
    assert flags.unfamiliar.tolist() == [True, True, False]
    assert not flags.ambiguous.any()


def test_either_reason_makes_an_outlier():
    flags = decide(scores([1, 0.5, 1, 0.5], [1, 1, 0.001, 0.001]), Thresholds(0.9, 0.01))
    assert flags.outlier.tolist() == [False, True, True, True]


def test_a_gamma_of_zero_accepts_all_and_of_one_only_certainty():
    answers = scores([0, np.nextafter(1, 0), 1], [1, 1, 1])
    assert decide(answers, Thresholds(confidence=0)).ambiguous.tolist() == [False, False, False]
    assert decide(answers, Thresholds(confidence=1)).ambiguous.tolist() == [True, True, False]


def test_a_test_without_a_threshold_is_not_made():
    worst = scores([0], [0])
    assert np.array(decide(worst, Thresholds(confidence=0.9))).tolist() == [[True], [False]]
    assert np.array(decide(worst, Thresholds(familiarity=0.01))).tolist() == [[False], [True]]
    assert decide(worst, Thresholds()).outlier.tolist() == [False]


def test_a_task_without_a_confidence_is_never_ambiguous():
    flags = decide(Scores(np.zeros(2), np.array([0.01, 0.5])), Thresholds(0.9, 0.01))
    assert flags.ambiguous.tolist() == [False, False]
    assert flags.outlier.tolist() == [True, False]
