"""The error of the answers that were served, as the tables of `--review-dir` recorded them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from demur.bundle.manifest import Manifest, Record
from demur.datasets.example import Example
from demur.datasets.joining import Data, parts_of
from demur.datasets.labels import FOREIGN, UNLABELLED, Classes
from demur.datasets.tables import TABLE_SUFFIXES, Table
from demur.errors import DataError
from demur.evaluation.metrics import Mask
from demur.system.text import spreadsheet_safe
from demur.uncertainty.risk_control import RISK, upper_bound

_CONFIDENCE_DIGITS = 4


class ServedError(Record):
    """Of the answers that were served as accepted."""

    version: str | None
    """None for all versions together."""
    labelled: int
    blank: int
    wrong: int
    error: float | None
    interval: tuple[float, float] | None
    """Holds the true rate with 95% confidence."""


@dataclass(frozen=True)
class ServedAnswer:
    """A row of a review table."""

    image: str
    predicted: str
    confidence: str
    accepted: bool
    version: str
    options: str
    damaged: bool
    """Release 0.1.0 could join two rows on a full disk, and then their cells mean nothing."""


def read_served(data: Data) -> list[ServedAnswer]:
    """The rows of those sets that are review tables."""
    answers = []
    for part in parts_of(data):
        if isinstance(part, list):
            continue
        path = Path(part)
        if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
            table = Table(path)
            if table.all_headed("reasons") and table.all_headed("version"):
                answers += [_answer(table, cells) for _, cells in table.body]
    return answers


def _answer(table: Table, cells: list[str]) -> ServedAnswer:
    def cell(heading: str) -> str:
        return table.cell(cells, table.headed(heading))

    return ServedAnswer(
        image=str(table.beside(table.cell(cells, table.file))),
        predicted=cell("predicted"),
        confidence=cell("confidence"),
        accepted=not cell("reasons"),
        version=cell("version"),
        options=cell("options"),
        damaged=any(cells[len(table.header) :]) or not cell("version"),
    )


def with_plain_labels(examples: list[Example], classes: Classes) -> list[Example]:
    """A label that was copied from the column `predicted` may have its apostrophe."""
    return [
        replace(example, label=_unescaped(example.label, classes)) if example.label else example
        for example in examples
    ]


def _unescaped(cell: str, classes: Classes) -> str:
    """Without the apostrophe of `spreadsheet_safe`, which some spreadsheets keep and some drop."""
    if cell not in classes.names and spreadsheet_safe(cell[1:]) == cell:
        return cell[1:]
    return cell


class Served:
    """The accepted answers of review tables, marked against the labels of `examples`."""

    def __init__(
        self, answers: Sequence[ServedAnswer], examples: Sequence[Example], manifest: Manifest
    ) -> None:
        self._manifest = manifest
        self._examples = {example.name: example for example in examples}
        selected = [answer for answer in answers if answer.image in self._examples]
        self._damaged = sum(answer.damaged for answer in selected)
        usable = (a for a in selected if a.accepted and a.predicted and not a.damaged)
        self._answers = list(dict.fromkeys(usable))
        numbers = manifest.classes.indices_of(examples).tolist()
        self._labels: dict[str, int] = {
            example.name: number
            for example, number in zip(examples, numbers, strict=True)
            if number != UNLABELLED or example.label == FOREIGN
        }
        guesses = {answer.predicted for answer in self._answers}
        self._guesses = {guess: self._class_index(guess) for guess in guesses}

    def errors(self) -> list[ServedError]:
        """For each version, in the order in which they appear, and then in all."""
        if not self._answers:
            return []
        by_version: dict[str, list[ServedAnswer]] = {}
        for answer in self._answers:
            by_version.setdefault(answer.version, []).append(answer)
        errors = [self._error(version, answers) for version, answers in by_version.items()]
        return [*errors, self._error(None, self._answers)]

    def notes(self) -> list[str]:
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
        others = sum(not self._is_promised(answer) for answer in self._answers)
        if others:
            notes.append(
                f"{others:,} answers came from another version or with options such as gamma. "
                "They count in the error as served, but this bundle's promise does not cover them."
            )
        return notes

    def under_promise(self, left_out: set[str]) -> tuple[Mask, int]:
        """Whether each answer that the error bound covers is wrong, and how many more are blank.

        `left_out` names the images that helped to make the bundle, or are copies of others.
        """
        independent: dict[str, ServedAnswer] = {}
        # Images are named by their hashes, so the first of a group is as good as drawn at random.
        for answer in sorted(self._answers, key=lambda answer: answer.image):
            if self._is_promised(answer) and answer.image not in left_out:
                independent.setdefault(self._group(answer), answer)
        labelled = self._labelled(independent.values())
        wrong = np.array([self._is_wrong(answer) for answer in labelled], bool)
        return wrong, len(independent) - len(labelled)

    def _error(self, version: str | None, answers: list[ServedAnswer]) -> ServedError:
        labelled = self._labelled(answers)
        wrong = sum(self._is_wrong(answer) for answer in labelled)
        error = None
        interval = None
        if labelled:
            error = wrong / len(labelled)
            # Answers for one image, or one group, tend to be wrong together, so they count as one.
            trials = len({self._group(answer) for answer in labelled})
            events = wrong * trials / len(labelled)
            lower = 1 - upper_bound(trials - events, trials, RISK / 2)
            interval = (float(lower), float(upper_bound(events, trials, RISK / 2)))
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

    def _is_wrong(self, answer: ServedAnswer) -> bool:
        """A foreign image has no class, so any answer that was accepted for it is wrong."""
        return self._labels[answer.image] != self._guesses[answer.predicted]

    def _class_index(self, predicted: str) -> int | None:
        """None for a class that only another version has."""
        classes = self._manifest.classes
        name = _unescaped(predicted, classes)
        try:
            return classes.indices({name})[name]
        except DataError:
            return None

    def _is_promised(self, answer: ServedAnswer) -> bool:
        if answer.version != self._manifest.version or answer.options:
            return False
        # Tables from release 0.1.0 name no options, but a lenient gamma shows in the confidence.
        threshold = round(self._manifest.thresholds.confidence, _CONFIDENCE_DIGITS)
        try:
            return float(answer.confidence.replace(",", ".")) >= threshold
        except ValueError:
            return True
