"""The false alarms of many flags, each made from 150 images, beside the rate that they state."""

import random

import numpy as np
from scipy import stats

from benchmarks.flag import photo_sets
from benchmarks.flag.exports import flag_alone
from benchmarks.flag.networks import Network, pretrained
from benchmarks.flag.plan import Plan
from benchmarks.flag.results import Results
from demur.datasets.example import Example
from demur.datasets.ledger import group_digests
from demur.export.fitting.familiarity import score_images
from demur.runtime.features import FeatureSet

_SETS = ("flowers", "tiles")
"""The second has groups."""


def run(plan: Plan) -> None:
    """Print the mean false alarms, and the standard error of their excess over the stated rate."""
    network = pretrained(plan.backbones[0])
    results = Results(f"False alarms over {plan.repeats} splits, on {network.name}", ".2%")
    for name in plan.sets(_SETS):
        images = network.extractor.extract(photo_sets.photos(name), name)
        trials = [_trial(network, images, seed) for seed in range(plan.repeats)]
        stated, measured = np.transpose(trials)
        results.add(name, "stated", stated.mean())
        results.add(name, "measured", measured.mean())
        results.add(name, "standard error", stats.sem(measured - stated))
    results.show()


def _trial(network: Network, images: FeatureSet, seed: int) -> tuple[float, float]:
    given, unseen = _split(images, seed)
    flag = flag_alone(network, given)
    scores = score_images(flag.detector.score, unseen).scores
    flagged = flag.detector.p_values(scores) <= flag.false_alarm_rate
    return flag.false_alarm_rate, flagged.mean()


def _split(images: FeatureSet, seed: int) -> tuple[list[Example], FeatureSet]:
    """Return 150 images from half of the groups, and all images of the other half."""
    groups = group_digests(images)
    names = np.unique(groups).tolist()
    kept_back = np.isin(groups, random.Random(seed).sample(names, len(names) // 2))
    return photo_sets.few(images.rows(~kept_back).examples, seed), images.rows(kept_back)
