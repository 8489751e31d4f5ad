"""The faults that count against each of a classifier's promises."""

from collections.abc import Sequence
from dataclasses import replace

from demur.bundle.classification import ClassifierManifest
from demur.datasets.labels import UNLABELLED
from demur.evaluation.promises import Evidence, Promise, false_alarms, judge, unjudged
from demur.evaluation.scoring import Scored
from demur.uncertainty.decision import Mask

_ERROR = "accepted answers wrong"


def gather_evidence(manifest: ClassifierManifest, scored: Scored, familiar: Mask) -> list[Evidence]:
    """Return the evidence on each promise.

    Args:
        manifest: The bundle's.
        scored: Independent images that had no part in making it.
        familiar: Which of them are vouched for as familiar.
    """
    blank = scored.labels == UNLABELLED
    flagged = scored.flagged
    evidence = [false_alarms(manifest, scored.unfamiliar[familiar])]

    error_bound = manifest.calibration.error_bound
    if error_bound:
        evidence.append(_count(_ERROR, error_bound, scored.accepted_errors, ~flagged & blank))

    for label, rate in manifest.targets.max_miss.items():
        index = manifest.classes.indices({label})[label]
        as_another = ~flagged & (scored.served.best != index)
        name = f"{label!r} images accepted as another class"
        evidence.append(_count(name, rate, as_another[scored.labels == index], as_another & blank))

    limit = manifest.targets.max_flagged
    if limit:
        evidence.append(_count("images flagged", limit, flagged[familiar], flagged & ~familiar))
    return evidence


def judge_served(evidence: Sequence[Evidence], wrong: Mask, unlabelled: int) -> list[Promise]:
    """Judge from a sample of the accepted answers, which speaks for their error and nothing else.

    Args:
        evidence: One for each promise. Only the names and the promised rates are used.
        wrong: Whether each labelled answer of the sample is wrong.
        unlabelled: How many more answers it has.
    """
    promises = []
    for item in evidence:
        if item.name == _ERROR:
            served = replace(item, faults=wrong.sum(), images=wrong.size, unlabelled=unlabelled)
            promises += judge([served])
        else:
            promises.append(unjudged(item))
    return promises


def _count(name: str, promised: float, faults: Mask, possible_faults: Mask) -> Evidence:
    return Evidence(name, promised, int(faults.sum()), faults.size, int(possible_faults.sum()))
