"""Try the network on a few labelled images, to catch wrong preprocessing or a wrong class order."""

import logging
import math
import random
from collections import Counter, defaultdict
from fractions import Fraction

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy import special

from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN, UNLABELLED, Classes
from demur.errors import DemurError, ModelError
from demur.evaluation.metrics import sign_test
from demur.export.backbone.splitting import SplitNetwork
from demur.export.checks.alternatives import changed, options_for, usual_geometries, usual_scalings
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
_LEAST_SKILL = 0.1
"""How much of the way from chance to perfection the accuracy must go."""

Indices = NDArray[np.intp]

log = logging.getLogger("demur")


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
        best = default
        # A wrong fit can favour a wrong scaling, so the scalings get a second turn.
        for changes in (scalings, geometries, scalings):
            rivals = [changed(best, change) for change in changes]
            best = self._winner(best, rivals, labels)
        if best == default:
            return

        before = np.mean(self._predicted(default) == labels)
        after = np.mean(self._predicted(best) == labels)
        scale = Fraction(default.scale).limit_denominator(1000)
        raise ModelError(
            f"The network is right on {before:.1%} of {len(self):,} images with the default "
            f"preprocessing, and on {after:.1%} with\n  {options_for(best, default)}\n"
            "Export again with those options, or with the ones that it was trained with. "
            f"To insist on the default, give {options(scale=scale, fit=default.fit)}."
        )

    def check_accuracy(self, classes: Classes) -> None:
        """Raise ModelError if the answers bear little or the wrong relation to the labels."""
        check_answers(self._predicted(self._default), classes.indices_of(self._examples), classes)

    def _winner(
        self, current: Preprocessing, rivals: list[Preprocessing], labels: Indices
    ) -> Preprocessing:
        """Return the best of the rivals that clearly beat `current`, or else `current`."""
        wrong = self._predicted(current) != labels
        mistakes = np.flatnonzero(wrong)
        if len(mistakes) < _LEAST_GAIN:
            return current

        losses = {}
        for rival in rivals:
            # Most rivals fall at the first, cheap hurdle: mending the present mistakes.
            mended = self._logits(rival, mistakes).argmax(1) == labels[mistakes]
            if mended.sum() < _LEAST_GAIN:
                continue
            log_probabilities = special.log_softmax(self._logits(rival), axis=1)
            rival_wrong = log_probabilities.argmax(1) != labels
            if sign_test(rival_wrong, wrong, _CLEAR_WIN):
                log_loss = -log_probabilities[np.arange(len(self)), labels].sum()
                losses[rival] = (rival_wrong.sum(), log_loss)
        return min(losses, key=lambda rival: losses[rival], default=current)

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
    chance = _chance_accuracy(predicted, labels, len(classes.names))
    swaps = _swaps(predicted, labels, classes)

    if len(swaps) > 1:
        cause = (
            f"{', '.join(swaps[:_SWAPS_NAMED])}. The classes seem to be in another order: "
            f"name the outputs, one a line, in a file given with {option('labels')}."
        )
    elif accuracy <= chance + _LEAST_SKILL * (1 - chance):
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
    by_answer = {}
    for label in np.unique(labels):
        answers = predicted[labels == label]
        answer, count = Counter(answers.tolist()).most_common(1)[0]
        if answer != label and count >= max(_FEWEST_FOR_A_SWAP, _SHARE_FOR_A_SWAP * len(answers)):
            by_answer[answer] = f"{names[label]!r} comes out as {names[answer]!r}"
    return list(by_answer.values())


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
