"""Try the network on a few labelled images, to catch wrong preprocessing or a wrong class order."""

import logging
import random
from collections import Counter, defaultdict
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy import special

from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN, UNLABELLED, Classes
from demur.errors import DemurError, ModelError
from demur.evaluation.metrics import Floats, sign_test
from demur.export.backbone.splitting import SplitNetwork
from demur.graph.inputs import set_scaling
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.images.streaming import batch_size, decoded_batches
from demur.runtime.session import Session

_CLEAR_WIN = 0.005
"""The sign test's level. It is strict because a dozen alternatives each get a chance."""
_LEAST_GAIN = 8  # Fewer mended answers could not reach that level.
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_UNSCALED: dict[str, Any] = {"scale": 1 / 255, "mean": (0.0,), "std": (1.0,)}
_FOR_ANY: list[dict[str, Any]] = [{}, {"mean": (0.5,), "std": (0.5,)}, {"scale": 1.0}]
_FOR_GREY: list[dict[str, Any]] = [
    {"mean": (0.1307,), "std": (0.3081,)},  # MNIST's.
    {"mean": (0.449,), "std": (0.226,)},  # ImageNet's, averaged.
]
_FOR_COLOUR: list[dict[str, Any]] = [
    _IMAGENET,
    {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.243, 0.261)},  # CIFAR's.
    {"colour": "bgr"},
    {"colour": "bgr", "scale": 1.0},
    {"colour": "bgr", "scale": 1.0, "mean": (103.939, 116.779, 123.68)},  # Caffe's.
    {"colour": "bgr", **_IMAGENET},
]
_FITS: list[dict[str, Any]] = [{"fit": "stretch"}, {"fit": "crop"}, {"fit": "pad", "background": 0}]

Rows = NDArray[np.intp]

log = logging.getLogger("demur")


class Trial:
    """Some labelled images, drawn evenly from the classes."""

    def __init__(self, extractor: SplitNetwork, examples: list[Example], count: int) -> None:
        self._extractor = extractor
        shuffled, turns = random.Random(0).sample(examples, len(examples)), Counter[Any]()

        def turn(example: Example) -> int:
            turns[example.label] += 1
            return turns[example.label]

        drawn = sorted((e for e in shuffled if e.label not in (None, FOREIGN)), key=turn)[:count]
        pixels = self._decoded(drawn, extractor.backbone.preprocessing)
        self._examples = [e for e, image in zip(drawn, pixels, strict=True) if image is not None]
        self._default = extractor.backbone.preprocessing
        self._known: dict[Preprocessing, dict[int, Floats]] = defaultdict(dict)

    def __len__(self) -> int:
        return len(self._examples)

    def likeliest(self, candidates: list[Classes]) -> Classes:
        predicted = self._logits(self._default).argmax(1)
        return max(candidates, key=lambda one: np.sum(one.indices_of(self._examples) == predicted))

    def check_preprocessing(self, classes: Classes, scaling: bool, geometry: bool) -> None:
        """Stop if one of the usual ways clearly beats the default, in the respects asked for."""
        best = default = self._default
        labels = classes.indices_of(self._examples)
        usual = _FOR_ANY + (_FOR_GREY if default.colour == "grey" else _FOR_COLOUR)
        scalings = [_UNSCALED | {"colour": default.colour} | way for way in usual if scaling]
        margin = round(max(default.height, default.width) / 0.875)
        ways = [*_FITS, {"fit": "crop", "resize": margin}] if geometry else []
        plain = dict.fromkeys(("resize", "resize_box", "padding"))
        fits = [plain | {"background": default.background} | way for way in ways]
        # A wrong fit can favour a wrong scaling, so the scalings get a second turn.
        for changes in (scalings, fits, scalings):
            rivals = [replace(best, **change).with_covering_crop() for change in changes]
            best = self._winner(best, rivals, labels)
        if best != default:
            before, after = (np.mean(self._logits(x).argmax(1) == labels) for x in (default, best))
            scale = Fraction(default.scale).limit_denominator(1000)
            raise ModelError(
                f"The network is right on {before:.1%} of {len(self):,} images with the default "
                f"preprocessing, and on {after:.1%} with\n  {_as_options(best, default)}\n"
                "Export again with those options, or with the ones that it was trained with. "
                f"To insist on the default, give --scale {scale} --fit {default.fit}."
            )

    def check_accuracy(self, classes: Classes) -> None:
        predicted = self._logits(self._default).argmax(1)
        check_answers(predicted, classes.indices_of(self._examples), classes)

    def _winner(
        self, current: Preprocessing, rivals: list[Preprocessing], labels: Rows
    ) -> Preprocessing:
        wrong = self._logits(current).argmax(1) != labels
        mistakes, losses = np.flatnonzero(wrong), {}
        for rival in rivals if len(mistakes) >= _LEAST_GAIN else ():
            # Most rivals fall at the first, cheap hurdle: mending the present mistakes.
            if np.sum(self._logits(rival, mistakes).argmax(1) == labels[mistakes]) < _LEAST_GAIN:
                continue
            scores = special.log_softmax(self._logits(rival), axis=1)
            rival_wrong = scores.argmax(1) != labels
            if sign_test(rival_wrong, wrong, _CLEAR_WIN):
                losses[rival] = rival_wrong.sum(), -scores[range(len(self)), labels].sum()
        return min(losses, key=losses.__getitem__, default=current)

    def _logits(self, preprocessing: Preprocessing, rows: Rows | None = None) -> Floats:
        """Each image runs only once under each preprocessing."""
        known = self._known[preprocessing]
        wanted = range(len(self)) if rows is None else rows.tolist()
        if new := [row for row in wanted if row not in known]:
            images = np.array(self._decoded([self._examples[row] for row in new], preprocessing))
            known.update(zip(new, self._run(images, preprocessing), strict=True))
        return np.array([known[row] for row in wanted])

    def _run(self, images: Pixels, preprocessing: Preprocessing) -> Floats:
        model = set_scaling(
            onnx.load_from_string(self._extractor.backbone.graph), *preprocessing.affine
        )
        runner, weights = Session(model.SerializeToString()), self._extractor.weights[0]
        if preprocessing.colour != self._default.colour:
            images = images[..., ::-1].copy()
        batches = np.array_split(images, -(-len(images) // batch_size(preprocessing)))
        layout = self._extractor.backbone.layout
        features = np.concatenate([layout.read(runner.run(batch)).features for batch in batches])
        features = np.nan_to_num(features).astype(np.float64)
        return np.asarray(features @ weights[:, :-1].T + weights[:, -1])

    @staticmethod
    def _decoded(examples: list[Example], preprocessing: Preprocessing) -> list[Any]:
        sources, size = (example.source for example in examples), batch_size(preprocessing)
        batches = decoded_batches(sources, preprocessing.pixels, size)
        return [None if isinstance(x, DemurError) else x for batch in batches for x, _ in batch]


def check_answers(predicted: Rows, labels: Rows, classes: Classes) -> None:
    """Stop if the answers bear little or the wrong relation to the labels."""
    predicted, labels = predicted[labels != UNLABELLED], labels[labels != UNLABELLED]
    if not labels.size:
        return
    accuracy, names, swaps = np.mean(predicted == labels), classes.names, {}
    for label in np.unique(labels):
        answers = predicted[labels == label]
        ((answer, count),) = Counter(answers.tolist()).most_common(1)
        if answer != label and count >= max(5, 0.7 * len(answers)):
            swaps[answer] = f"{names[label]!r} comes out as {names[answer]!r}"
    said, true = (np.bincount(x, minlength=len(names)) / len(x) for x in (predicted, labels))
    chance = said @ true if np.ptp(labels) else 1 / len(names)
    if len(swaps) > 1:
        cause = (
            f"{', '.join(list(swaps.values())[:3])}. The classes seem to be in another order: "
            "name the outputs, one a line, in a file given with --labels."
        )
    elif accuracy <= chance + 0.1 * (1 - chance):
        cause = (
            "that is near chance. Check the labels, that the trained weights were loaded "
            "(--weights), and that the preprocessing is the one used in training."
        )
    else:
        for swap in swaps.values():
            log.warning("The class %s: check the order of the classes (--labels).", swap)
        return
    raise ModelError(
        f"The network is right on {accuracy:.1%} of {len(labels):,} images: {cause} "
        "To export it regardless, give --expect-accuracy 0."
    )


def _as_options(best: Preprocessing, default: Preprocessing) -> str:
    options = {name: value for name, value in vars(best).items() if value != getattr(default, name)}
    # These two have no option, and follow from --fit and --size.
    options.pop("padding", None)
    options.pop("resize_box", None)
    lost_box = default.resize_box is not None and best.resize_box != default.resize_box
    if best.resize is None and (default.resize or lost_box):
        # A published resize is dropped by giving the size again.
        options.pop("resize", None)
        options |= {"fit": best.fit, "size": f"{best.height}x{best.width}"}
    return " ".join(f"--{name} {' '.join(map(str, np.ravel(v)))}" for name, v in options.items())
