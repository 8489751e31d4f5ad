"""Settle what a network's outputs are called, and check that its answers bear that out."""

import logging
import re

from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN, Classes, possible_names, quote_some, usual_spellings
from demur.errors import DataError
from demur.export.backbone.splitting import SplitNetwork
from demur.export.checks.diagnosis import Trial
from demur.export.fitting.splits import Sets
from demur.export.sources.hubs import IMAGENET_CLASSES, imagenet
from demur.images.streaming import batch_size

_TRIAL_IMAGES = 100
_BATCHES_TO_COMPARE_ON, _FEWEST_TO_COMPARE_ON = (
    32,
    256,
)  # Small images are cheap, so more are tried.

log = logging.getLogger("demur")


def trained_classes(
    extractor: SplitNetwork, sets: Sets, names: list[str] | None, check_accuracy: bool
) -> Classes:
    found = set(_labels(sets))
    outputs = len(extractor.weights[0])
    if names is not None and len(names) != outputs:
        raise DataError(f"There are {len(names):,} class names for {outputs:,} network outputs.")
    by_synset = bool(found) and all(re.fullmatch(r"n\d{8}", label) for label in found)
    if by_synset and outputs == IMAGENET_CLASSES and not found <= set(names or ()):
        official = imagenet()
        candidates = [Classes(names or official.names, official.synsets)]
    elif names:
        candidates = [Classes(names)]
    else:
        candidates = [Classes(order) for order in _orders(sets, outputs)]
    candidates[0].indices(found)  # Fail before the long part.
    if not found:
        return candidates[0]
    scaling = extractor.stated.isdisjoint({"scale", "mean", "std"})
    geometry = extractor.stated.isdisjoint({"fit", "resize"})
    labelled = any(example.label not in (None, FOREIGN) for example in sets.data)
    enough = max(
        _FEWEST_TO_COMPARE_ON, _BATCHES_TO_COMPARE_ON * batch_size(extractor.backbone.preprocessing)
    )
    count = enough if scaling or geometry else _TRIAL_IMAGES
    trial = Trial(extractor, sets.data if labelled else sets.unseen, count)
    if not len(trial):
        return candidates[0]
    classes = trial.likeliest(candidates)
    if len(found) > 1:  # With one class, any bias towards it would win.
        trial.check_preprocessing(classes, scaling, geometry)
    if check_accuracy:
        trial.check_accuracy(classes)
    return classes


def new_classes(sets: Sets, names: list[str] | None) -> Classes:
    classes = Classes(names or _new_names(sets))
    if len(classes.names) < 2:
        raise DataError("--new-head needs labelled images of at least two classes.")
    classes.indices(set(_labels(sets)))
    if missing := set(range(len(classes.names))) - set(classes.indices_of(sets.data)):
        name = classes.names[min(missing)]
        raise DataError(f"--new-head has too few images of {name!r} to learn it.")
    return classes


def _orders(sets: Sets, outputs: int) -> list[list[str]]:
    """The ways to name the outputs of a network that has no names."""
    found = set(_labels(sets))
    if len(found) == outputs and not any(re.fullmatch(r"\d+\.0+", label) for label in found):
        # The network has an output for each, so it tells them apart however alike they are.
        return possible_names(found, outputs)
    if len(set(usual_spellings(found).values())) != outputs:
        _refuse_doubts(sets)
    names = _one_spelling_each(sets)
    orders = possible_names(names, outputs)
    caseless = sorted(names, key=str.casefold)
    # Capitals sort first, and the network may have been trained on the other spelling.
    if len(found) > len(names) == outputs and caseless not in orders:
        orders.append(caseless)
    return orders


def _new_names(sets: Sets) -> list[str]:
    _refuse_doubts(sets)
    names = _one_spelling_each(sets)
    letters = [name for name in names if name.swapcase() in names - {name}]
    if letters:
        raise DataError(
            f"The labels {quote_some(letters)} differ only in case, and may be one class or two. List "
            "the classes that you mean, one a line, in a file given with --labels."
        )
    return possible_names(names, len(names))[0]


def _one_spelling_each(sets: Sets) -> set[str]:
    usual = usual_spellings(_labels(sets))
    respelt = [label for label, name in usual.items() if label != name]
    if respelt:
        log.warning(
            "The labels %s are taken as spellings of %s. To keep them apart, list the classes in "
            "a file given with --labels.",
            quote_some(respelt),
            quote_some({usual[label] for label in respelt}),
        )
    return set(usual.values())


def _refuse_doubts(sets: Sets) -> None:
    examples = _examples(sets)
    certain = {example.label for example in examples if example.doubt is None}
    for example in examples:
        if example.doubt and example.label not in certain:
            raise DataError(
                f"{example.doubt} Otherwise list the classes, one a line, in a file given with "
                "--labels."
            )


def _labels(sets: Sets) -> list[str]:
    labels = (example.label for example in _examples(sets))
    return [label for label in labels if label is not None and label != FOREIGN]


def _examples(sets: Sets) -> list[Example]:
    return sets.data + (sets.calibration or [])
