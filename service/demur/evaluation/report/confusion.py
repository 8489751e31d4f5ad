"""The report's confusion matrices, as plain data for the template to draw."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.evaluation.classification.methods import DEFAULT_METHOD, Answers
from demur.evaluation.metrics import Labels

_CLASSES_SHOWN = 20


@dataclass(frozen=True)
class ConfusionMatrix:
    """Counts of images. The classes that are not shown share a last row and column."""

    names: list[str]
    accepted: NDArray[np.intp]
    """[true, predicted]"""
    flagged: NDArray[np.intp]
    """[true]: the outlier class."""


def confusion_matrices(
    methods: dict[str, Answers], labels: Labels, names: list[str]
) -> dict[str, ConfusionMatrix]:
    """Return a matrix for each method. All show the same classes."""
    shown = _notable_classes(methods[DEFAULT_METHOD], labels)
    return {method: _matrix(answers, labels, shown, names) for method, answers in methods.items()}


def _notable_classes(answers: Answers, labels: Labels) -> Labels:
    """Return all the classes that occur or, of many, those most often involved in a mistake."""
    predicted = answers.guesses.best
    involved = np.concatenate([labels, predicted])
    # The small weight of a right answer breaks ties in favour of the commoner class.
    weights = np.tile(predicted != labels, 2) + 1e-6
    ranked = np.argsort(-np.bincount(involved, weights), kind="stable")
    occurring = ranked[np.isin(ranked, involved)]
    return np.sort(occurring[:_CLASSES_SHOWN])


def _matrix(answers: Answers, labels: Labels, shown: Labels, names: list[str]) -> ConfusionMatrix:
    others = len(shown)
    places = np.full(len(names), others)
    places[shown] = np.arange(len(shown))
    true = places[labels]
    predicted = places[answers.guesses.best]

    titles = [names[index] for index in shown]
    if others in true or others in predicted:
        titles.append("(others)")

    flagged = answers.flagged()
    accepted = np.zeros((len(titles), len(titles)), np.intp)
    np.add.at(accepted, (true[~flagged], predicted[~flagged]), 1)
    return ConfusionMatrix(titles, accepted, np.bincount(true[flagged], minlength=len(titles)))
