"""Tune the PMF and set the thresholds, on images that the network never saw.

The images are split. The first part tunes the scores; the second sets thresholds on scores that
are by then frozen, which is what makes the stated rates hold.
"""

import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demur.bundle import Bundle, Location, check_destination, read_bundle, write_bundle
from demur.classifier import Classifier, activations
from demur.errors import DataError
from demur.evaluation.report import calibration_report
from demur.evaluation.scoring import Scored, score
from demur.export.splits import tuning_and_threshold_sets
from demur.export.targets import (
    Evidence,
    confidence_threshold,
    familiarity_threshold,
    parse_targets,
)
from demur.graph.runner import Runner
from demur.images.example import Example
from demur.images.labels import UNLABELLED, label_numbers, some
from demur.images.sets import Data, open_set
from demur.independence import marks, related, representatives
from demur.manifest import Calibration, Sampling, Targets, Thresholds
from demur.observation import Digests, Observed, Observer
from demur.predictor import choose_device
from demur.uncertainty.covariance import with_bias
from demur.uncertainty.novelty import p_values
from demur.uncertainty.predictive import standard_noise
from demur.uncertainty.tempering import fit_temperature, fit_tempering
from demur.uncertainty.thresholds import Mask, upper_bound

_THRESHOLDS_SHOWN = (0.5, 0.8, 0.9, 0.95, 0.99)
_TUNING_SAMPLES = 128
_TUNING_VALUES = 2**25
_FEWEST_IMAGES = 5

log = logging.getLogger("demur")


def calibrate_bundle(
    bundle: Location, data: Data, out: Location, *, device: str = "auto", **targets: Any
) -> Bundle:
    """Tune and set thresholds again, on new images or for new `Targets`. Nothing is refitted."""
    check_destination(Path(out))
    old, chosen_device, examples = read_bundle(bundle), choose_device(device), open_set(data)
    wanted = parse_targets(targets, old.manifest.targets)
    if targets:
        raise TypeError(f"Unknown options: {', '.join(targets)}")
    check_classes(wanted, examples, old.manifest.labels)
    observer = Observer(old.manifest.input, Runner(old.graph, chosen_device.index))
    observed = observe_unseen(observer, examples, old.arrays["used.fitting"], "Calibrating")
    # Images that tuned the bundle before can never set thresholds, so they tune it again.
    tunes = related(observed, old.arrays["used.tuning"])
    drawn = set(tuning_and_threshold_sets(observed.examples)[0])
    if tunes.sum() < len(drawn) / 2 and any(example.label is not None for example in drawn):
        tunes |= [example in drawn for example in observed.examples]
    calibrator = Calibrator(old, chosen_device, observed.rows(tunes))
    new, scored = calibrator.finish(observed.rows(~tunes).chunks(), wanted, len(examples))
    return write_bundle(out, new, partial(calibration_report, scored=scored))


def check_classes(targets: Targets, examples: list[Example], names: list[str]) -> None:
    """Fail before the long part."""
    label_numbers(examples, names)
    if unknown := targets.max_miss.keys() - set(names):
        raise DataError(f"--max-miss names {some(unknown)}, but the classes are {some(names)}.")


def observe_unseen(
    observer: Observer, examples: list[Example], fitted: Digests, title: str
) -> Observed:
    observed = Observed.joined(observer.stream(examples, title))
    return observed.rows(_unused(related(observed, fitted)))


def _unused(used: Mask) -> Mask:
    if np.sum(~used) < _FEWEST_IMAGES:
        raise DataError(
            "The calibration images are also in --data, or share its groups: give images that "
            "neither the network nor the bundle was fitted on."
            if used.any()
            else "There are too few readable calibration images: give at least 20."
        )
    if used.any():
        log.warning("Left out %d images that, or whose groups, were used before.", used.sum())
    return ~used


class Calibrator:
    """Tunes a draft on creation, if `tuning` has labelled images."""

    def __init__(
        self,
        draft: Bundle,
        device: torch.device,
        tuning: Observed,
        honest_weights: Tensor | None = None,
    ) -> None:
        """`honest_weights` stand in for a last layer that was trained on `tuning` too."""
        self._draft, self._device = draft, device
        earlier = draft.manifest.calibration
        self._softmax_temperature = earlier.softmax_temperature if earlier else 1.0
        self._planning = np.empty(0)
        self._tune(tuning, honest_weights)

    def _tune(self, tuning: Observed, honest_weights: Tensor | None) -> None:
        manifest, arrays = self._draft.manifest, self._draft.arrays
        arrays = arrays | {"used.tuning": np.union1d(arrays["used.tuning"], marks(tuning))}
        labels = label_numbers(tuning.examples, manifest.labels)
        rows = [row for row in np.argsort(tuning.digests) if labels[row] != UNLABELLED]
        if rows:
            honest = {} if honest_weights is None else {"weights": honest_weights.cpu().numpy()}
            classifier = Classifier(manifest, arrays | honest, self._device)
            covariance, classes = classifier.covariance, len(manifest.labels)
            per_image = covariance.eigenvectors[0].numel() + classes * _TUNING_SAMPLES
            rows = rows[: _TUNING_VALUES // per_image]
            images = activations(tuning.rows(rows).outputs, classifier.weights)
            projected = covariance.project(with_bias(images.features))
            truth = torch.from_numpy(labels[rows]).to(self._device)
            noise = standard_noise(classes, _TUNING_SAMPLES, seed=0).to(self._device)
            tempering = fit_tempering(
                images.logits, lambda prior: covariance.logit_root(projected, prior), truth, noise
            )
            manifest = manifest.model_copy(update={"sampling": Sampling(**asdict(tempering))})
            self._softmax_temperature = fit_temperature(images.logits, truth)
            tuned = Classifier(manifest, arrays | honest, self._device)
            self._planning = score(tuned, [tuning]).pmf.max(1)
        self._draft = replace(self._draft, manifest=manifest, arrays=arrays)

    def finish(
        self, chunks: Iterable[Observed], targets: Targets, supplied: int
    ) -> tuple[Bundle, Scored]:
        """The bundle and its answers. `supplied` is the number of images that the user gave."""
        manifest, arrays = self._draft.manifest, self._draft.arrays
        classifier = Classifier(manifest, arrays, self._device)
        scored = score(classifier, chunks)
        arrays = arrays | {"used.thresholds": marks(scored)}
        used = np.union1d(arrays["used.fitting"], arrays["used.tuning"])
        scored = scored.rows(_unused(related(scored, used)))
        scored = scored.rows(representatives(scored))
        rate = familiarity_threshold(targets.false_alarm_rate, len(scored), supplied)
        reference = np.sort(scored.strangeness)
        familiarity = p_values(reference, scored.strangeness, among_them=True)
        evidence = Evidence(
            scored.pmf.max(1), scored.pmf.argmax(1), scored.labels, familiarity <= rate
        )
        gamma = confidence_threshold(targets, evidence, self._planning, manifest.labels, supplied)
        results = {
            "thresholds": Thresholds(confidence=gamma, familiarity=rate),
            "targets": targets,
            "calibration": self._summary(evidence, targets, gamma),
        }
        bundle = replace(
            self._draft,
            manifest=manifest.model_copy(update=results),
            arrays=arrays | {"reference": reference},
        )
        ambiguous, unfamiliar = evidence.confidence < gamma, evidence.unfamiliar
        return bundle, replace(
            scored, familiarity=familiarity, ambiguous=ambiguous, unfamiliar=unfamiliar
        )

    def _summary(self, evidence: Evidence, targets: Targets, gamma: float) -> Calibration:
        labelled, wrong = evidence.labels != UNLABELLED, evidence.accepted_errors(gamma)
        bound = targets.max_error
        # A threshold that these images chose cannot also be vouched for by them.
        if not (bound or targets.max_miss or targets.max_flagged) and wrong.size:
            bound = float(upper_bound(wrong.sum(), wrong.size))
        right = (evidence.predicted == evidence.labels)[labelled]
        return Calibration(
            images=len(labelled),
            labelled=right.size,
            accuracy=float(right.mean()) if right.size else None,
            error_bound=bound,
            operating_points=list(
                map(evidence.operating_point, sorted({gamma, *_THRESHOLDS_SHOWN}))
            ),
            softmax_temperature=self._softmax_temperature,
        )
