"""Measure a bundle on familiar and foreign images."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from demur.bundle.contents import Bundle
from demur.bundle.locations import HEAD, Location
from demur.bundle.store import read_bundle
from demur.classifier import Classifier
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.labels import FOREIGN, UNLABELLED
from demur.datasets.ledger import one_per_group, overlaps
from demur.datasets.regression_targets import open_regression_set
from demur.datasets.selection import Selection
from demur.datasets.sets import open_set
from demur.errors import DataError, DemurError
from demur.evaluation.comparison import Run, compare
from demur.evaluation.gallery import gallery
from demur.evaluation.promises import (
    Promise,
    blank_note,
    classifier_evidence,
    judge,
    judge_served,
    vouched_for,
)
from demur.evaluation.regression import evaluate_regression
from demur.evaluation.report import regression_report, render
from demur.evaluation.results import Evaluation, RegressionEvaluation, measure
from demur.evaluation.scoring import Scored, score
from demur.evaluation.served import Served, read_served, with_plain_labels
from demur.evaluation.text import regression_figures
from demur.runtime.devices import choose_device
from demur.runtime.features import FeatureExtractor
from demur.runtime.session import Session
from demur.system.atomic import atomic_file

_LABELLED_FOREIGN = f"labelled {FOREIGN}"
_REVIEW_NOTE = (
    "A review table is not a fair sample of all images. The error as served is that of the "
    "recorded answers; the other figures come from running this bundle again, and are not those of "
    "production."
)


def evaluate_bundle(
    bundle: Location | None,
    data: Data,
    *,
    foreign: Location | Sequence[Data] = (),
    against: Location | None = None,
    out: Location | None = None,
    target: Sequence[str] = (),
    exclude: Sequence[str] = (),
    group_by: str | None = None,
    device: str = "auto",
) -> Evaluation | RegressionEvaluation:
    """`against` is an older bundle to compare with, and `out` a file for the HTML report.

    For regression, `target` names a table's columns if they are not headed as at export.
    `exclude` leaves files out of every set, and `group_by` takes the groups of `data` from paths.
    """
    opened, report = read_bundle(bundle), None if out is None else _report_file(Path(out))
    regression = opened.manifest.regression
    selection = Selection(exclude, group_by)
    examples = (
        open_regression_set(data, target or regression.columns or opened.manifest.labels, selection)
        if regression
        else open_set(data, selection)
    )
    recorded = read_served(data)
    reviewed = {answer.image for answer in recorded}
    if recorded:
        examples = with_plain_labels(examples, opened.manifest.classes)
    own, labelled_foreign = _split_foreign(examples)
    ungrouped = Selection(exclude)
    strangers = {
        f"foreign set {number}" if isinstance(images, list) else str(images): [
            replace(example, label=None)
            for example in (
                open_regression_set(images, None, ungrouped)
                if regression
                else open_set(images, ungrouped)
            )
        ]
        for number, images in enumerate(
            [foreign] if isinstance(foreign, str | PathLike) else foreign, 1
        )
    }
    if labelled_foreign:
        strangers[_LABELLED_FOREIGN] = labelled_foreign
    if regression and against is None:
        measured = evaluate_regression(opened, own, strangers, reviewed, choose_device(device))
        if report:
            _write(report, regression_report(opened, regression_figures(measured)))
        return measured
    subject = _Subject(opened, own, device)
    older = None if against is None else _Subject(read_bundle(against), own, device)
    served = Served(recorded, examples, opened.manifest)
    familiar, others = run = subject.run(strangers)
    changes = compare(older.run(strangers), run) if older else []
    unseen = subject.unseen(familiar)
    sample = _independent(unseen, leaving_out=reviewed)
    if all(example.name in reviewed for example in own):
        promises = subject.served_promises(served, unseen)
    else:
        promises = subject.promises(sample)
    if recorded:
        subject.notes += [_REVIEW_NOTE, *served.notes()]
    results = {
        "promises": promises,
        "served": served.errors(),
        "changes": changes,
        "regressed": any(change.verdict == "worse" for change in changes),
        "error_bound": sample.error_bound,
        "notes": subject.notes,
    }
    evaluation = measure(subject.bundle, familiar, others).model_copy(update=results)
    if report:
        pictures = gallery(familiar, subject.observer, subject.classifier)
        _write(report, render(subject.bundle, evaluation, familiar, pictures))
    return evaluation


def _split_foreign(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """The familiar images, and those labelled as foreign."""
    familiar = [example for example in examples if example.label != FOREIGN]
    foreign = [example for example in examples if example.label == FOREIGN]
    if not familiar:
        raise DataError(
            f"Every image of --data is labelled {FOREIGN}, and they are measured against familiar "
            "ones: add a set of those with another --data."
        )
    return familiar, foreign


def _independent(scored: Scored, leaving_out: Collection[str] = ()) -> Scored:
    kept = scored.rows(np.array([e.name not in leaving_out for e in scored.examples], bool))
    return kept.rows(one_per_group(kept))


def _write(report: Path, html: str) -> None:
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(report) as temporary:
            temporary.write_text(html, "utf-8")
    except OSError as error:
        raise DemurError(f"Cannot write {report}: {error.strerror}.") from error


def _report_file(out: Path) -> Path:
    file = out / "evaluation.html" if out.is_dir() or not out.suffix else out
    if file.suffix.lower() not in (".html", ".htm"):
        raise DemurError(f"The report is HTML: give --out a name that ends in .html, not {out}.")
    if (file.parent / HEAD).exists():
        raise DemurError(f"{file.parent} is a bundle: write the report outside it.")
    return file


class _Subject:
    def __init__(self, bundle: Bundle, examples: list[Example], device: str) -> None:
        if bundle.manifest.regression:
            raise DemurError("--against compares classifiers only.")
        bundle.manifest.classes.indices_of(examples)  # Fail before the long part.
        chosen = choose_device(device)
        self.bundle = bundle
        self.classifier = Classifier(bundle.manifest, bundle.arrays, chosen)
        self.observer = FeatureExtractor(bundle.manifest.input, Session(bundle.graph, chosen.index))
        self.notes: list[str] = []
        self._examples = examples

    def run(self, foreign: dict[str, list[Example]]) -> Run:
        familiar = self._score(self._examples, "Familiar")
        fitted = overlaps(familiar, self.bundle.arrays["used.fitting"])
        if fitted.all():
            raise DataError(
                f"The bundle {self.bundle.name} was fitted on these images, or on their groups, "
                "so they would flatter it: evaluate on others."
            )
        if fitted.any():
            self.notes.append(f"Left out {fitted.sum():,} images that the bundle was fitted on.")
        others = {name: self._score(images, "Foreign") for name, images in foreign.items()}
        return familiar.rows(~fitted), others

    def unseen(self, familiar: Scored) -> Scored:
        """Without the images that calibrated the bundle."""
        arrays = self.bundle.arrays
        reused = overlaps(familiar, np.union1d(arrays["used.tuning"], arrays["used.thresholds"]))
        if reused.any():
            self.notes.append(
                f"{reused.sum():,} of these images calibrated the bundle, so the figures may "
                "flatter it, and no bound or verdict rests on those images."
            )
        return familiar.rows(~reused)

    def promises(self, sample: Scored) -> list[Promise]:
        familiar = vouched_for(sample.labels != UNLABELLED)
        self.notes += blank_note(familiar)
        return judge(classifier_evidence(self.bundle.manifest, sample, familiar))

    def served_promises(self, served: Served, unseen: Scored) -> list[Promise]:
        sample = _independent(unseen)
        left_out = {example.name for example in set(self._examples) - set(sample.examples)}
        evidence = classifier_evidence(self.bundle.manifest, sample, np.ones(len(sample), bool))
        return judge_served(evidence, *served.under_promise(left_out))

    def _score(self, examples: list[Example], title: str) -> Scored:
        return score(self.classifier, self.observer.stream(examples, title))
