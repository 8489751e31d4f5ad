"""Settle what a network's outputs are called, and check that its answers bear that out."""

import logging
import re

from demur.datasets.example import Example
from demur.datasets.label_text import normalised
from demur.datasets.labels import FOREIGN, Classes, possible_names, quote_some, usual_spellings
from demur.errors import DataError
from demur.export.backbone.splitting import SplitNetwork
from demur.export.checks.diagnosis import Trial, has_class
from demur.export.fitting.head import check_every_class_present
from demur.export.fitting.sets import Sets
from demur.export.sources.hubs import IMAGENET_CLASSES, imagenet
from demur.images.streaming import batch_size
from demur.system.spelling import option

_TRIAL_IMAGES = 100
_FEWEST_TO_COMPARE_ON = 256
_BATCHES_TO_COMPARE_ON = 32
"""Small images are cheap and come in larger batches, so more of them are tried."""

log = logging.getLogger("demur")


def trained_classes(
    network: SplitNetwork, sets: Sets, names: list[str] | None, check_accuracy: bool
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
    if network.has_one_logit and names is not None and len(names) == 1:
        names = _with_negative_class(names[0], labels)
    candidates = _candidate_classes(sets, names, outputs=len(network.weights[0]))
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


def new_classes(sets: Sets, names: list[str] | None) -> Classes:
    """Return the classes that a new head is to learn.

    Args:
        sets: The user's images.
        names: The classes, if the user listed them. Otherwise the labels give them.

    Raises:
        DataError: The labels are in doubt, or a class has no image to learn from.
    """
    classes = Classes(names or _new_names(sets))
    if len(classes.names) < 2:
        raise DataError(f"{option('new_head')} needs labelled images of at least two classes.")
    classes.indices(sets.labels)  # The calibration images' labels must name classes too.
    check_every_class_present(classes, set(classes.indices_of(sets.data).tolist()))
    return classes


def _with_negative_class(positive: str, labels: set[str]) -> list[str] | None:
    """Name both classes of a lone logit. None leaves that to the labels, if they lack its name."""
    others = {label for label in labels if normalised(label) != normalised(positive)}
    if len(others) > 1:
        return None
    return [others.pop() if others else f"not {positive}", positive]


def _candidate_classes(sets: Sets, names: list[str] | None, outputs: int) -> list[Classes]:
    """Return the ways to name a trained network's outputs, the likeliest first."""
    if names is not None and len(names) != outputs:
        raise DataError(f"There are {len(names):,} class names for {outputs:,} network outputs.")
    labels = sets.labels
    are_synsets = all(re.fullmatch(r"n\d{8}", label) for label in labels)
    are_names = labels <= set(names or ())
    if outputs == IMAGENET_CLASSES and are_synsets and not are_names:
        official = imagenet()
        return [Classes(names or official.names, official.synsets)]
    if names:
        return [Classes(names)]
    return [Classes(order) for order in _possible_orders(sets, outputs)]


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
    labels = [example.label for example in _examples(sets)]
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
    examples = _examples(sets)
    certain = {example.label for example in examples if example.doubt is None}
    for example in examples:
        if example.doubt and example.label not in certain:
            raise DataError(
                f"{example.doubt} Otherwise list the classes, one a line, in a file given with "
                f"{option('labels')}."
            )


def _examples(sets: Sets) -> list[Example]:
    return sets.data + (sets.calibration or [])
