"""The error of the answers that were served, once a person has labelled their images."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.bundle.classification import ClassifierManifest
from demur.bundle.manifest import Record
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN, UNLABELLED
from demur.errors import DataError
from demur.evaluation.review_tables import ServedAnswer
from demur.system.text import spreadsheet_safe
from demur.uncertainty.decision import Mask
from demur.uncertainty.risk_control import RISK, upper_bound

_CONFIDENCE_DIGITS = 4
"""As many as a review table has."""


class ServedError(Record):
    """The error among the answers that were served as accepted."""

    version: str | None
    """None for all versions together."""
    labelled: int
    blank: int
    wrong: int
    error: float | None
    interval: tuple[float, float] | None
    """Holds the true rate with 95% confidence."""


class ServedAnswers:
    """The accepted answers of review tables, marked against their images' labels.

    Args:
        answers: The tables' rows.
        examples: The images that count. Of several with one name, the last is taken.
        manifest: That of the bundle which is being evaluated.
    """

    def __init__(
        self,
        answers: Sequence[ServedAnswer],
        examples: Sequence[Example],
        manifest: ClassifierManifest,
    ) -> None:
        self._manifest = manifest
        self._examples = {example.name: example for example in examples}
        self._labels = _known_labels(examples, manifest.classes)

        selected = [answer for answer in answers if answer.image in self._examples]
        sound = [answer for answer in selected if not answer.damaged]
        accepted = [answer for answer in sound if answer.accepted and answer.predicted]
        self._damaged = len(selected) - len(sound)
        self._answers = list(dict.fromkeys(accepted))

        guesses = {answer.predicted for answer in self._answers}
        self._guesses = {guess: _class_index(guess, manifest.classes) for guess in guesses}

    def errors(self) -> list[ServedError]:
        """Return the error of each version, in the order in which they appear, and then of all."""
        if not self._answers:
            return []
        by_version: dict[str, list[ServedAnswer]] = {}
        for answer in self._answers:
            by_version.setdefault(answer.version, []).append(answer)
        errors = [self._error(version, answers) for version, answers in by_version.items()]
        return [*errors, self._error(None, self._answers)]

    def notes(self) -> list[str]:
        """Return what a reader must know to trust those errors."""
        notes = []
        blank = len(self._answers) - len(self._labelled(self._answers))
        if blank:
            notes.append(
                f"{blank:,} of {len(self._answers):,} accepted answers have a blank label. "
                "Distrust the error as served until they are filled in, since hard images tend to "
                "be left blank."
            )
        if self._damaged:
            notes.append(f"Left {self._damaged:,} damaged rows out of the error as served.")
        others = [answer for answer in self._answers if not self._is_promised(answer)]
        if others:
            notes.append(
                f"{len(others):,} answers came from another version or with options such as gamma. "
                "They count in the error as served, but this bundle's promise does not cover them."
            )
        return notes

    def under_promise(self, left_out: set[str]) -> tuple[Mask, int]:
        """Return whether each answer under the error bound is wrong, and how many more are blank.

        Args:
            left_out: The images that helped to make the bundle, or are copies of others.
        """
        independent: dict[str, ServedAnswer] = {}
        # Images are named by their hashes, so the first of a group is as good as drawn at random.
        for answer in sorted(self._answers, key=lambda answer: answer.image):
            if self._is_promised(answer) and answer.image not in left_out:
                independent.setdefault(self._group(answer), answer)
        labelled = self._labelled(independent.values())
        return self._wrong(labelled), len(independent) - len(labelled)

    def _error(self, version: str | None, answers: list[ServedAnswer]) -> ServedError:
        labelled = self._labelled(answers)
        wrong = int(self._wrong(labelled).sum())
        error = None
        interval = None
        if labelled:
            error = wrong / len(labelled)
            # Answers for one image, or one group, tend to be wrong together, so they count as one.
            trials = len({self._group(answer) for answer in labelled})
            interval = _clopper_pearson(wrong * trials / len(labelled), trials)
        return ServedError(
            version=version,
            labelled=len(labelled),
            blank=len(answers) - len(labelled),
            wrong=wrong,
            error=error,
            interval=interval,
        )

    def _labelled(self, answers: Iterable[ServedAnswer]) -> list[ServedAnswer]:
        return [answer for answer in answers if answer.image in self._labels]

    def _group(self, answer: ServedAnswer) -> str:
        return self._examples[answer.image].group or Path(answer.image).name

    def _wrong(self, answers: list[ServedAnswer]) -> Mask:
        """A foreign image has no class, so any answer that was accepted for it is wrong."""
        wrong = [self._labels[row.image] != self._guesses[row.predicted] for row in answers]
        return np.array(wrong, bool)

    def _is_promised(self, answer: ServedAnswer) -> bool:
        if answer.version != self._manifest.version or answer.options:
            return False
        # Tables from release 0.1.0 name no options, but a lenient gamma shows in the confidence.
        threshold = round(self._manifest.thresholds.confidence, _CONFIDENCE_DIGITS)
        try:
            return float(answer.confidence.replace(",", ".")) >= threshold
        except ValueError:
            return True


def with_plain_labels(examples: list[Example], classes: Classes) -> list[Example]:
    """Return the examples without the apostrophe of any label that was copied from `predicted`."""
    plain = []
    for example in examples:
        label = _unescaped(example.label, classes) if example.label else example.label
        plain.append(replace(example, label=label))
    return plain


def _unescaped(cell: str, classes: Classes) -> str:
    """Remove the apostrophe of `spreadsheet_safe`, which some spreadsheets keep and some drop."""
    if cell not in classes.names and spreadsheet_safe(cell[1:]) == cell:
        return cell[1:]
    return cell


def _known_labels(examples: Sequence[Example], classes: Classes) -> dict[str, int]:
    """Return the class of each labelled image by name. A foreign image has `UNLABELLED`."""
    labels = {}
    for example, index in zip(examples, classes.indices_of(examples).tolist(), strict=True):
        if index != UNLABELLED or example.label == FOREIGN:
            labels[example.name] = index
    return labels


def _class_index(predicted: str, classes: Classes) -> int | None:
    """Return a recorded answer's class, or None if only another version has it."""
    name = _unescaped(predicted, classes)
    try:
        return classes.indices({name})[name]
    except DataError:
        return None


def _clopper_pearson(events: float, trials: int) -> tuple[float, float]:
    """Return the two-sided 95% interval of a rate."""
    lower = 1 - upper_bound(trials - events, trials, RISK / 2)
    upper = upper_bound(events, trials, RISK / 2)
    return float(lower), float(upper)
