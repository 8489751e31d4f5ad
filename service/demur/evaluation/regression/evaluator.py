"""The `Evaluator` of regression."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch

from demur.bundle.contents import RegressionBundle
from demur.bundle.manifest import Record
from demur.bundle.regression import RegressionManifest
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.ledger import Digests
from demur.datasets.reading import ImageReader
from demur.datasets.regression_targets import open_regression_set, target_of
from demur.datasets.selection import Selection
from demur.errors import DemurError
from demur.evaluation import samples
from demur.evaluation.promises import Evidence, false_alarms, judge, unjudged
from demur.evaluation.protocol import Inputs, Outcome
from demur.evaluation.report.pages import figures_page
from demur.evaluation.results import Evaluation, Figures, without_empty
from demur.runtime.devices import CPU
from demur.runtime.features import FeatureSet
from demur.runtime.screening import group_near_duplicates
from demur.schema import Options
from demur.system.spelling import option
from demur.system.text import percent
from demur.tasks.regression.intervals import IntervalMethod, IntervalScores
from demur.tasks.regression.task import Regressor
from demur.tasks.summary import Table
from demur.uncertainty.decision import Floats, Mask, decide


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
        outputs: Table = [("", "RMSE", "NLL", "coverage", "interval width")]
        for name, quality in self.outputs.items():
            errors = (f"{quality.rmse:.4g}", f"{quality.nll:.4f}")
            outputs.append((name, *errors, percent(quality.coverage), f"{quality.width:.4g}"))
        foreign: Table = [("Foreign", "flagged")]
        foreign += [(name, percent(share)) for name, share in self.foreign.items()]

        headline = f"{self.subject}: {percent(self.unfamiliar)} unfamiliar."
        tables = without_empty([self.promise_table(), outputs, foreign])
        return Figures([headline, *self.notes], tables)


class _Sums(NamedTuple):
    """For each image and output, sums over the places whose target is known.

    A dense output is too large to keep for a whole set.
    """

    places: Floats
    squared_error: Floats
    nll: Floats
    covered: Floats
    width: Floats


@dataclass(frozen=True)
class _Measured:
    """What is kept of each familiar image."""

    examples: list[Example]
    digests: Digests
    unfamiliar: Mask
    sums: _Sums

    def rows(self, which: Mask) -> Self:
        """Select some images."""
        examples = [self.examples[row] for row in np.flatnonzero(which)]
        sums = _Sums(*(column[which] for column in self.sums))
        return type(self)(examples, self.digests[which], self.unfamiliar[which], sums)


class _Batch(NamedTuple):
    """The served answers for some images, and which of the answers are numbers."""

    features: FeatureSet
    scores: IntervalScores
    unfamiliar: Mask
    finite: Mask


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
    manifest = bundle.manifest
    method = Regressor(bundle, inputs.device).calibrated

    measured, features = _measure(method, inputs.familiar)
    new, fitted_notes = samples.not_fitted(bundle, features, inputs.familiar)
    familiar = measured.rows(new)
    unseen, reused_notes = samples.drop_calibrating(bundle, familiar)
    sample = samples.fair_sample(unseen, inputs.reviewed)
    vouched, blank_notes = samples.vouched_for(np.asarray(sample.sums.places.any(1)))
    evidence = [false_alarms(manifest, sample.unfamiliar[vouched])]
    evidence += _coverage_evidence(manifest, sample.sums)
    if samples.named(familiar, inputs.reviewed).all():
        promises = [unjudged(item) for item in evidence]
    else:
        promises = judge(evidence)

    outputs = _output_qualities(manifest.labels, familiar.sums)
    notes = [*fitted_notes, *reused_notes, *blank_notes]
    if not outputs:
        notes.insert(0, "No targets were found, so only the flags are measured.")
    evaluation = RegressionEvaluation(
        model={"name": bundle.name, "version": manifest.version},
        images=len(familiar.examples),
        unfamiliar=familiar.unfamiliar.mean(),
        outputs=outputs,
        foreign={name: _flagged_share(method, images) for name, images in inputs.foreign.items()},
        promises=promises,
        notes=notes,
    )
    return Outcome(evaluation, partial(figures_page, bundle, evaluation.figures()))


@torch.inference_mode()
def _answer(method: IntervalMethod, examples: list[Example], title: str) -> Iterator[_Batch]:
    """Yield what the service would answer for a set."""
    options = Options()
    reader = ImageReader(examples, method.manifest.input, title)
    for images in reader:
        outputs = method.run_network(images.pixels, options)
        scores = method.score(outputs, options)
        flags = decide(scores, method.thresholds(options))
        reader.note_not_finite(images, scores.finite)
        features = FeatureSet(images.examples, images.digests, outputs.backbone.to(CPU))
        yield _Batch(features, scores, flags.unfamiliar, scores.finite)


def _flagged_share(method: IntervalMethod, examples: list[Example]) -> float:
    flags = [batch.unfamiliar[batch.finite] for batch in _answer(method, examples, "Foreign")]
    return float(np.concatenate(flags).mean())


def _measure(method: IntervalMethod, examples: list[Example]) -> tuple[_Measured, FeatureSet]:
    """Return the answers for the familiar images and their features, with groups found."""
    features = []
    unfamiliar = []
    sums = []
    for batch in _answer(method, examples, "Familiar"):
        features.append(batch.features.rows(batch.finite))
        unfamiliar.append(batch.unfamiliar[batch.finite])
        for row in np.flatnonzero(batch.finite):
            sums.append(_sums(batch.scores, row, batch.features.examples[row]))

    grouped = group_near_duplicates(FeatureSet.joined(features), method.manifest.input)
    columns = [np.array(column) for column in zip(*sums, strict=True)]
    flags = np.concatenate(unfamiliar)
    return _Measured(grouped.examples, grouped.digests, flags, _Sums(*columns)), grouped


def _sums(scores: IntervalScores, row: np.intp, example: Example) -> _Sums:
    """Compare one answer with its target."""
    mean = scores.mean[row]
    variance = scores.variances["calibrated"][row]
    half_width = scores.upper[row] - mean
    error = mean - target_of(example, mean.shape)
    known = ~np.isnan(error)

    def total(values: np.ndarray) -> Floats:
        by_output = np.where(known, values, 0).reshape(len(mean), -1)
        return np.asarray(by_output.sum(1, np.float64))

    return _Sums(
        places=total(known),
        squared_error=total(error**2),
        nll=total((np.log(2 * np.pi * variance) + error**2 / variance) / 2),
        covered=total(np.abs(error) <= half_width),
        width=total(2 * half_width),
    )


def _output_qualities(names: list[str], sums: _Sums) -> dict[str, OutputQuality]:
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


def _coverage_evidence(manifest: RegressionManifest, sums: _Sums) -> list[Evidence]:
    """Return how often each output's target lay outside its interval."""
    evidence = []
    for output, name in enumerate(manifest.labels):
        # The places of a dense output are far from independent, so each image is one trial.
        images = int(np.count_nonzero(sums.places[:, output]))
        places = sums.places[:, output].sum()
        missed = places - sums.covered[:, output].sum()
        item = Evidence(
            name=f"{name!r} outside its interval",
            promised=round(1 - manifest.regression.coverage, 12),
            faults=missed * images / places if images else 0,
            images=images,
            calibration_images=manifest.regression.images,
        )
        evidence.append(item)
    return evidence
