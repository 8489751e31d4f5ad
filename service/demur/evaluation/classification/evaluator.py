"""The `Evaluator` of classification."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from demur.bundle.classification import ClassifierManifest
from demur.bundle.contents import AnyBundle, ClassifierBundle
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.selection import Selection
from demur.datasets.sets import open_set
from demur.errors import DemurError
from demur.evaluation.classification.comparison import compare
from demur.evaluation.classification.results import measure
from demur.evaluation.classification.running import Runner
from demur.evaluation.classification.served import ServedAnswers, with_plain_labels
from demur.evaluation.classification.verdicts import judge_classifier
from demur.evaluation.protocol import Inputs, Outcome
from demur.evaluation.report.gallery import gallery
from demur.evaluation.report.pages import classifier_page
from demur.runtime.screening import group_near_duplicates
from demur.system.spelling import option


def open_familiar(
    manifest: ClassifierManifest, data: Data, target: Sequence[str], selection: Selection
) -> list[Example]:
    """List a set with its labels.

    Raises:
        DemurError: A column of targets is named.
    """
    if target:
        raise DemurError(
            f"{option('target')} is for regression, and this bundle is a classifier: leave it out. "
            "A table's labels are in its `label` column."
        )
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
        inputs = _with_plain_labels(inputs, manifest.classes)
    runner = _load(bundle, inputs)
    older = None if inputs.older is None else _load(inputs.older, inputs)

    images = group_near_duplicates(runner.extract(inputs.familiar), manifest.input)
    run = runner.run(images, inputs)
    changes = []
    if older is not None:
        older_run = older.run(older.extract(images.examples), inputs)
        changes = compare(older_run, run)

    # An image is listed again with the group that was found for it, and the later entry counts.
    served = ServedAnswers(inputs.served, [*inputs.examples, *images.examples], manifest)
    verdicts = judge_classifier(bundle, run.familiar, served, inputs)
    evaluation = measure(bundle, run.familiar, run.foreign, run.notes, verdicts, changes)

    def render_report() -> str:
        pictures = gallery(manifest, runner.method.head, run.features, run.familiar)
        return classifier_page(manifest, evaluation, run.familiar, pictures)

    return Outcome(evaluation, render_report)


def _with_plain_labels(inputs: Inputs, classes: Classes) -> Inputs:
    return replace(
        inputs,
        examples=with_plain_labels(inputs.examples, classes),
        familiar=with_plain_labels(inputs.familiar, classes),
    )


def _load(bundle: AnyBundle, inputs: Inputs) -> Runner:
    """Load a classifier. A label that it lacks fails here, before the long part."""
    if not isinstance(bundle.manifest, ClassifierManifest):
        raise DemurError(f"{option('against')} compares classifiers only.")
    bundle.manifest.classes.indices_of(inputs.familiar)
    return Runner(cast(ClassifierBundle, bundle), inputs.engine)
