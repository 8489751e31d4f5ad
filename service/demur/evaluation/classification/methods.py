"""demur's default method and its baselines, reduced to one shape and measured alike."""

from dataclasses import dataclass

import numpy as np

from demur.bundle.classification import PAPER_THRESHOLD, ClassifierManifest
from demur.bundle.manifest import Record
from demur.evaluation import metrics
from demur.evaluation.guesses import Guesses
from demur.evaluation.metrics import Labels
from demur.evaluation.scoring import Scored
from demur.uncertainty.decision import Floats, Mask, Scores, Thresholds, decide

DEFAULT_METHOD = "demur"
_COMPARED_AT_FPR = 0.01


@dataclass(frozen=True)
class Answers(Scores):
    """One method's scores for a set, and where its flag cuts."""

    guesses: Guesses
    thresholds: Thresholds

    @property
    def confidence(self) -> Floats:
        return self.guesses.confidence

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
    return {
        DEFAULT_METHOD: Answers(scored.ood_score, scored.familiarity, scored.served, thresholds),
        "votes": _baseline(scored.votes, PAPER_THRESHOLD),
        "softmax": _baseline(scored.softmax, gamma),
        "scaled softmax": _baseline(scored.scaled_softmax, gamma),
    }


def quality(answers: Answers, labels: Labels, names: list[str]) -> Quality:
    """Measure answers against their labels, which are indices into `names`."""
    wrong = answers.guesses.best != labels
    flagged = answers.flagged()
    missed = wrong & ~flagged
    doubts = answers.guesses.doubt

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
        nll=metrics.negative_log_likelihood(answers.guesses.true_probability),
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


def _baseline(guesses: Guesses, gamma: float) -> Answers:
    """A baseline has no familiarity test, and no OOD score but its own doubt."""
    return Answers(
        ood_score=guesses.doubt,
        familiarity=np.ones(len(guesses.best)),
        guesses=guesses,
        thresholds=Thresholds(confidence=gamma),
    )
