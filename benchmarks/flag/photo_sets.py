"""The photo sets: which images are familiar, which are foreign to them, and how they are split."""

import csv
import random
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from benchmarks.datasets import data_folder
from demur.datasets.example import Example
from demur.datasets.sets import open_set

FAMILIAR = ("flowers", "steel", "imagenette", "tiles", "driving", "cifar")
FOLDS = 5
MAX_IMAGES = 1351
MAX_FOREIGN_IMAGES = 300
FEW_IMAGES = 150
_FRAMES_IN_A_BLOCK = 10
_FOLDERS = {
    "imagenette": ["imagenette/train", "imagenette/val"],
    "tiles": ["tiles/tiles.csv"],
    "cifar": ["cifar/twenty-classes.npz"],
}
_IMAGENET_DOGS = range(151, 269)
_IMAGENET_FLOWERS = (738, 883, 946, 984, 985, 986)
"""Flowerpot, vase, cardoon, rapeseed, daisy and lady's slipper."""


class Split(NamedTuple):
    """The images that export is given, and those that it never sees."""

    given: list[Example]
    unseen: list[Example]


@cache
def photos(name: str, limit: int = MAX_IMAGES) -> list[Example]:
    """Return a set, cut by whole groups. `driving` is in time order, and the others are not."""
    if name == "driving":
        return _driving()[:limit]
    examples = _open(name)
    groups = sorted({_group(example) for example in examples})
    random.Random(0).shuffle(groups)
    places = {group: place for place, group in enumerate(groups)}
    return sorted(examples, key=lambda example: places[_group(example)])[:limit]


def split(examples: list[Example], fold: int) -> Split:
    """Keep back one fifth of a set's groups, which follow each other in the set's own order."""
    groups = list(dict.fromkeys(_group(example) for example in examples))
    kept_back = set(groups[len(groups) * fold // FOLDS : len(groups) * (fold + 1) // FOLDS])
    given = [example for example in examples if _group(example) not in kept_back]
    unseen = [example for example in examples if _group(example) in kept_back]
    return Split(given, unseen)


def few(examples: list[Example], seed: int) -> list[Example]:
    """Return 150 of a set's images, drawn at random."""
    return random.Random(seed).sample(examples, FEW_IMAGES)


def foreign_sets(familiar: str, limit: int = MAX_FOREIGN_IMAGES) -> dict[str, list[Example]]:
    """Return the other sets and `things`, without the images that would not be foreign."""
    others = [name for name in (*FAMILIAR, "things") if name != familiar]
    return {name: foreign_images(name, familiar, limit) for name in others}


@cache
def foreign_images(name: str, familiar: str, limit: int = MAX_FOREIGN_IMAGES) -> list[Example]:
    """Return some images of one set that are foreign to another, without labels or groups."""
    examples = photos(name)
    shuffled = random.Random(0).sample(examples, len(examples))
    alike = _alike(name, familiar)
    foreign = [example for example in shuffled if example.name not in alike]
    return [replace(example, label=None, group=None) for example in foreign[:limit]]


def _alike(name: str, familiar: str) -> set[str]:
    """Return the names of a set's images that show what the familiar set shows too."""
    examples = photos(name)
    if (name, familiar) in (("cifar", "flowers"), ("flowers", "cifar")):
        return {example.name for example in examples if str(example.label).startswith("rose")}
    if name != "things":
        return set()

    classes: set[int] = set()
    if familiar == "flowers":
        classes = set(_IMAGENET_FLOWERS)
    if familiar == "imagenette":
        with (data_folder() / "imagenette" / "classes.csv").open() as file:
            classes = {int(row["class_index"]) for row in csv.DictReader(file)}
        classes.update(_IMAGENET_DOGS)
    # `things` has one photo of every second ImageNet class, in the order of their names.
    in_order = sorted(example.name for example in examples)
    return {name for row, name in enumerate(in_order) if 2 * row in classes}


def _open(name: str) -> list[Example]:
    parts = _FOLDERS.get(name, [name])
    return [example for part in parts for example in open_set(data_folder() / part)]


def _driving() -> list[Example]:
    """Return the frames with the direction of steering as their label, in blocks of time."""
    folder = data_folder() / "driving"
    with (folder / "driving_log.csv").open() as file:
        rows = list(csv.DictReader(file))
    frames = []
    for number, row in enumerate(rows):
        label = _direction(float(row["steering"]))
        block = f"block {number // _FRAMES_IN_A_BLOCK}"
        frames.append(Example(row["center"], folder / row["center"], label, block))
    return frames


def _direction(angle: float) -> str:
    if angle == 0:
        return "straight"
    return "left" if angle < 0 else "right"


def _group(example: Example) -> str:
    return example.group or example.name
