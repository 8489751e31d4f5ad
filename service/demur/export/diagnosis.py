"""Try the network on a few labelled images, to catch wrong preprocessing or a wrong class order."""

import logging
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy import special

from demur.errors import DemurError, ModelError
from demur.evaluation.metrics import worsened
from demur.export.extractor import Extractor
from demur.graph.inputs import with_scaling
from demur.graph.runner import Runner
from demur.images.example import Example
from demur.images.labels import UNLABELLED, Classes
from demur.images.preprocessing import Preprocessing
from demur.images.streaming import batch_size, decoded_batches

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

    def __init__(self, extractor: Extractor, examples: list[Example], count: int) -> None:
        self._extractor = extractor
        shuffled, turns = random.Random(0).sample(examples, len(examples)), Counter[Any]()

        def turn(example: Example) -> int:
            turns[example.label] += 1
            return turns[example.label]

        drawn = sorted((e for e in shuffled if e.label is not None), key=turn)[:count]
        pixels = self._decoded(drawn, extractor.preprocessing)
        self._examples = [e for e, image in zip(drawn, pixels, strict=True) if image is not None]
        self._logits = cache(self._logits_under)

    def __len__(self) -> int:
        return len(self._examples)

    def likeliest(self, candidates: list[Classes]) -> Classes:
        return max(candidates, key=lambda classes: self._right({}, classes).sum())

    def check_preprocessing(self, classes: Classes, scaling: bool, geometry: bool) -> None:
        """Stop if one of the usual ways clearly beats the default, in the respects asked for."""
        default, best = self._extractor.preprocessing, dict[str, Any]()
        usual = _FOR_ANY + (_FOR_GREY if default.colour == "grey" else _FOR_COLOUR)
        scalings = [_UNSCALED | {"colour": default.colour} | way for way in usual if scaling]
        margin = round(max(default.height, default.width) / 0.875)
        ways = [*_FITS, {"fit": "crop", "resize": margin}]
        fits = [
            {"resize": None, "background": default.background} | way for way in ways if geometry
        ]
        # A wrong fit can favour a wrong scaling, so the scalings get a second turn.
        for rivals in (scalings, fits, scalings):
            best = self._winner(best, [best | rival for rival in rivals], classes)
        if best:
            before, after = (self._right(change, classes).mean() for change in ({}, best))
            scale = Fraction(default.scale).limit_denominator(1000)
            raise ModelError(
                f"The network is right on {before:.1%} of {len(self):,} images with the default "
                f"preprocessing, and on {after:.1%} with\n  {_as_options(best, default)}\n"
                "Export again with those options, or with the ones that it was trained with. "
                f"To insist on the default, give --scale {scale} --fit {default.fit}."
            )

    def check_accuracy(self, classes: Classes) -> None:
        check_answers(self._predicted({}), classes.numbers(self._examples), classes)

    def _winner(
        self, current: dict[str, Any], rivals: list[dict[str, Any]], classes: Classes
    ) -> dict[str, Any]:
        wrong, labels = ~self._right(current, classes), classes.numbers(self._examples)
        mistakes, winners = np.flatnonzero(wrong), []
        for rival in rivals if len(mistakes) >= _LEAST_GAIN else ():
            logits = self._logits(tuple(rival.items()))
            # Most rivals fall at the first, cheap hurdle: mending the present mistakes.
            if np.sum(logits(mistakes).argmax(1) == labels[mistakes]) >= _LEAST_GAIN:
                rival_wrong = ~self._right(rival, classes)
                if worsened(rival_wrong, wrong, _CLEAR_WIN):
                    scores = special.log_softmax(logits(np.arange(len(self))), axis=1)
                    winners.append(
                        (rival_wrong.sum(), -scores[range(len(self)), labels].sum(), rival)
                    )
        return min(winners, key=lambda winner: winner[:2])[2] if winners else current

    def _right(self, change: dict[str, Any], classes: Classes) -> NDArray[np.bool_]:
        return np.asarray(self._predicted(change) == classes.numbers(self._examples))

    def _predicted(self, change: dict[str, Any]) -> Rows:
        return np.asarray(self._logits(tuple(change.items()))(np.arange(len(self))).argmax(1))

    def _logits_under(self, change: tuple[tuple[str, Any], ...]) -> Callable[[Rows], NDArray[Any]]:
        """A function from rows to their logits, which runs each image only once."""
        extractor, known = self._extractor, dict[int, NDArray[Any]]()
        preprocessing = replace(extractor.preprocessing, **dict(change))
        swapped = preprocessing.colour != extractor.preprocessing.colour
        weights = extractor.weights[0]

        def logits(rows: Rows) -> NDArray[Any]:
            if new := [row for row in rows.tolist() if row not in known]:
                model = with_scaling(onnx.load_from_string(extractor.graph), *preprocessing.affine)
                runner, size = Runner(model.SerializeToString()), batch_size(preprocessing)
                for part in (new[start : start + size] for start in range(0, len(new), size)):
                    images = np.array(
                        self._decoded([self._examples[r] for r in part], preprocessing)
                    )
                    layers = runner.run(images[..., ::-1].copy() if swapped else images)[1]
                    features = np.nan_to_num(layers[:, -extractor.width :]).astype(np.float64)
                    known.update(
                        zip(part, features @ weights[:, :-1].T + weights[:, -1], strict=True)
                    )
            return np.array([known[row] for row in rows.tolist()])

        return logits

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


def _as_options(change: dict[str, Any], default: Preprocessing) -> str:
    """A published resize is dropped by giving the size again."""
    differing = {n: v for n, v in change.items() if v != getattr(default, n)}
    if differing.get("resize", 0) is None:
        del differing["resize"]
        differing |= {"fit": change["fit"], "size": f"{default.height}x{default.width}"}
    return " ".join(f"--{n} {' '.join(map(str, np.ravel(v)))}" for n, v in differing.items())
