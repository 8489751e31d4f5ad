"""The report's curves and confusion matrices, as plain data for the template to draw."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.evaluation import metrics
from demur.evaluation.methods import Answers
from demur.evaluation.metrics import Labels

_THRESHOLDS = [*np.linspace(0, 0.95, 39), 0.96, 0.97, 0.98, 0.99, 0.995, 0.999]
_CURVE_POINTS = 100
_FEWEST_IN_BIN = 5
_CLASSES_SHOWN = 20

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """Both axes are shares; x runs from 0 to 1, and y from the first tick to the last."""

    title: str
    x_label: str
    lines: dict[str, Points]
    marker: float | None = None
    diagonal: bool = False

    @property
    def ticks(self) -> list[float]:
        values = [y for line in self.lines.values() for _, y in line]
        low, high = (0, 1) if self.diagonal or not values else (min(values), max(values))
        if low == high:
            low, high = max(0, low - 0.01), min(1, high + 0.01)
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(power * k for k in (1, 2, 5, 10) if power * k * 5 >= high - low)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return [step * index for index in range(first, last + 1)]


@dataclass(frozen=True)
class Confusion:
    names: list[str]
    accepted: NDArray[np.intp]
    """[true, predicted]"""
    flagged: NDArray[np.intp]
    """[true]: the outlier class."""


def charts(methods: dict[str, Answers], labels: Labels, threshold: float) -> list[Chart]:
    def lines(curve: Callable[[Answers, metrics.Mask], Points]) -> dict[str, Points]:
        return {name: curve(a, a.pmf.argmax(1) == labels) for name, a in methods.items()}

    axis = "confidence threshold"
    return [
        Chart("Accuracy of accepted answers", axis, lines(_accuracy), marker=threshold),
        Chart("Share flagged", axis, lines(_flagged), marker=threshold),
        Chart("Risk: error among the surest answers", "coverage", lines(_risk)),
        Chart("Reliability: accuracy", "confidence", lines(_reliability), diagonal=True),
    ]


def _accuracy(answers: Answers, right: metrics.Mask) -> Points:
    shares = ((gamma, metrics.share(right[~answers.flagged(gamma)])) for gamma in _THRESHOLDS)
    return [(gamma, share) for gamma, share in shares if share is not None]


def _flagged(answers: Answers, _: metrics.Mask) -> Points:
    return [(gamma, answers.flagged(gamma).mean()) for gamma in _THRESHOLDS]


def _risk(answers: Answers, right: metrics.Mask) -> Points:
    risks = metrics.risk_curve(metrics.doubt(answers.pmf), ~right)
    counts = np.unique(np.ceil(np.linspace(0.05, 1, _CURVE_POINTS) * len(risks))).astype(int)
    return [(count / len(risks), risks[count - 1]) for count in counts]


def _reliability(answers: Answers, right: metrics.Mask) -> Points:
    bins = zip(*metrics.reliability(answers.pmf.max(1), right), strict=True)
    return [(stated, found) for stated, found, count in bins if count >= _FEWEST_IN_BIN]


def notable_classes(answers: Answers, labels: Labels) -> Labels:
    """All that occur or, of many, those most often involved in a mistake."""
    predicted = answers.pmf.argmax(1)
    involved = np.concatenate([labels, predicted])
    weights = np.tile(predicted != labels, 2) + 1e-6
    ranked = np.argsort(-np.bincount(involved, weights), kind="stable")
    return np.sort(ranked[np.isin(ranked, involved)][:_CLASSES_SHOWN])


def confusion(answers: Answers, labels: Labels, shown: Labels, names: list[str]) -> Confusion:
    """Classes that are not shown share a last row and column."""
    place = np.full(len(names), len(shown))
    place[shown] = np.arange(len(shown))
    true, predicted, flagged = place[labels], place[answers.pmf.argmax(1)], answers.flagged()
    titles = [names[index] for index in shown]
    titles += ["(others)"] * bool(max(true.max(), predicted.max()) == len(shown))
    accepted = np.zeros((len(titles), len(titles)), np.intp)
    np.add.at(accepted, (true[~flagged], predicted[~flagged]), 1)
    return Confusion(titles, accepted, np.bincount(true[flagged], minlength=len(titles)))
