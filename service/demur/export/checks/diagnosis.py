"""Try the network on a few labelled images, to catch wrong preprocessing or a wrong class order."""

import logging
import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy import special

from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN, UNLABELLED
from demur.errors import DemurError, ModelError
from demur.evaluation.metrics import sign_test
from demur.export.backbone.splitting import SplitNetwork
from demur.export.checks.alternatives import (
    Change,
    changed,
    options_for,
    usual_geometries,
    usual_scalings,
)
from demur.graph.inputs import set_scaling
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.images.streaming import batch_size, decoded_batches
from demur.runtime.backbone import Backbone
from demur.system.spelling import option, options
from demur.uncertainty.decision import Floats

_CLEAR_WIN = 0.005
"""The sign test's level. It is strict because a dozen alternatives each get a chance."""
_LEAST_GAIN = 8
"""Fewer mended answers could not reach that level."""
_FEWEST_FOR_A_SWAP = 5
_SHARE_FOR_A_SWAP = 0.7
_SWAPS_NAMED = 3
_MOST_CLASSES_LISTED = 20
_MOST_MISTAKES_THAT_SHOW_ORDER = 0.4
_LEAST_SKILL = 0.1
"""How much of the way from chance to perfection the accuracy must go."""

Indices = NDArray[np.intp]

log = logging.getLogger("demur")


class _Attempt(NamedTuple):
    """How the network does under one preprocessing, and one order of the classes."""

    preprocessing: Preprocessing
    labels: Indices
    """The output that should win for each image."""
    wrong: NDArray[np.bool_]
    log_loss: float


class Trial:
    """Some labelled images, drawn evenly from the classes, and the network's logits for them.

    Args:
        network: The classifier.
        examples: The set to draw from.
        count: How many to draw. Those that cannot be read are then left out.
    """

    def __init__(self, network: SplitNetwork, examples: list[Example], count: int) -> None:
        self._network = network
        self._default = network.backbone.preprocessing
        drawn = _draw_evenly(examples, count)
        self._examples = []
        for example, result in zip(drawn, _decode(drawn, self._default), strict=True):
            if not isinstance(result, DemurError):
                self._examples.append(example)
        self._known_logits: dict[Preprocessing, dict[int, Floats]] = defaultdict(dict)

    def __len__(self) -> int:
        return len(self._examples)

    def likeliest(self, candidates: list[Classes]) -> Classes:
        """Return the order of the classes under which most answers are right."""
        predicted = self._predicted(self._default)

        def right_answers(classes: Classes) -> int:
            return int(np.sum(classes.indices_of(self._examples) == predicted))

        return max(candidates, key=right_answers)

    def check_preprocessing(self, classes: Classes, scaling: bool, geometry: bool) -> None:
        """Stop if one of the usual ways to preprocess clearly beats the default.

        A wrong order of the classes hides the right preprocessing, and favours any under which the
        network merely guesses, so the two are tried together.

        Args:
            classes: The network's.
            scaling: Whether to try other pixel values and channel orders.
            geometry: Whether to try other ways to fit a picture to the input.

        Raises:
            ModelError: One does, and the message gives its options.
        """
        default = self._default
        labels = classes.indices_of(self._examples)
        scalings = usual_scalings(default) if scaling else []
        geometries = usual_geometries(default) if geometry else []
        # A wrong fit can favour a wrong scaling, so the scalings get a second turn.
        turns = (scalings, geometries, scalings)
        best = self._search(turns, labels, reorder=False)
        if np.bincount(labels).max() >= _FEWEST_FOR_A_SWAP:
            reordered = self._search(turns, labels, reorder=True)
            if sign_test(reordered.wrong, best.wrong, _CLEAR_WIN):
                best = reordered

        predicted = self._predicted(best.preprocessing)
        if best.preprocessing == default or _is_near_chance(predicted, best.labels, classes):
            return
        before = np.mean(self._predicted(default) == labels)
        after = np.mean(~best.wrong)
        scale = Fraction(default.scale).limit_denominator(1000)
        remedy = options_for(best.preprocessing, default)
        order = ""
        if (best.labels != labels).any():
            advice = _order_advice(predicted, labels, classes)
            order = f"and the classes in another order. {advice}\n"
        raise ModelError(
            f"The network is right on {before:.1%} of {len(self):,} images with the default "
            f"preprocessing, and on {after:.1%} with\n  {remedy}\n"
            f"{order}Export again with those options, or with the ones that it was trained with. "
            f"To insist on the default, give {options(scale=scale, fit=default.fit)}."
        )

    def check_accuracy(self, classes: Classes) -> None:
        """Raise ModelError if the answers bear little or the wrong relation to the labels."""
        check_answers(self._predicted(self._default), classes.indices_of(self._examples), classes)

    def _search(self, turns: Sequence[list[Change]], labels: Indices, reorder: bool) -> _Attempt:
        """Start from the default, and in each turn take the best change that is a clear gain."""
        best = self._attempt(self._default, labels, reorder)
        for changes in turns:
            rivals = [changed(best.preprocessing, change) for change in changes]
            # Where the answers are mostly wrong, they say nothing of the order under a rival.
            if not reorder or best.wrong.mean() < _MOST_MISTAKES_THAT_SHOW_ORDER:
                rivals = [rival for rival in rivals if self._mends(rival, best)]
            attempts = [self._attempt(rival, labels, reorder) for rival in rivals]
            winners = [one for one in attempts if sign_test(one.wrong, best.wrong, _CLEAR_WIN)]
            best = min(winners, key=lambda one: (one.wrong.sum(), one.log_loss), default=best)
        return best

    def _mends(self, rival: Preprocessing, current: _Attempt) -> bool:
        """Return whether a rival mends enough mistakes. Most fall at this first, cheap hurdle."""
        mistakes = np.flatnonzero(current.wrong)
        if len(mistakes) < _LEAST_GAIN:
            return False
        mended = self._logits(rival, mistakes).argmax(1) == current.labels[mistakes]
        return bool(mended.sum() >= _LEAST_GAIN)

    def _attempt(self, preprocessing: Preprocessing, labels: Indices, reorder: bool) -> _Attempt:
        log_probabilities = special.log_softmax(self._logits(preprocessing), axis=1)
        predicted = log_probabilities.argmax(1)
        if reorder:
            labels = _true_outputs(predicted, labels, log_probabilities.shape[1])[labels]
        log_loss = -log_probabilities[np.arange(len(self)), labels].sum()
        return _Attempt(preprocessing, labels, predicted != labels, log_loss)

    def _predicted(self, preprocessing: Preprocessing) -> Indices:
        return np.asarray(self._logits(preprocessing).argmax(1))

    def _logits(self, preprocessing: Preprocessing, rows: Indices | None = None) -> Floats:
        """Return some images' logits. Each image runs only once under each preprocessing."""
        known = self._known_logits[preprocessing]
        wanted = range(len(self)) if rows is None else rows.tolist()
        missing = [row for row in wanted if row not in known]
        if missing:
            examples = [self._examples[row] for row in missing]
            images = np.array(_decode(examples, preprocessing))
            known.update(zip(missing, self._run(images, preprocessing), strict=True))
        return np.array([known[row] for row in wanted])

    def _run(self, images: Pixels, preprocessing: Preprocessing) -> Floats:
        original = self._network.backbone
        model = set_scaling(onnx.load_from_string(original.graph), *preprocessing.affine)
        backbone = Backbone(model.SerializeToString(), original.layout)
        if preprocessing.colour != self._default.colour:
            images = images[..., ::-1].copy()

        batches = np.array_split(images, math.ceil(len(images) / batch_size(preprocessing)))
        features = np.concatenate([backbone.run(batch).features for batch in batches])
        features = np.nan_to_num(features).astype(np.float64)
        weights = self._network.weights[0]
        return np.asarray(features @ weights[:, :-1].T + weights[:, -1])


def has_class(example: Example) -> bool:
    """Return whether an image is labelled, and not as foreign."""
    return example.label not in (None, FOREIGN)


def check_answers(predicted: Indices, labels: Indices, classes: Classes) -> None:
    """Stop if the answers bear little or the wrong relation to the labels.

    Args:
        predicted: Each image's best guess.
        labels: Each image's class, or UNLABELLED.
        classes: The network's.

    Raises:
        ModelError: The classes seem to be in another order, or the accuracy is near chance.
    """
    labelled = labels != UNLABELLED
    if not labelled.any():
        return
    predicted = predicted[labelled]
    labels = labels[labelled]
    accuracy = np.mean(predicted == labels)
    swaps = _swaps(predicted, labels, classes)

    if len(swaps) > 1:
        cause = (
            f"{', '.join(swaps[:_SWAPS_NAMED])}. The classes seem to be in another order. "
            f"{_order_advice(predicted, labels, classes)}"
        )
    elif _is_near_chance(predicted, labels, classes):
        cause = (
            "that is near chance. Check the labels, that the trained weights were loaded "
            f"({option('weights')}), and that the preprocessing is the one used in training."
        )
    else:
        for swap in swaps:
            log.warning(
                "The class %s: check the order of the classes (%s).", swap, option("labels")
            )
        return
    raise ModelError(
        f"The network is right on {accuracy:.1%} of {len(labels):,} images: {cause} "
        f"To export it regardless, give {option('expect_accuracy', 0)}."
    )


def _swaps(predicted: Indices, labels: Indices, classes: Classes) -> list[str]:
    """Describe the classes that mostly come out as another. Those with one answer count once."""
    names = classes.names
    by_answer = {
        answer: f"{names[label]!r} comes out as {names[answer]!r}"
        for label, answer in _usual_answers(predicted, labels).items()
        if answer != label
    }
    return list(by_answer.values())


def _usual_answers(predicted: Indices, labels: Indices) -> dict[int, int]:
    """Return the answer that most of a class's images get, for each class that has one."""
    usual = {}
    for label in np.unique(labels).tolist():
        answers = predicted[labels == label]
        answer, count = Counter(answers.tolist()).most_common(1)[0]
        if count >= max(_FEWEST_FOR_A_SWAP, _SHARE_FOR_A_SWAP * len(answers)):
            usual[label] = answer
    return usual


def _true_outputs(predicted: Indices, labels: Indices, classes: int) -> Indices:
    """Return each class's output, moving the classes that have another's answer to themselves."""
    usual = _usual_answers(predicted, labels)
    claims = Counter(usual.values())
    moves = {label: answer for label, answer in usual.items() if claims[answer] == 1}
    moves = {label: answer for label, answer in moves.items() if answer != label}
    outputs = np.arange(classes)
    if len(moves) > 1:  # One class alone may only be hard to tell from another.
        displaced = sorted(set(moves.values()) - moves.keys())
        vacated = sorted(moves.keys() - set(moves.values()))
        outputs[list(moves)] = list(moves.values())
        outputs[displaced] = vacated
    return outputs


def _order_advice(predicted: Indices, labels: Indices, classes: Classes) -> str:
    advice = f"Name the outputs, one a line, in a file given with {option('labels')}."
    if len(classes.names) > _MOST_CLASSES_LISTED:
        return advice
    outputs = _true_outputs(predicted, labels, len(classes.names))
    if np.array_equal(outputs[labels], labels):
        return advice
    names = [repr(classes.names[index]) for index in np.argsort(outputs)]
    return f"{advice} The answers suggest {', '.join(names)}."


def _is_near_chance(predicted: Indices, labels: Indices, classes: Classes) -> bool:
    chance = _chance_accuracy(predicted, labels, len(classes.names))
    return bool(np.mean(predicted == labels) <= chance + _LEAST_SKILL * (1 - chance))


def _chance_accuracy(predicted: Indices, labels: Indices, classes: int) -> float:
    """Return the accuracy of the same answers, had they been dealt to the images at random."""
    if len(np.unique(labels)) == 1:  # No deal would change anything.
        return 1 / classes
    answer_shares = np.bincount(predicted, minlength=classes) / len(predicted)
    label_shares = np.bincount(labels, minlength=classes) / len(labels)
    return float(answer_shares @ label_shares)


def _draw_evenly(examples: list[Example], count: int) -> list[Example]:
    """Return a random image of each class, then a second of each, and so on up to `count`."""
    shuffled = random.Random(0).sample(examples, len(examples))
    labelled = [example for example in shuffled if has_class(example)]
    seen: Counter[str | None] = Counter()
    turns = []
    for example in labelled:
        turns.append(seen[example.label])
        seen[example.label] += 1
    order = np.argsort(turns, kind="stable")
    return [labelled[row] for row in order[:count]]


def _decode(examples: list[Example], preprocessing: Preprocessing) -> list[Pixels | DemurError]:
    sources = [example.source for example in examples]
    batches = decoded_batches(sources, preprocessing.pixels, batch_size(preprocessing))
    return [outcome.result for batch in batches for outcome in batch]
