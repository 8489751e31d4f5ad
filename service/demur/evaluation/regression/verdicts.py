"""Judge a regression's promises: its false alarms, and the coverage of each output."""

import numpy as np

from demur.bundle.contents import RegressionBundle
from demur.bundle.regression import RegressionManifest
from demur.evaluation import samples
from demur.evaluation.promises import Evidence, Promise, false_alarms, judge, unjudged
from demur.evaluation.regression.running import Measured
from demur.evaluation.regression.sums import Sums


def judge_regression(
    bundle: RegressionBundle, familiar: Measured, reviewed: set[str]
) -> tuple[list[Promise], list[str]]:
    """Return a verdict on each promise, and notes on the images that did not count.

    Args:
        bundle: The bundle.
        familiar: Its answers for images that it was not fitted on.
        reviewed: The names of those that come from review tables.
    """
    unseen, reused_notes = samples.drop_calibrating(bundle, familiar)
    sample = samples.fair_sample(unseen, reviewed)
    has_target = np.asarray(sample.sums.places.any(1))
    vouched, blank_notes = samples.vouched_for(has_target)

    evidence = [false_alarms(bundle.manifest, sample.unfamiliar[vouched])]
    evidence += _coverage_evidence(bundle.manifest, sample.sums)
    if samples.named(familiar, reviewed).all():
        promises = [unjudged(item) for item in evidence]
    else:
        promises = judge(evidence)
    return promises, reused_notes + blank_notes


def _coverage_evidence(manifest: RegressionManifest, sums: Sums) -> list[Evidence]:
    """Return how often each output's target lay outside its interval."""
    evidence = []
    for output, name in enumerate(manifest.labels):
        # The places of a dense output are far from independent, so each image is one trial.
        images = int(np.count_nonzero(sums.places[:, output]))
        places = sums.places[:, output].sum()
        missed = places - sums.covered[:, output].sum()
        item = Evidence(
            name=f"{name!r} outside its interval",
            promised=round(1 - manifest.regression.coverage, 12),
            faults=missed * images / places if images else 0,
            images=images,
            calibration_images=manifest.regression.images,
        )
        evidence.append(item)
    return evidence
