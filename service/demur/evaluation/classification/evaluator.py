"""The `Evaluator` of classification."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from demur.bundle.classification import ClassifierManifest
from demur.bundle.contents import AnyBundle, ClassifierBundle
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import one_per_group
from demur.datasets.selection import Selection
from demur.datasets.sets import open_set
from demur.errors import DemurError
from demur.evaluation import samples
from demur.evaluation.classification.comparison import Run, compare
from demur.evaluation.classification.evidence import gather_evidence, judge_served
from demur.evaluation.classification.results import measure
from demur.evaluation.classification.served import ServedAnswers, with_plain_labels
from demur.evaluation.promises import Promise, judge
from demur.evaluation.protocol import Inputs, Outcome
from demur.evaluation.report.gallery import gallery
from demur.evaluation.report.pages import classifier_page
from demur.evaluation.scoring import Scored, Scorer
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.screening import group_near_duplicates
from demur.schema import Options
from demur.system.spelling import option
from demur.tasks.classification.task import Classifier

_REVIEW_NOTE = (
    "A review table is not a fair sample of all images. The error as served is that of the "
    "recorded answers; the other figures come from running this bundle again, and are not those of "
    "production."
)


class _Runner:
    """A classifier's default method, ready to run over whole sets."""

    def __init__(self, bundle: ClassifierBundle, device: torch.device) -> None:
        self.bundle = bundle
        classifier = Classifier(bundle, device)
        self.method = classifier.calibrated
        self._first_stage = classifier.first_stage(Options())
        self.extractor = FeatureExtractor(bundle.manifest.input, self.method.backbone)

    def run(self, familiar: FeatureSet, foreign: dict[str, list[Example]]) -> Run:
        """Score the features of the familiar images, and the images of each foreign set."""
        others = {}
        for name, examples in foreign.items():
            others[name] = self._score(examples, self.extractor.stream(examples, "Foreign"))
        return Run(self._score(familiar.examples, familiar.chunks()), others)

    def _score(self, examples: list[Example], chunks: Iterable[FeatureSet]) -> Scored:
        manifest = self.bundle.manifest
        scored = Scorer.of(self.method, manifest).score_stream(examples, chunks)
        first = self._first_stage
        if first is None:
            return scored
        extractor = FeatureExtractor(manifest.input, first.backbone)
        chunks = extractor.stream(scored.examples, "First stage")
        quick = Scorer.of(first, manifest).score_stream(scored.examples, chunks)
        cascade, _ = scored.after_first_stage(quick, first.passing_on)
        return cascade


def open_familiar(
    manifest: ClassifierManifest, data: Data, target: Sequence[str], selection: Selection
) -> list[Example]:
    """List a set with its labels."""
    return open_set(data, selection)


def open_foreign(data: Data, selection: Selection) -> list[Example]:
    """List a set."""
    return open_set(data, selection)


def evaluate(bundle: ClassifierBundle, inputs: Inputs) -> Outcome:
    """Measure the answers and the flag, beside the baselines and any older bundle.

    Raises:
        DataError: No image is usable, or a label is not a class.
        DemurError: The older bundle is not a classifier.
    """
    manifest = bundle.manifest
    if inputs.served:
        inputs = replace(
            inputs,
            examples=with_plain_labels(inputs.examples, manifest.classes),
            familiar=with_plain_labels(inputs.familiar, manifest.classes),
        )
    runner = _load(bundle, inputs)
    older = None if inputs.older is None else _load(inputs.older, inputs)

    extracted = runner.extractor.extract(inputs.familiar, "Familiar")
    grouped = group_near_duplicates(extracted, manifest.input)
    new, notes = samples.not_fitted(bundle, grouped, inputs.familiar)
    features = grouped.rows(new)
    run = runner.run(features, inputs.foreign)
    changes = []
    if older is not None:
        changes = compare(_run_older(older, grouped.examples, inputs), run)

    unseen, reused_notes = samples.drop_calibrating(bundle, run.familiar)
    notes += reused_notes
    sample = samples.fair_sample(unseen, inputs.reviewed)
    # An image is listed again with the group that was found for it, and the later entry counts.
    served = ServedAnswers(inputs.served, [*inputs.examples, *grouped.examples], manifest)
    if {example.name for example in inputs.familiar} <= inputs.reviewed:
        promises = _served_promises(manifest, served, inputs.familiar, unseen)
    else:
        vouched, blank_notes = samples.vouched_for(sample.labels != UNLABELLED)
        promises = judge(gather_evidence(manifest, sample, vouched))
        notes += blank_notes
    if inputs.served:
        notes += [_REVIEW_NOTE, *served.notes()]

    verdicts = {
        "promises": promises,
        "served": served.errors(),
        "changes": changes,
        "regressed": any(change.verdict == "worse" for change in changes),
        "error_bound": sample.error_bound,
        "notes": notes,
    }
    evaluation = measure(bundle, run.familiar, run.foreign).model_copy(update=verdicts)

    def render_report() -> str:
        pictures = gallery(manifest, runner.method.head, features, run.familiar)
        return classifier_page(manifest, evaluation, run.familiar, pictures)

    return Outcome(evaluation, render_report)


def _load(bundle: AnyBundle, inputs: Inputs) -> _Runner:
    """Load a classifier. A label that it lacks fails here, before the long part."""
    if not isinstance(bundle.manifest, ClassifierManifest):
        raise DemurError(f"{option('against')} compares classifiers only.")
    bundle.manifest.classes.indices_of(inputs.familiar)
    return _Runner(cast(ClassifierBundle, bundle), inputs.device)


def _run_older(older: _Runner, grouped: list[Example], inputs: Inputs) -> Run:
    extracted = older.extractor.extract(grouped, "Familiar")
    new, _ = samples.not_fitted(older.bundle, extracted, inputs.familiar)
    return older.run(extracted.rows(new), inputs.foreign)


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
