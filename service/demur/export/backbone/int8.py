"""Export in int8, if that is faster and costs little accuracy and few flags."""

import logging
import math
import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from demur.bundle.classification import PAPER_THRESHOLD, Quantisation
from demur.bundle.manifest import Caught, Flag
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.errors import DataError, DemurError, ModelError
from demur.evaluation.scoring import Scored
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.backbone.timing import milliseconds_an_image
from demur.graph.quantisation import quantised
from demur.images.streaming import decoded_batches
from demur.runtime.devices import CPU
from demur.system.spelling import option

DEFAULT_ACCURACY_LOSS = 0.02
_RANGE_IMAGES = 256
_LEAST_GAIN = 1.1
_CHANCE_ERRORS = 2
"""A change in the flags counts only beyond this many standard errors."""

log = logging.getLogger("demur")


class Outcome(NamedTuple):
    """How a network does in one precision."""

    answers: Scored
    """For images that it never saw."""
    flag: Flag


def in_int8(backbone: FeatureGraph, examples: list[Example]) -> FeatureGraph:
    """Return a backbone quantised to the ranges that some of these images give it.

    Raises:
        ModelError: It cannot be quantised, or would be no faster.
    """
    log.info("Quantising the network")
    sample = random.Random(0).sample(examples, min(_RANGE_IMAGES, len(examples)))
    sources = [example.source for example in sample]
    images = []
    for batch in decoded_batches(sources, backbone.preprocessing.pixels, size=8):
        images += [result for result, _ in batch if not isinstance(result, DemurError)]
    if not images:
        raise DataError("None of the images tried could be read.")
    int8 = replace(backbone, graph=quantised(backbone.graph, np.array(images)))
    _check_faster(int8, backbone)
    return int8


def measure_loss(int8: Outcome, exact: Outcome, limit: float | None) -> Quantisation:
    """Compare a quantised network's answers and flags with those in float32.

    Where an image has no label, the float32 network's answer stands for one.

    Args:
        int8: The quantised network's.
        exact: The float32 network's, from the same splits.
        limit: The share of right answers, of unflagged ones or of catches that may be lost.

    Raises:
        ModelError: More is lost.
    """
    if limit is None:
        limit = DEFAULT_ACCURACY_LOSS
    after = int8.answers.select(exact.answers.examples).at(PAPER_THRESHOLD)
    before = exact.answers.select(after.examples).at(PAPER_THRESHOLD)
    accuracy_loss = _check_accuracy(after, before, limit)
    _check_flags(after, before, limit)
    _check_catches(int8.flag.generated, exact.flag.generated, "generated", limit)
    _check_catches(int8.flag.foreign, exact.flag.foreign, "foreign", limit)
    return Quantisation(
        images=len(after),
        changed=np.mean(before.softmax.best != after.softmax.best),
        changed_flags=np.mean(before.flagged != after.flagged),
        accuracy_loss=accuracy_loss if after.all_labelled else None,
    )


def _check_faster(int8: FeatureGraph, exact: FeatureGraph) -> None:
    before = milliseconds_an_image(exact, CPU)
    after = milliseconds_an_image(int8, CPU)
    times = f"{after:.3g} ms an image on this CPU, and float32 takes {before:.3g}"
    if before < _LEAST_GAIN * after:
        raise ModelError(
            f"int8 gains nothing for this network: it takes {times}. "
            f"Leave out {option('precision')}."
        )
    log.info("int8 takes %s.", times)


def _check_accuracy(after: Scored, before: Scored, limit: float) -> float:
    truth = np.where(after.labels == UNLABELLED, before.softmax.best, after.labels)
    loss = float(np.mean(before.softmax.best == truth) - np.mean(after.softmax.best == truth))
    if loss > limit:
        remark = "" if after.all_labelled else " (without a label, any changed answer counts)"
        what = f"loses the right answer on {loss:.2%} of {len(truth):,} unseen images{remark}"
        raise _too_costly(what, limit)
    return loss


def _check_flags(after: Scored, before: Scored, limit: float) -> None:
    rise = after.flagged.mean() - before.flagged.mean()
    standard_error = math.sqrt(np.sum(after.flagged != before.flagged)) / len(after)
    if rise - _CHANCE_ERRORS * standard_error > limit:
        raise _too_costly(f"flags {rise:.2%} more of {len(after):,} unseen images", limit)


def _check_catches(after: Caught | None, before: Caught | None, kind: str, limit: float) -> None:
    if after is None or before is None:
        return
    fall = before.share - after.share
    variance = sum(each.share * (1 - each.share) / each.images for each in (after, before))
    if fall - _CHANCE_ERRORS * math.sqrt(variance) > limit:
        raise _too_costly(f"misses {fall:.2%} more of {after.images:,} {kind} images", limit)


def _too_costly(what: str, limit: float) -> ModelError:
    return ModelError(
        f"int8 {what}, and the limit is {limit:.2%}. Leave out {option('precision')}, or raise "
        f"{option('max_accuracy_loss')}."
    )
