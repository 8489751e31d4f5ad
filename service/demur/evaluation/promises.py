"""Whether a set of images bears out what a bundle promises.

Each promise limits the rate of some fault. It is broken if a sound bundle would very rarely give
so many faults, by an exact test. It has held if it is not broken and the images rule out a plainly
worse rate. In between, the images cannot tell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import stats

from demur.bundle.manifest import Manifest, Record
from demur.datasets.labels import UNLABELLED
from demur.evaluation.metrics import Mask
from demur.evaluation.scoring import Scored
from demur.uncertainty.risk_control import upper_bound

FALSE_VERDICT_RISK = 0.01
"""The chance that any promise of a sound bundle is called broken. The promises share it equally."""

ERROR = "accepted answers wrong"

Verdict = Literal["held", "broken", "too few images to tell", "not a fair sample"]


class Promise(Record):
    """A rate that the bundle promises not to exceed, beside what the images showed."""

    name: str
    promised: float
    measured: float | None
    images: int
    """The independent images that the measured rate rests on."""
    verdict: Verdict


@dataclass(frozen=True)
class Evidence:
    """How often a fault occurred among independent images that did not make the bundle."""

    name: str
    promised: float
    faults: float
    """A fraction where a dense output is at fault in some of its places."""
    images: int
    unlabelled: int = 0
    """Further images that may be faults. A verdict must stand whether they are or not."""
    calibration_images: int | None = None
    """Given if the promise is an average over calibration sets of this size."""

    def p_value(self) -> float:
        """The chance that a sound bundle gives at least so many faults."""
        fewer = math.floor(self.faults) - 1
        trials = self.images + self.unlabelled
        if fewer < 0:
            return 1.0
        if self.calibration_images is None:
            return float(stats.binom.sf(fewer, trials, self.promised))
        # One sound bundle's rate is Beta(k, n + 1 − k), with k at most R (n + 1).
        ranks = self.calibration_images + 1
        rank = self.promised * ranks
        return float(stats.betabinom.sf(fewer, trials, rank, ranks - rank))

    def rules_out_plain_breach(self) -> bool:
        """A plain breach has twice the promised odds: for a small rate, twice the rate."""
        plain_breach = 2 * self.promised / (1 + self.promised)
        worst_case = math.ceil(self.faults) + self.unlabelled
        return bool(upper_bound(worst_case, self.images + self.unlabelled) < plain_breach)

    def verdict(self, risk: float) -> Verdict:
        if self.p_value() < risk:
            return "broken"
        if self.rules_out_plain_breach():
            return "held"
        return "too few images to tell"


def judge(evidence: Sequence[Evidence]) -> list[Promise]:
    risk = FALSE_VERDICT_RISK / len(evidence)
    return [
        Promise(
            name=item.name,
            promised=item.promised,
            measured=item.faults / item.images if item.images else None,
            images=item.images,
            verdict=item.verdict(risk),
        )
        for item in evidence
    ]


def unjudged(item: Evidence) -> Promise:
    """For a review table, whose images were chosen by whether they were flagged."""
    return Promise(
        name=item.name, promised=item.promised, measured=None, images=0, verdict="not a fair sample"
    )


def judge_served(evidence: Sequence[Evidence], wrong: Mask, unlabelled: int) -> list[Promise]:
    """A sample of the accepted answers speaks for their error, and for no other promise."""
    promises = []
    for item in evidence:
        if item.name == ERROR:
            served = replace(item, faults=wrong.sum(), images=wrong.size, unlabelled=unlabelled)
            promises += judge([served])
        else:
            promises.append(unjudged(item))
    return promises


def vouched_for(labelled: Mask) -> Mask:
    """The images that count as familiar. Among labelled ones, those left blank are often junk."""
    return labelled if labelled.any() else np.ones_like(labelled)


def blank_note(familiar: Mask) -> list[str]:
    if familiar.all():
        return []
    return [
        f"{np.sum(~familiar):,} images have no label, so they do not count towards the false "
        "alarms. Another promise gets a verdict only if their labels could not change it."
    ]


def false_alarms(manifest: Manifest, unfamiliar: Mask) -> Evidence:
    return Evidence(
        "familiar images called unfamiliar",
        manifest.promised_false_alarms,
        unfamiliar.sum(),
        unfamiliar.size,
        calibration_images=manifest.calibration_images,
    )


def classifier_evidence(manifest: Manifest, scored: Scored, familiar: Mask) -> list[Evidence]:
    """For each promise, from independent images, of which `familiar` are vouched for."""
    labelled = scored.labels != UNLABELLED
    accepted = ~scored.flagged
    targets = manifest.targets
    evidence = [false_alarms(manifest, scored.unfamiliar[familiar])]
    if manifest.calibration and manifest.calibration.error_bound:
        wrong = scored.accepted_errors
        unlabelled = int(np.sum(accepted & ~labelled))
        bound = manifest.calibration.error_bound
        evidence.append(Evidence(ERROR, bound, wrong.sum(), wrong.size, unlabelled))
    for name, rate in targets.max_miss.items():
        index = manifest.classes.indices({name})[name]
        as_another = accepted & (scored.pmf.argmax(1) != index)
        missed = as_another[scored.labels == index]
        unlabelled = int(np.sum(as_another & ~labelled))
        title = f"{name!r} images accepted as another class"
        evidence.append(Evidence(title, rate, missed.sum(), missed.size, unlabelled))
    if targets.max_flagged:
        flagged = scored.flagged[familiar]
        unlabelled = int(np.sum(scored.flagged & ~familiar))
        rate = targets.max_flagged
        evidence.append(Evidence("images flagged", rate, flagged.sum(), flagged.size, unlabelled))
    return evidence
