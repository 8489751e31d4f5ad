"""Judge a classifier's promises, from a fair sample of images or from the answers as served."""

from dataclasses import dataclass, field

import numpy as np

from demur.bundle.classification import ClassifierManifest
from demur.bundle.contents import ClassifierBundle
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import one_per_group
from demur.evaluation import samples
from demur.evaluation.classification.evidence import gather_evidence, judge_served
from demur.evaluation.classification.served import ServedAnswers, ServedError
from demur.evaluation.promises import Promise, judge
from demur.evaluation.protocol import Inputs
from demur.evaluation.scoring import Scored

_REVIEW_NOTE = (
    "A review table is not a fair sample of all images. The error as served is that of the "
    "recorded answers; the other figures come from running this bundle again, and are not those of "
    "production."
)


@dataclass(frozen=True)
class Verdicts:
    """What may be concluded from a set. The images that made a bundle support none of it."""

    promises: list[Promise] = field(default_factory=list)
    error_bound: float | None = None
    served: list[ServedError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def judge_classifier(
    bundle: ClassifierBundle, familiar: Scored, served: ServedAnswers, inputs: Inputs
) -> Verdicts:
    """Return the verdicts on a bundle's promises, and its error as served.

    Args:
        bundle: The bundle.
        familiar: Its answers for images that it was not fitted on.
        served: The recorded answers of any review tables.
        inputs: What the user gave.
    """
    unseen, notes = samples.drop_calibrating(bundle, familiar)
    sample = samples.fair_sample(unseen, inputs.reviewed)
    names = {example.name for example in inputs.familiar}
    if names <= inputs.reviewed:
        promises = _served_promises(bundle.manifest, served, inputs.familiar, unseen)
    else:
        vouched, blank_notes = samples.vouched_for(sample.labels != UNLABELLED)
        promises = judge(gather_evidence(bundle.manifest, sample, vouched))
        notes += blank_notes
    if inputs.served:
        notes += [_REVIEW_NOTE, *served.notes()]
    return Verdicts(promises, sample.error_bound, served.errors(), notes)


def _served_promises(
    manifest: ClassifierManifest, served: ServedAnswers, examples: list[Example], unseen: Scored
) -> list[Promise]:
    """Judge from the recorded answers, where every image comes from a review table."""
    sample = one_per_group(unseen)
    counted = {example.name for example in sample.examples}
    left_out = {example.name for example in examples} - counted
    wrong, blank = served.under_promise(left_out)
    evidence = gather_evidence(manifest, sample, np.ones(len(sample), bool))
    return judge_served(evidence, wrong, blank)
