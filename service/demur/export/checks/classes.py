"""Settle what a network's outputs are called, and check that its answers bear that out."""

import logging
import re

from demur.datasets.class_names import SYNSET
from demur.datasets.classes import Classes, possible_names
from demur.datasets.label_text import normalised
from demur.datasets.labels import FOREIGN, quote_some, usual_spellings
from demur.errors import DataError
from demur.export.backbone.splitting import SplitNetwork
from demur.export.checks.diagnosis import Trial, has_class
from demur.export.fitting.head import check_every_class_present
from demur.export.fitting.sets import Sets
from demur.export.sources.hubs import IMAGENET_CLASSES, imagenet
from demur.images.streaming import batch_size
from demur.system.spelling import option

_BACKGROUND = "background"
_TRIAL_IMAGES = 100
_FEWEST_TO_COMPARE_ON = 256
_BATCHES_TO_COMPARE_ON = 32
"""Small images are cheap and come in larger batches, so more of them are tried."""

log = logging.getLogger("demur")


def trained_classes(
    network: SplitNetwork, sets: Sets, names: Classes | None, check_accuracy: bool
) -> Classes:
    """Return the classes of a trained network, after trying it on some labelled images.

    Args:
        network: The classifier.
        sets: The user's images.
        names: Those of its outputs, if the user or its author gave them.
        check_accuracy: Whether to refuse answers that bear little relation to the labels.

    Raises:
        DataError: The names or the labels do not fit the outputs.
        ModelError: The preprocessing or the order of the classes seems wrong.
    """
    labels = sets.labels
    if network.has_one_logit and names is not None and len(names.names) == 1:
        names = _with_negative_class(names.names[0], labels)
    candidates = candidate_classes(sets, names, outputs=len(network.weights[0]))
    candidates[0].indices(labels)  # Fail before the long part.
    if not labels:
        return candidates[0]

    try_scaling = network.stated.isdisjoint({"scale", "mean", "std"})
    try_geometry = network.stated.isdisjoint({"fit", "resize"})
    count = _TRIAL_IMAGES
    if try_scaling or try_geometry:
        images_per_batch = batch_size(network.backbone.preprocessing)
        count = max(_FEWEST_TO_COMPARE_ON, _BATCHES_TO_COMPARE_ON * images_per_batch)
    examples = sets.data if any(map(has_class, sets.data)) else sets.unseen
    trial = Trial(network, examples, count)
    if len(trial) == 0:
        return candidates[0]

    classes = trial.likeliest(candidates)
    if len(labels) > 1:  # With one class, any bias towards it would win.
        trial.check_preprocessing(classes, try_scaling, try_geometry)
    if check_accuracy:
        trial.check_accuracy(classes)
    return classes


def new_classes(sets: Sets, names: Classes | None) -> Classes:
    """Return the classes that a new head is to learn.

    Args:
        sets: The user's images.
        names: The classes, if the user listed them. Otherwise the labels give them.

    Raises:
        DataError: The labels are in doubt, or a class has no image to learn from.
    """
    _refuse_unlabelled(sets)
    classes = _counted_as_labels_are(names or Classes(_new_names(sets)), sets.labels)
    if len(classes.names) < 2:
        raise DataError(
            f"{option('new_head')} needs labelled images of at least two classes, and has only "
            f"{quote_some(classes.names)}: give a folder that holds a folder for each class."
        )
    classes.indices(sets.labels)  # The calibration images' labels must name classes too.
    check_every_class_present(classes, set(classes.indices_of(sets.data).tolist()))
    return classes


def _with_negative_class(positive: str, labels: set[str]) -> Classes | None:
    """Name both classes of a lone logit. None leaves that to the labels, if they lack its name."""
    others = {label for label in labels if normalised(label) != normalised(positive)}
    if len(others) > 1:
        return None
    return Classes([others.pop() if others else f"not {positive}", positive])


def candidate_classes(sets: Sets, names: Classes | None, outputs: int) -> list[Classes]:
    """Return the ways to name a trained network's outputs, the likeliest first.

    Raises:
        DataError: The names or the labels do not fit that number of outputs.
    """
    labels = sets.labels
    if names is not None:
        names = _fitted_to_outputs(_counted_as_labels_are(names, labels), outputs)
    are_synsets = all(SYNSET.match(label) for label in labels)
    are_known = names is not None and (labels <= set(names.names) or _has_synsets(names))
    may_have_background = outputs == IMAGENET_CLASSES + 1 and len(labels) > 0
    if (outputs == IMAGENET_CLASSES or may_have_background) and are_synsets and not are_known:
        return [_with_imagenet_synsets(names, outputs)]
    if names is None:
        orders = [Classes(order) for order in _possible_orders(sets, outputs)]
    else:
        orders = [names, *_sorted_as_text(names)]

    numbers = [str(number) for number in range(IMAGENET_CLASSES)]
    if may_have_background and labels <= set(numbers):
        # The labels may count ImageNet's classes without the background.
        shifted = [_BACKGROUND, *numbers]
        orders.append(Classes(shifted) if names is None else Classes(names.names, shifted))
    return orders


def _counted_as_labels_are(classes: Classes, labels: set[str]) -> Classes:
    """Drop ids that count from 1 if the labels count from 0."""
    counts_from_one = "1" in classes.synsets and "0" not in classes.synsets
    if counts_from_one and "0" in map(normalised, labels):
        return Classes(classes.names)
    return classes


def _fitted_to_outputs(classes: Classes, outputs: int) -> Classes:
    """Add or drop the background class with which TensorFlow's ImageNet networks begin."""
    count = len(classes.names)
    if count == outputs:
        return classes
    if count == IMAGENET_CLASSES == outputs - 1:
        synsets = [_BACKGROUND, *classes.synsets] if classes.synsets else []
        return Classes([_BACKGROUND, *classes.names], synsets)
    if outputs == IMAGENET_CLASSES == count - 1 and _is_background(classes.names[0]):
        return Classes(classes.names[1:], classes.synsets[1:])
    raise DataError(
        f"There are {count:,} class names for {outputs:,} network outputs: "
        f"{quote_some(classes.names)}. Name each output, one a line, in a file given with "
        f"{option('labels')}, or learn these classes with {option('new_head')}."
    )


def _with_imagenet_synsets(names: Classes | None, outputs: int) -> Classes:
    official = imagenet()
    if names is None:
        return _fitted_to_outputs(official, outputs)
    synsets = list(official.synsets)
    if outputs > IMAGENET_CLASSES:
        place = len(synsets) if _is_background(names.names[-1]) else 0
        synsets.insert(place, _BACKGROUND)
    return Classes(names.names, synsets)


def _is_background(name: str) -> bool:
    return name.strip("_").lower() in (_BACKGROUND, "dummy")


def _has_synsets(classes: Classes) -> bool:
    return any(SYNSET.fullmatch(synset) for synset in classes.synsets)


def _sorted_as_text(classes: Classes) -> list[Classes]:
    """Return the order in which torchvision trains on numbered folders, if that is another."""
    ids = classes.synsets
    if not all(text.isdecimal() for text in ids) or list(ids) == sorted(ids):
        return []
    name_of = dict(zip(ids, classes.names, strict=True))
    return [Classes([name_of[text] for text in sorted(ids)], sorted(ids))]


def _refuse_unlabelled(sets: Sets) -> None:
    if any(has_class(example) or example.missing_mark for example in sets.data):
        return
    cause = f"but those of {option('data')}, such as {sets.data[0].name}, have no labels"
    if sets.labels:
        cause += ", so it is laid out differently from the calibration set"
    raise DataError(
        f"{option('new_head')} needs labelled images of at least two classes, {cause}. Sort them "
        "into a folder for each class, or put a CSV with the columns `path` and `label` among them."
    )


def _possible_orders(sets: Sets, outputs: int) -> list[list[str]]:
    """Return the ways to name the outputs of a network that has no names."""
    labels = sets.labels
    any_float = any(re.fullmatch(r"\d+\.0+", label) for label in labels)
    if len(labels) == outputs and not any_float:
        # The network has an output for each, so it tells them apart however alike they are.
        return possible_names(labels, outputs)
    if len(set(usual_spellings(labels).values())) != outputs:
        _refuse_doubtful_labels(sets)

    names = _one_spelling_each(sets)
    orders = possible_names(names, outputs)
    caseless = sorted(names, key=str.casefold)
    # Capitals sort first, and the network may have been trained on the other spelling.
    if len(labels) > len(names) == outputs and caseless not in orders:
        orders.append(caseless)
    return orders


def _new_names(sets: Sets) -> list[str]:
    _refuse_doubtful_labels(sets)
    names = _one_spelling_each(sets)
    in_both_cases = [name for name in names if name.swapcase() in names - {name}]
    if in_both_cases:
        raise DataError(
            f"The labels {quote_some(in_both_cases)} differ only in case, and may be one class or "
            "two. List the classes that you mean, one a line, in a file given with "
            f"{option('labels')}."
        )
    return possible_names(names, len(names))[0]


def _one_spelling_each(sets: Sets) -> set[str]:
    # With their repeats, since the commonest spelling wins.
    labels = [example.label for example in sets.examples]
    usual = usual_spellings([label for label in labels if label is not None and label != FOREIGN])
    respelt = [label for label, name in usual.items() if label != name]
    if respelt:
        log.warning(
            "The labels %s are taken as spellings of %s. To keep them apart, list the classes in "
            "a file given with %s.",
            quote_some(respelt),
            quote_some({usual[label] for label in respelt}),
            option("labels"),
        )
    return set(usual.values())


def _refuse_doubtful_labels(sets: Sets) -> None:
    examples = sets.examples
    certain = {example.label for example in examples if example.doubt is None}
    for example in examples:
        if example.doubt and example.label not in certain:
            raise DataError(
                f"{example.doubt} Otherwise list the classes, one a line, in a file given with "
                f"{option('labels')}."
            )
