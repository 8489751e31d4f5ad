"""The sets of tiny images, on which networks are trained from scratch."""

import random
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from benchmarks.datasets import data_folder
from demur.datasets.example import Example
from demur.datasets.sets import open_set
from examples import mnist

FILES = {
    "mnist": f"mnist/{mnist.TEST_FILE}",
    "fashion": f"fashion/{mnist.TEST_FILE}",
    "notmnist": f"notmnist/{mnist.TEST_FILE}",
    "cifar": "cifar/twenty-classes.npz",
}
_FOREIGN_IMAGES = 1000


class SmallSet(NamedTuple):
    """Three fifths of a set to train on, one to calibrate on, and one that export never sees."""

    training: list[Example]
    calibration: list[Example]
    unseen: list[Example]


@cache
def small_set(name: str) -> SmallSet:
    """Return one of `FILES`, split at random."""
    examples = open_set(data_folder() / FILES[name])
    random.Random(2).shuffle(examples)
    fifth = len(examples) // 5
    return SmallSet(examples[: 3 * fifth], examples[3 * fifth : 4 * fifth], examples[4 * fifth :])


def foreign_sets(familiar: str) -> dict[str, list[Example]]:
    """Return some images of each other set, without their labels."""
    sets = {}
    for name in FILES:
        if name != familiar:
            examples = small_set(name).unseen[:_FOREIGN_IMAGES]
            sets[name] = [replace(example, label=None) for example in examples]
    return sets
