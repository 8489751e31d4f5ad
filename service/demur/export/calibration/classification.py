"""Set a bundle's thresholds, on images that the network never saw.

The images are split. The first part tunes the scores; the second sets thresholds on scores that
are by then frozen, which is what makes the stated rates hold.
"""

import logging
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from demur.bundle.manifest import (
    MOST_CLASSES_COUNTED,
    Calibration,
    Guarantees,
    OperatingPoint,
    Strays,
    Thresholds,
)
from demur.bundle.serialisation import from_arrays
from demur.bundle.store import Bundle, Location, write_bundle
from demur.classifier import Classifier
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import Images, marks, one_per_group, overlaps
from demur.errors import DataError
from demur.evaluation.metrics import share
from demur.evaluation.report import calibration_report
from demur.evaluation.scoring import Scored, score
from demur.export.calibration.guarantees import (
    check_targets,
    confidence_threshold,
    familiarity_threshold,
)
from demur.export.fitting.splits import Supply, familiar_rows, rows_among, tuning_and_threshold_sets
from demur.export.fitting.tuning import Tuned, as_tuned, tune
from demur.runtime.features import Digests, FeatureExtractor, FeatureSet
from demur.runtime.screening import Geometry, log_strays, screen
from demur.uncertainty.ood.score import BLANK_SCORE, OODScore, p_values
from demur.uncertainty.ood.strays import far_out
from demur.uncertainty.risk_control import Floats, Mask

_THRESHOLDS_SHOWN = (0.5, 0.8, 0.9, 0.95, 0.99)
_FEWEST_IMAGES = 5
_SUSPICIOUSLY_UNFAMILIAR = 0.2
_USES = ("fitting", "tuning")

log = logging.getLogger("demur")


def recalibrate(
    bundle: Bundle,
    observer: FeatureExtractor,
    examples: list[Example],
    targets: Guarantees,
    device: torch.device,
    out: Location,
) -> Bundle:
    check_targets(targets, bundle.manifest.classes)
    observed, supply = observe_for_calibration(bundle, observer, examples)
    fitted, tuned_before = (overlaps(observed, bundle.arrays[f"used.{use}"]) for use in _USES)
    unseen = unused(observed, fitted)
    drawn = set(tuning_and_threshold_sets(observed.rows(unseen).examples)[0])
    if np.sum(tuned_before & fitted) >= len(drawn) / 2:
        # These tuned a new head and then trained it. What they showed still stands.
        tunes = tuned_before & fitted
        tuned = as_tuned(bundle, observed.rows(tunes), device)
    else:
        # Images that tuned the bundle before can never set thresholds, so they tune it again.
        tunes = tuned_before & unseen
        if tunes.sum() < len(drawn) / 2 and any(example.label is not None for example in drawn):
            tunes |= [example in drawn for example in observed.examples]
        tuned = tune(bundle, observed.rows(tunes & ~rows_among(observed, supply.strays)), device)
    new, scored = calibrated(tuned, observed.rows(unseen & ~tunes), targets, supply, device)
    earlier, known = bundle.manifest.calibration, scored.labels != UNLABELLED
    if earlier and earlier.accuracy and known.any():
        accuracy = np.mean(scored.logits.argmax(1)[known] == scored.labels[known])
        if accuracy < earlier.accuracy / 3:
            raise DataError(
                f"The network is right on {accuracy:.1%} of these images, and was on "
                f"{earlier.accuracy:.1%} of those before: check their labels."
            )
    return write_with_report(out, new, scored)


def observe_for_calibration(
    bundle: Bundle, observer: FeatureExtractor, examples: list[Example]
) -> tuple[FeatureSet, Supply]:
    classes = None if bundle.manifest.regression else bundle.manifest.classes
    familiar, blank_rows = familiar_rows(examples, classes)
    observed = FeatureSet.joined(observer.stream(familiar, "Calibrating"))
    novelty = from_arrays(OODScore, "novelty", bundle.arrays, torch.device("cpu"))
    screened = screen(observed, Geometry(bundle.manifest.input, novelty.tap_widths))
    return screened.images, Supply(len(examples), blank_rows, screened.strays)


def calibrated(
    tuned: Tuned, held_out: FeatureSet, targets: Guarantees, supply: Supply, device: torch.device
) -> tuple[Bundle, Scored]:
    """The bundle, and its answers on the images that set its thresholds."""
    manifest, arrays = tuned.draft.manifest, tuned.draft.arrays
    scored = score(Classifier(manifest, arrays, device), held_out.chunks())
    if manifest.calibration and (strange := scored.unfamiliar.mean()) > _SUSPICIOUSLY_UNFAMILIAR:
        log.warning(
            "%.0f%% of these images were unfamiliar; now their kind will pass.", 100 * strange
        )
    # Images cannot vouch for a threshold that they chose, or that a user chose by their figures.
    looked_at = manifest.calibration and overlaps(scored, arrays["used.thresholds"]).any()
    chosen = targets.choose_gamma or bool(looked_at and targets.gamma is not None)
    arrays = arrays | {"used.thresholds": marks(scored)}
    used = np.concatenate([arrays[f"used.{use}"] for use in _USES])
    scored = scored.rows(unused(scored, overlaps(scored, used)))
    scored = scored.rows(one_per_group(scored))

    stray = stray_rows(scored.examples, scored.strangeness, supply)
    arrays["reference"] = np.sort(scored.strangeness[~stray])
    rate = familiarity_threshold(targets.false_alarm_rate, len(arrays["reference"]), supply.images)
    known = scored.labels != UNLABELLED
    arrays["true_probabilities"] = -np.sort(-scored.pmf[known, scored.labels[known]]).astype(
        np.float32
    )
    familiarity = p_values(arrays["reference"], scored.strangeness, among_them=~stray)
    scored = replace(scored, familiarity=familiarity, unfamiliar=familiarity <= rate)
    gamma = confidence_threshold(targets, scored, tuned.confidences, manifest.classes, supply)
    scored = scored.at(gamma)
    bound = targets.max_error if chosen else scored.error_bound
    summary = _summary(scored, gamma, None if supply.blank_rows else bound, tuned, supply)
    results = {
        "strays": Strays(fitting=manifest.strays.fitting, calibration=int(stray.sum())),
        "thresholds": Thresholds(confidence=gamma, familiarity=rate),
        "targets": targets,
        "calibration": summary,
    }
    return replace(tuned.draft, manifest=manifest.model_copy(update=results), arrays=arrays), scored


def write_with_report(out: Location, bundle: Bundle, scored: Scored) -> Bundle:
    return write_bundle(out, bundle, partial(calibration_report, scored=scored))


def stray_rows(examples: list[Example], scores: Floats, supply: Supply) -> Mask:
    """Return which threshold images are strays: as screened, or by the bundle's own score."""
    screened = np.array([example in supply.strays for example in examples])
    extreme = far_out(torch.from_numpy(scores)).numpy() | (scores > BLANK_SCORE / 2)
    log_strays([examples[row] for row in np.flatnonzero(extreme & ~screened)])
    return np.asarray(screened | extreme)


def without_fitted(images: FeatureSet, fitted: Digests) -> FeatureSet:
    return images.rows(unused(images, overlaps(images, fitted)))


def unused(images: Images, used: Mask) -> Mask:
    if np.sum(~used) < _FEWEST_IMAGES:
        raise DataError(
            "The calibration images are also in --data, or share its groups: give images that "
            "neither the network nor the bundle was fitted on."
            if used.any()
            else "There are too few readable calibration images: give at least 20."
        )
    if used.any():
        first = images.examples[int(used.argmax())]
        example = f"{first.name}, of the group {first.group!r}" if first.group else first.name
        log.warning(
            "Left out %d images that the bundle has learnt from, such as %s", used.sum(), example
        )
    return ~used


def _summary(
    scored: Scored, gamma: float, bound: float | None, tuned: Tuned, supply: Supply
) -> Calibration:
    def operating_point(threshold: float) -> OperatingPoint:
        answers = scored.at(threshold)
        error = share(answers.accepted_errors)
        return OperatingPoint(threshold=threshold, flagged=answers.flagged.mean(), error=error)

    labelled, guesses = scored.labels != UNLABELLED, Counter(scored.pmf.argmax(1).tolist())
    common = sorted(index for index, _ in guesses.most_common(MOST_CLASSES_COUNTED))
    return Calibration(
        images=len(scored),
        labelled=int(labelled.sum()),
        grouped=any(example.group for example in scored.examples),
        accuracy=share(~scored.wrong[labelled]),
        error_bound=bound,
        operating_points=list(map(operating_point, sorted({gamma, *_THRESHOLDS_SHOWN}))),
        softmax_temperature=tuned.softmax_temperature,
        blank_rows=supply.blank_rows,
        common_classes=common if scored.pmf.shape[1] > MOST_CLASSES_COUNTED else [],
    )
