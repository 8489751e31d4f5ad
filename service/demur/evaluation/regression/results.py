"""The figures of a regression."""

import numpy as np

from demur.bundle.manifest import Record
from demur.evaluation.regression.sums import Sums
from demur.evaluation.results import Evaluation, Figures, without_empty
from demur.system.text import percent
from demur.tasks.summary import Table


class OutputQuality(Record):
    """How good one output's estimates and intervals are."""

    rmse: float
    nll: float
    """Of a Gaussian with the calibrated variance."""
    coverage: float
    width: float


class RegressionEvaluation(Evaluation):
    """The figures of a regression."""

    outputs: dict[str, OutputQuality]
    foreign: dict[str, float]
    """The share of each set that was flagged."""

    def figures(self) -> Figures:
        headline = f"{self.subject}: {percent(self.unfamiliar)} unfamiliar."
        tables = [self.promise_table(), _output_table(self.outputs), _foreign_table(self.foreign)]
        return Figures([headline, *self.notes], without_empty(tables))


def output_qualities(names: list[str], sums: Sums) -> dict[str, OutputQuality]:
    """Return the figures of each output that has any targets."""
    qualities = {}
    for output, name in enumerate(names):
        places = sums.places[:, output].sum()
        if places == 0:
            continue
        qualities[name] = OutputQuality(
            rmse=np.sqrt(sums.squared_error[:, output].sum() / places),
            nll=sums.nll[:, output].sum() / places,
            coverage=sums.covered[:, output].sum() / places,
            width=sums.width[:, output].sum() / places,
        )
    return qualities


def _output_table(outputs: dict[str, OutputQuality]) -> Table:
    rows: Table = [("", "RMSE", "NLL", "coverage", "interval width")]
    for name, quality in outputs.items():
        errors = (f"{quality.rmse:.4g}", f"{quality.nll:.4f}")
        rows.append((name, *errors, percent(quality.coverage), f"{quality.width:.4g}"))
    return rows


def _foreign_table(foreign: dict[str, float]) -> Table:
    rows: Table = [("Foreign", "flagged")]
    for name, share in foreign.items():
        rows.append((name, percent(share)))
    return rows
