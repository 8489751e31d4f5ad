"""demur's default method and its baselines, reduced to one shape and measured alike."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from demur.bundle.classification import PAPER_THRESHOLD, ClassifierManifest
from demur.bundle.manifest import Record
from demur.evaluation import metrics
from demur.evaluation.metrics import Labels
from demur.evaluation.scoring import Scored
from demur.tasks.classification.scores import ClassScores
from demur.uncertainty.decision import Floats, Mask, Thresholds, decide

DEFAULT_METHOD = "demur"
_COMPARED_AT_FPR = 0.01


@dataclass(frozen=True)
class Answers(ClassScores):
    """One method's scores for a set, and where its flag cuts."""

    thresholds: Thresholds

    def flagged(self, gamma: float | None = None) -> Mask:
        """Return which answers are flagged, under another confidence threshold if one is given."""
        thresholds = self.thresholds
        if gamma is not None:
            thresholds = thresholds._replace(confidence=gamma)
        return decide(self, thresholds).outlier


class ClassQuality(Record):
    """What became of one class's images."""

    images: int
    flagged: float
    missed: float
    """Accepted as another class."""


class Quality(Record):
    """How well one method does on labelled images."""

    accuracy: float
    flagged: float
    accepted_error: float | None
    nll: float
    ece: float
    aurc: float
    error_auroc: float | None
    classes: dict[str, ClassQuality]


class Detection(Record):
    """How well one method tells a foreign set from the familiar images."""

    auroc: float | None
    caught: float
    """The true positive rate of the OOD score alone, at a false positive rate of 1%."""
    flagged: float
    """As served, for either reason."""


def answers_by_method(scored: Scored, manifest: ClassifierManifest) -> dict[str, Answers]:
    """Return the answers of the default method, and then those of each baseline."""
    gamma = manifest.thresholds.confidence
    thresholds = manifest.thresholds.for_deciding()
    logits = scored.logits.astype(np.float64)
    scaled_logits = logits / manifest.calibration.softmax_temperature
    return {
        DEFAULT_METHOD: Answers(scored.ood_score, scored.familiarity, scored.pmf, thresholds),
        "votes": _baseline(scored.votes, PAPER_THRESHOLD),
        "softmax": _baseline(softmax(logits, axis=1), gamma),
        "scaled softmax": _baseline(softmax(scaled_logits, axis=1), gamma),
    }


def quality(answers: Answers, labels: Labels, names: list[str]) -> Quality:
    """Measure answers against their labels, which are indices into `names`."""
    wrong = answers.pmf.argmax(1) != labels
    flagged = answers.flagged()
    missed = wrong & ~flagged
    doubts = metrics.doubt(answers.pmf)

    classes = {}
    for label in np.unique(labels):
        members = labels == label
        classes[names[label]] = ClassQuality(
            images=int(members.sum()),
            flagged=flagged[members].mean(),
            missed=missed[members].mean(),
        )
    return Quality(
        accuracy=1 - wrong.mean(),
        flagged=flagged.mean(),
        accepted_error=metrics.share(wrong[~flagged]),
        nll=metrics.negative_log_likelihood(answers.pmf, labels),
        ece=metrics.calibration_error(answers.confidence, ~wrong),
        aurc=metrics.risk_curve(doubts, wrong).mean(),
        error_auroc=metrics.auroc(doubts[~wrong], doubts[wrong]),
        classes=classes,
    )


def detection(familiar: Answers, foreign: Answers) -> Detection:
    """Measure one method's flag, with a foreign image as the positive class."""
    return Detection(
        auroc=metrics.auroc(familiar.ood_score, foreign.ood_score),
        caught=metrics.tpr_at_fpr(familiar.ood_score, foreign.ood_score, _COMPARED_AT_FPR),
        flagged=foreign.flagged().mean(),
    )


def _baseline(pmf: Floats, gamma: float) -> Answers:
    """A baseline has no familiarity test, and no OOD score but its own doubt."""
    return Answers(
        ood_score=metrics.doubt(pmf),
        familiarity=np.ones(len(pmf)),
        pmf=pmf,
        thresholds=Thresholds(confidence=gamma),
    )
