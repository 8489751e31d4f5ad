"""Export in int8, if that costs little accuracy."""

import logging
import random
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from demur.bundle.classification import Quantisation
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.errors import DataError, DemurError, ModelError
from demur.evaluation.scoring import Scored
from demur.export.backbone.feature_graph import FeatureGraph
from demur.graph.quantisation import quantised
from demur.images.streaming import decoded_batches
from demur.system.spelling import option

DEFAULT_ACCURACY_LOSS = 0.02
_RANGE_IMAGES = 256

log = logging.getLogger("demur")


def in_int8(backbone: FeatureGraph, examples: list[Example]) -> FeatureGraph:
    """Return a backbone quantised to the ranges that some of these images give it."""
    log.info("Quantising the network")
    sample = random.Random(0).sample(examples, min(_RANGE_IMAGES, len(examples)))
    sources = [example.source for example in sample]
    images = []
    for batch in decoded_batches(sources, backbone.preprocessing.pixels, size=8):
        images += [result for result, _ in batch if not isinstance(result, DemurError)]
    if not images:
        raise DataError("None of the images tried could be read.")
    return replace(backbone, graph=quantised(backbone.graph, np.array(images)))


def measure_loss(scored: Scored, exact: Mapping[Example, int], limit: float | None) -> Quantisation:
    """Compare a quantised bundle's answers with those of the float32 network.

    Where an image has no label, the float32 network's answer stands for one.

    Args:
        scored: The quantised bundle's answers on unseen images.
        exact: The best guess in float32 for each of those.
        limit: The accuracy that may be lost, if not the usual.

    Raises:
        ModelError: More is lost.
    """
    scored = scored.rows(np.array([example in exact for example in scored.examples]))
    before = np.array([exact[example] for example in scored.examples])
    after = scored.softmax.best
    truth = np.where(scored.labels == UNLABELLED, before, scored.labels)
    loss = (np.sum(before == truth) - np.sum(after == truth)) / len(truth)

    if limit is None:
        limit = DEFAULT_ACCURACY_LOSS
    if loss > limit:
        remark = "" if scored.all_labelled else " Without a label, any changed answer counts."
        raise ModelError(
            f"int8 loses the right answer on {loss:.2%} of {len(truth):,} unseen images, and the "
            f"limit is {limit:.2%}.{remark} Leave out {option('precision')}, or raise "
            f"{option('max_accuracy_loss')}."
        )
    return Quantisation(
        images=len(truth),
        changed=np.mean(before != after),
        accuracy_loss=loss if scored.all_labelled else None,
    )
