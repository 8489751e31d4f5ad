"""The report's curves, as plain data for the template to draw."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from demur.evaluation import metrics
from demur.evaluation.classification.methods import Answers
from demur.evaluation.metrics import Labels
from demur.uncertainty.decision import Mask

_THRESHOLDS = [*np.linspace(0, 0.95, 39), 0.96, 0.97, 0.98, 0.99, 0.995, 0.999]
_CURVE_POINTS = 100
_FEWEST_IN_BIN = 5
_MOST_STEPS = 5

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """A line for each method. Both axes are shares, and x runs from 0 to 1."""

    title: str
    x_label: str
    lines: dict[str, Points]
    marker: float | None = None
    """Where on x to draw an upright guide."""
    diagonal: bool = False
    """Whether to draw y = x as a guide."""

    @property
    def ticks(self) -> list[float]:
        """Round values on y that enclose the lines. The axis runs from the first to the last."""
        low, high = self._y_range()
        step = _round_step(high - low)
        first = math.floor(low / step + 1e-9)
        last = math.ceil(high / step - 1e-9)
        return [step * index for index in range(first, last + 1)]

    def _y_range(self) -> tuple[float, float]:
        values = [y for line in self.lines.values() for _, y in line]
        if self.diagonal or not values:
            return 0, 1
        low = min(values)
        high = max(values)
        if low == high:
            return max(0, low - 0.01), min(1, high + 0.01)
        return low, high


def method_charts(methods: dict[str, Answers], labels: Labels, gamma: float) -> list[Chart]:
    """Return the charts that compare the methods, with the threshold in force marked."""

    def lines(curve: Callable[[Answers, Mask], Points]) -> dict[str, Points]:
        curves = {}
        for name, answers in methods.items():
            right = answers.guesses.best == labels
            curves[name] = curve(answers, right)
        return curves

    threshold = "confidence threshold"
    return [
        Chart("Accuracy of accepted answers", threshold, lines(_accuracy), marker=gamma),
        Chart("Share flagged", threshold, lines(_flagged), marker=gamma),
        Chart("Risk: error among the surest answers", "coverage", lines(_risk)),
        Chart("Reliability: accuracy", "confidence", lines(_reliability), diagonal=True),
    ]


def _round_step(span: float) -> float:
    """Return the least of 1, 2 or 5 times a power of ten that crosses a span in a few steps."""
    power: float = 10 ** math.floor(math.log10(span / _MOST_STEPS))
    for multiple in (1, 2, 5):
        if power * multiple * _MOST_STEPS >= span:
            return power * multiple
    return power * 10


def _accuracy(answers: Answers, right: Mask) -> Points:
    points = []
    for gamma in _THRESHOLDS:
        accuracy = metrics.share(right[~answers.flagged(gamma)])
        if accuracy is not None:
            points.append((gamma, accuracy))
    return points


def _flagged(answers: Answers, right: Mask) -> Points:
    return [(gamma, answers.flagged(gamma).mean()) for gamma in _THRESHOLDS]


def _risk(answers: Answers, right: Mask) -> Points:
    risks = metrics.risk_curve(answers.guesses.doubt, ~right)
    coverages = np.linspace(0.05, 1, _CURVE_POINTS)
    counts = np.unique(np.ceil(coverages * len(risks))).astype(int)
    return [(count / len(risks), risks[count - 1]) for count in counts]


def _reliability(answers: Answers, right: Mask) -> Points:
    bins = metrics.reliability(answers.confidence, right)
    shown = bins.counts >= _FEWEST_IN_BIN
    return list(zip(bins.confidence[shown], bins.accuracy[shown], strict=True))
