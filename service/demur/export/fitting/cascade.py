"""Decide when a cascade's small network passes an image on to the large one."""

import math
from dataclasses import dataclass

import numpy as np

from demur.bundle.classification import (
    PAPER_THRESHOLD,
    CovarianceFitting,
    FirstStageState,
    Sampling,
)
from demur.bundle.manifest import Flag
from demur.datasets.labels import UNLABELLED
from demur.errors import ModelError
from demur.evaluation.scoring import Scored
from demur.export.backbone.feature_graph import FeatureGraph
from demur.system.spelling import option
from demur.tasks.classification.cascade import is_sure
from demur.uncertainty.decision import Thresholds

LEAST_FAMILIARITY = 0.1
"""Nearly all of the foreign images that a flag misses lie below this, so those are passed on."""
_CONFIDENCES = (PAPER_THRESHOLD, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999, 1.0)
_MAX_FURTHER_ERRORS = 0.005
"""The share of all images that may be accepted wrongly because the small network answered."""
_CHANCE_DISAGREEMENTS = 3


@dataclass(frozen=True)
class FittedFirstStage:
    """A cascade's small network, with its answers on the images that calibrate the whole."""

    backbone: FeatureGraph
    fitting: CovarianceFitting
    sampling: Sampling
    flag: Flag
    state: FirstStageState
    confidence: float
    """Below this it passes an image on."""
    answers: Scored


def choose_confidence(small: Scored, large: Scored) -> float:
    """Return the least confidence at which the small network is about as safe as the large one.

    Args:
        small: The small network's out-of-sample answers.
        large: The large one's, for the same images. Its guess stands for a missing label.

    Raises:
        ModelError: The two networks do not mean the same by their outputs.
    """
    guesses = large.served.best
    small_guesses = small.served.best
    both_sure = np.minimum(small.confidence, large.confidence) >= PAPER_THRESHOLD
    disagreements = np.sum(both_sure & (small_guesses != guesses))
    if disagreements > max(_CHANCE_DISAGREEMENTS, both_sure.sum() / 2):
        raise ModelError(
            f"The two networks are sure of different classes for {disagreements:,} images. With "
            f"{option('then')}, they must have the same classes in the same order."
        )
    truth = np.where(large.labels == UNLABELLED, guesses, large.labels)
    small_errs = small_guesses != truth
    large_errs = (guesses != truth) & ~large.at(PAPER_THRESHOLD).flagged
    for confidence in _CONFIDENCES:
        sure = is_sure(small, Thresholds(confidence, LEAST_FAMILIARITY))
        further_errors = np.sum(small_errs & sure) - np.sum(large_errs & sure)
        if further_errors <= math.ceil(_MAX_FURTHER_ERRORS * len(truth)):
            break
    return confidence
