"""The `Evaluator` of regression."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from demur.bundle.contents import RegressionBundle
from demur.bundle.regression import RegressionManifest
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.regression_targets import open_regression_set
from demur.datasets.selection import Selection
from demur.errors import DemurError
from demur.evaluation import samples
from demur.evaluation.protocol import Inputs, Outcome
from demur.evaluation.regression.results import RegressionEvaluation, output_qualities
from demur.evaluation.regression.running import Measured, run
from demur.evaluation.regression.verdicts import judge_regression
from demur.evaluation.report.pages import figures_page
from demur.runtime.screening import group_near_duplicates
from demur.system.spelling import option
from demur.tasks.regression.intervals import IntervalMethod
from demur.tasks.regression.task import Regressor


def open_familiar(
    manifest: RegressionManifest, data: Data, target: Sequence[str], selection: Selection
) -> list[Example]:
    """List a set with its targets, which are headed as at export unless `target` names others."""
    columns = target or manifest.regression.columns or manifest.labels
    return open_regression_set(data, columns, selection)


def open_foreign(data: Data, selection: Selection) -> list[Example]:
    """List a set without reading any targets."""
    return open_regression_set(data, None, selection)


def evaluate(bundle: RegressionBundle, inputs: Inputs) -> Outcome:
    """Measure the errors, the intervals and the flag.

    Raises:
        DataError: No image is usable, or a target does not fit the network's output.
        DemurError: An older bundle is given.
    """
    if inputs.older is not None:
        raise DemurError(f"{option('against')} compares classifiers only.")
    method = Regressor(bundle, inputs.engine).calibrated
    familiar, familiar_notes = _run_familiar(bundle, method, inputs.familiar)
    foreign, foreign_notes = samples.drop_taught(bundle, _run_foreign(method, inputs.foreign))
    promises, promise_notes = judge_regression(bundle, familiar, inputs.reviewed)

    outputs = output_qualities(bundle.manifest.labels, familiar.sums)
    notes = [*familiar_notes, *foreign_notes, *promise_notes]
    if not outputs:
        notes.insert(0, "No targets were found, so only the flags are measured.")
    evaluation = RegressionEvaluation(
        model={"name": bundle.name, "version": bundle.manifest.version},
        images=len(familiar.examples),
        unfamiliar=familiar.unfamiliar.mean(),
        outputs=outputs,
        foreign={name: images.unfamiliar.mean() for name, images in foreign.items()},
        promises=promises,
        notes=notes,
    )
    return Outcome(evaluation, partial(figures_page, bundle, evaluation.figures()))


def _run_familiar(
    bundle: RegressionBundle, method: IntervalMethod, examples: list[Example]
) -> tuple[Measured, list[str]]:
    """Return the answers for the images that the bundle was not fitted on, with their groups."""
    measured = run(method, examples, "Familiar")
    grouped = group_near_duplicates(measured.features, bundle.manifest.input)
    new, notes = samples.not_fitted(bundle, grouped, examples)
    return replace(measured, features=grouped).rows(new), notes


def _run_foreign(method: IntervalMethod, sets: dict[str, list[Example]]) -> dict[str, Measured]:
    return {name: run(method, examples, "Foreign") for name, examples in sets.items()}
