"""demur's default and its baselines, reduced to one shape and measured alike."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from demur.bundle.classification import PAPER_THRESHOLD
from demur.bundle.manifest import Manifest, Record
from demur.evaluation import metrics
from demur.evaluation.metrics import Floats, Labels, Mask
from demur.evaluation.scoring import Scored

DEFAULT = "demur"
COMPARED_AT = 0.01
"""The false-alarm rate at which catch rates are compared."""


@dataclass(frozen=True)
class Answers:
    pmf: Floats
    threshold: float
    unfamiliar: Mask
    strangeness: Floats

    def flagged(self, threshold: float | None = None) -> Mask:
        gamma = self.threshold if threshold is None else threshold
        return np.asarray((self.pmf.max(1) < gamma) | self.unfamiliar)


class ClassQuality(Record):
    images: int
    flagged: float
    missed: float
    """Accepted as another class."""


class Quality(Record):
    accuracy: float
    flagged: float
    accepted_error: float | None
    nll: float
    ece: float
    aurc: float
    error_auroc: float | None
    classes: dict[str, ClassQuality]


class Detection(Record):
    auroc: float | None
    caught: float
    """By the novelty score alone, with 1% of the familiar images above the same level."""
    flagged: float
    """As served, for either reason."""


def answers_by_method(scored: Scored, manifest: Manifest) -> dict[str, Answers]:
    """The baselines have no novelty score but their own doubt."""
    gamma, logits = manifest.thresholds.confidence, scored.logits.astype(np.float64)
    temperature = manifest.calibration.softmax_temperature if manifest.calibration else 1.0

    def baseline(pmf: Floats, threshold: float) -> Answers:
        return Answers(pmf, threshold, np.zeros(len(pmf), bool), metrics.doubt(pmf))

    return {
        DEFAULT: Answers(scored.pmf, gamma, scored.unfamiliar, scored.ood_score),
        "votes": baseline(scored.votes, PAPER_THRESHOLD),
        "softmax": baseline(softmax(logits, axis=1), gamma),
        "scaled softmax": baseline(softmax(logits / temperature, axis=1), gamma),
    }


def quality(answers: Answers, labels: Labels, names: list[str]) -> Quality:
    wrong, flagged = answers.pmf.argmax(1) != labels, answers.flagged()
    doubts = metrics.doubt(answers.pmf)
    return Quality(
        accuracy=1 - wrong.mean(),
        flagged=flagged.mean(),
        accepted_error=metrics.share(wrong[~flagged]),
        nll=metrics.negative_log_likelihood(answers.pmf, labels),
        ece=metrics.calibration_error(answers.pmf.max(1), ~wrong),
        aurc=metrics.risk_curve(doubts, wrong).mean(),
        error_auroc=metrics.auroc(doubts[~wrong], doubts[wrong]),
        classes={
            names[label]: ClassQuality(
                images=int(np.sum(labels == label)),
                flagged=flagged[labels == label].mean(),
                missed=(wrong & ~flagged)[labels == label].mean(),
            )
            for label in np.unique(labels)
        },
    )


def detection(familiar: Answers, foreign: Answers) -> Detection:
    return Detection(
        auroc=metrics.auroc(familiar.strangeness, foreign.strangeness),
        caught=metrics.caught(familiar.strangeness, foreign.strangeness, COMPARED_AT),
        flagged=foreign.flagged().mean(),
    )
