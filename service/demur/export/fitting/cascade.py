"""Decide when a cascade's small network passes an image on to the large one."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from demur.bundle.classification import (
    PAPER_THRESHOLD,
    ClassifierThresholds,
    CovarianceFitting,
    FirstStageState,
    Sampling,
)
from demur.bundle.manifest import Flag
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.errors import ModelError
from demur.evaluation.scoring import Scored, Scorer
from demur.export.backbone.feature_graph import FeatureGraph
from demur.system.spelling import option
from demur.tasks.classification.cascade import is_sure
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.decision import Thresholds

_LEAST_FAMILIARITY = 0.1
"""Nearly all of the foreign images that a flag misses lie below this, so those are passed on."""
_CONFIDENCES = (PAPER_THRESHOLD, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999, 1.0)
_MAX_FURTHER_ERRORS = 0.002
"""The share of all images that may be accepted wrongly because the small network answered."""
_MAX_FOREIGN_ANSWERED = 0.005
_CHANCE_DISAGREEMENTS = 3


@dataclass(frozen=True)
class FittedFirstStage:
    """A cascade's small network, with its answers on the images that calibrate the whole."""

    backbone: FeatureGraph
    fitting: CovarianceFitting
    sampling: Sampling
    flag: Flag
    state: FirstStageState
    passing_on: ClassifierThresholds
    """It passes on an image that these would flag."""
    answers: Scored

    def wary_of(self, foreign: list[Example], classes: Classes, device: torch.device) -> Self:
        """Return this stage, passing on more if need be so that it answers for no foreign image.

        Its flag must not have learnt from them, or they would say nothing of others like them.
        """
        if not foreign:
            return self
        unlabelled = [replace(example, label=None) for example in foreign]
        answers = answer_by(self.backbone, self.state, self.sampling, classes, unlabelled, device)
        answered = np.sort(answers.familiarity[is_sure(answers, self.passing_on.for_deciding())])
        allowed = math.floor(_MAX_FOREIGN_ANSWERED * len(answers))
        if len(answered) <= allowed:
            return self
        return self.passing_on_up_to(float(answered[-1 - allowed]))

    def passing_on_up_to(self, familiarity: float) -> Self:
        """Return this stage, passing on at least every image that is no more familiar than this."""
        passing_on = ClassifierThresholds(
            confidence=self.passing_on.confidence,
            familiarity=max(familiarity, self.passing_on.familiarity),
        )
        return replace(self, passing_on=passing_on)


def answer_by(
    backbone: FeatureGraph,
    state: FirstStageState,
    sampling: Sampling,
    classes: Classes,
    examples: list[Example],
    device: torch.device,
) -> Scored:
    """Return a small network's answers for images that it never saw."""
    head = LaplaceHead(state.posterior, sampling, device)
    scorer = Scorer(head, state.detector, Thresholds(), classes, softmax_temperature=1.0)
    return scorer.score_stream(examples, backbone.extractor(device).stream(examples, "First stage"))


def least_familiarity(false_alarm_rate: float) -> float:
    """Return the familiarity up to which the small network passes every image on.

    Only the large network calls an image unfamiliar, so its false-alarm rate bounds the whole's.
    """
    return max(_LEAST_FAMILIARITY, false_alarm_rate)


def choose_thresholds(small: Scored, large: Scored, familiarity: float) -> ClassifierThresholds:
    """Return the least confidence at which the small network is about as safe as the large one.

    Args:
        small: The small network's out-of-sample answers.
        large: The large one's, for the same images. Its guess stands for a missing label.
        familiarity: The other threshold.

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
    # One is always allowed, since it may be a wrong label.
    allowed = max(1, _MAX_FURTHER_ERRORS * len(truth))
    for confidence in _CONFIDENCES:
        sure = is_sure(small, Thresholds(confidence, familiarity))
        further_errors = np.sum(small_errs & sure) - np.sum(large_errs & sure)
        if further_errors <= allowed:
            break
    return ClassifierThresholds(confidence=confidence, familiarity=familiarity)
