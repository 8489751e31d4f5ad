"""Settle what a network's outputs are called, and check that its answers bear that out."""

import re

from demur.errors import DataError
from demur.export.diagnosis import Trial
from demur.export.extractor import Extractor
from demur.export.hubs import IMAGENET_CLASSES, imagenet
from demur.export.splits import Sets
from demur.images.labels import Classes, possible_names
from demur.images.streaming import batch_size

_TRIAL_IMAGES = 100
_BATCHES_TO_COMPARE_ON, _FEWEST_TO_COMPARE_ON = (
    32,
    256,
)  # Small images are cheap, so more are tried.


def trained_classes(
    extractor: Extractor, sets: Sets, names: list[str] | None, check_accuracy: bool
) -> Classes:
    found, outputs = sets.labels, len(extractor.weights[0])
    if names is not None and len(names) != outputs:
        raise DataError(f"There are {len(names):,} class names for {outputs:,} network outputs.")
    by_synset = bool(found) and all(re.fullmatch(r"n\d{8}", label) for label in found)
    if by_synset and outputs == IMAGENET_CLASSES and not found <= set(names or ()):
        official = imagenet()
        candidates = [Classes(names or official.names, official.synsets)]
    else:
        candidates = list(map(Classes, [names] if names else possible_names(found, outputs)))
    candidates[0].indices(found)  # Fail before the long part.
    if not found:
        return candidates[0]
    scaling = extractor.stated.isdisjoint({"scale", "mean", "std"})
    geometry = extractor.stated.isdisjoint({"fit", "resize"})
    labelled = any(example.label is not None for example in sets.fitting)
    enough = max(
        _FEWEST_TO_COMPARE_ON, _BATCHES_TO_COMPARE_ON * batch_size(extractor.preprocessing)
    )
    count = enough if scaling or geometry else _TRIAL_IMAGES
    trial = Trial(extractor, sets.fitting if labelled else sets.tuning, count)
    if not len(trial):
        return candidates[0]
    classes = trial.likeliest(candidates)
    if len(found) > 1:  # With one class, any bias towards it would win.
        trial.check_preprocessing(classes, scaling, geometry)
    if check_accuracy:
        trial.check_accuracy(classes)
    return classes


def new_classes(sets: Sets, names: list[str] | None) -> Classes:
    classes = Classes(names or possible_names(sets.labels, len(sets.labels))[0])
    if len(classes.names) < 2:
        raise DataError("--new-head needs labelled images of at least two classes.")
    classes.indices(sets.labels)
    if missing := set(range(len(classes.names))) - set(classes.numbers(sets.fitting)):
        name = classes.names[min(missing)]
        raise DataError(f"--new-head has too few images of {name!r} to learn it.")
    return classes
