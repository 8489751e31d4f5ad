"""Fit the score that says how strange an image looks."""

import torch
from torch import Tensor

from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.uncertainty.ood.score import OODScore

_MAX_VALUES = 2**22
_FEWEST_IMAGES = 2000
_MAX_IMAGES = 5000
_ALTERED_IMAGES = 1000
_ALTERED_TUNING_IMAGES = 300


@torch.inference_mode()
def fit_ood_score(
    sample: FeatureSet,
    tuning: FeatureSet,
    extractor: FeatureExtractor,
    head: Tensor,
    energy_head: Tensor,
) -> OODScore:
    """Fit the score to the familiar images of `sample`, and standardise it on `tuning`."""
    room = _MAX_VALUES // sample.output.taps.shape[1]
    sample = sample.rows(slice(min(_MAX_IMAGES, max(_FEWEST_IMAGES, room))))
    tuning = tuning.shuffled()
    firsts = [sample.rows(slice(_ALTERED_IMAGES)), tuning.rows(slice(_ALTERED_TUNING_IMAGES))]
    copies = extractor.extract_augmented(FeatureSet.joined(firsts), "Altered copies")
    rows = {example: row for row, example in enumerate(sample.examples)}
    originals = [rows[example] for example in copies.examples if example in rows]
    altered = sample.rows(originals).output, copies.rows(slice(len(originals))).output
    unseen = FeatureSet.joined([tuning, copies.rows(slice(len(originals), None))])
    return OODScore.fit(sample.output, altered, unseen.output, head.cpu(), energy_head.cpu())
