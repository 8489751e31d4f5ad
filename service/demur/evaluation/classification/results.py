"""The figures of a classifier."""

from pydantic import Field

from demur.bundle.classification import ClassifierManifest
from demur.bundle.contents import ClassifierBundle
from demur.datasets.labels import UNLABELLED
from demur.evaluation.classification.comparison import Change
from demur.evaluation.classification.methods import (
    Detection,
    Quality,
    answers_by_method,
    detection,
    quality,
)
from demur.evaluation.classification.served import ServedError
from demur.evaluation.classification.verdicts import Verdicts
from demur.evaluation.results import Evaluation, Figures, without_empty
from demur.evaluation.scoring import Scored
from demur.system.text import percent
from demur.tasks.summary import Table


class ClassifierEvaluation(Evaluation):
    """The figures of a classifier's default method, beside those of the baselines."""

    labelled: int
    flagged: float
    error_bound: float | None = None
    """On the error among accepted answers, with 95% confidence; None if none holds."""
    methods: dict[str, Quality]
    foreign: dict[str, dict[str, Detection]]
    """By set, then by method."""
    served: list[ServedError] = Field(default_factory=list)
    """From a review table: for each version, and last for all of them."""
    changes: list[Change] = Field(default_factory=list)
    regressed: bool = False
    """Whether any change from an older bundle is for the worse."""

    @property
    def failed(self) -> bool:
        return super().failed or self.regressed

    def figures(self) -> Figures:
        shares = f"{percent(self.flagged)} flagged, {percent(self.unfamiliar)} unfamiliar"
        sentences = [f"{self.subject}: {shares}.", *self.notes]
        if self.error_bound is not None:
            bound = percent(self.error_bound)
            sentences.append(f"With 95% confidence, at most {bound} of accepted answers are wrong.")

        tables = [*self.verdict_tables(), _quality_table(self.methods)]
        tables += [_detection_table(name, methods) for name, methods in self.foreign.items()]
        tables.append(_change_table(self.changes))
        return Figures(sentences, without_empty(tables))

    def verdict_tables(self) -> list[Table]:
        """Return the error as served, if a review table gave it, and the promises."""
        return without_empty([_served_table(self.served), self.promise_table()])


def measure(
    bundle: ClassifierBundle,
    familiar: Scored,
    foreign: dict[str, Scored],
    notes: list[str],
    verdicts: Verdicts,
    changes: list[Change],
) -> ClassifierEvaluation:
    """Return every method's figures, beside what has been concluded.

    Args:
        bundle: The bundle.
        familiar: Its answers for the familiar images.
        foreign: Those for each foreign set.
        notes: What a reader must know of these images.
        verdicts: Those on its promises.
        changes: How it differs from an older bundle.
    """
    manifest = bundle.manifest
    labelled = familiar.rows(familiar.labels != UNLABELLED)
    return ClassifierEvaluation(
        model={"name": bundle.name, "version": manifest.version},
        images=len(familiar),
        labelled=len(labelled),
        flagged=familiar.flagged.mean(),
        unfamiliar=familiar.unfamiliar.mean(),
        methods=_qualities(labelled, manifest),
        foreign={name: _detections(familiar, other, manifest) for name, other in foreign.items()},
        promises=verdicts.promises,
        error_bound=verdicts.error_bound,
        served=verdicts.served,
        changes=changes,
        regressed=any(change.verdict == "worse" for change in changes),
        notes=notes + verdicts.notes,
    )


def _qualities(labelled: Scored, manifest: ClassifierManifest) -> dict[str, Quality]:
    if len(labelled) == 0:
        return {}
    qualities = {}
    for method, answers in answers_by_method(labelled, manifest).items():
        qualities[method] = quality(answers, labelled.labels, manifest.labels)
    return qualities


def _detections(
    familiar: Scored, foreign: Scored, manifest: ClassifierManifest
) -> dict[str, Detection]:
    negatives = answers_by_method(familiar, manifest)
    positives = answers_by_method(foreign, manifest)
    return {method: detection(negatives[method], positives[method]) for method in positives}


def _served_table(errors: list[ServedError]) -> Table:
    rows: Table = [("Accepted as served", "labelled", "blank", "wrong", "error", "95% interval")]
    for served in errors:
        title = "in all" if served.version is None else f"version {served.version}"
        counts = [f"{count:,}" for count in (served.labelled, served.blank, served.wrong)]
        interval = percent(None)
        if served.interval is not None:
            interval = " to ".join(map(percent, served.interval))
        rows.append((title, *counts, percent(served.error), interval))
    return rows


def _quality_table(methods: dict[str, Quality]) -> Table:
    rows: Table = [("", "accuracy", "flagged", "error if accepted", "NLL", "ECE", "AURC")]
    for method, measured in methods.items():
        shares = map(percent, (measured.accuracy, measured.flagged, measured.accepted_error))
        losses = [f"{loss:.4f}" for loss in (measured.nll, measured.ece, measured.aurc)]
        rows.append((method, *shares, *losses))
    return rows


def _detection_table(name: str, methods: dict[str, Detection]) -> Table:
    rows: Table = [(name, "AUROC", "caught at 1% false alarms", "flagged")]
    for method, found in methods.items():
        rows.append((method, f"{found.auroc:.4f}", percent(found.caught), percent(found.flagged)))
    return rows


def _change_table(changes: list[Change]) -> Table:
    rows: Table = [("Against the older bundle", "before", "after", "")]
    for change in changes:
        shares = (percent(change.before), percent(change.after))
        rows.append((change.measure, *shares, change.verdict_in_words))
    return rows
