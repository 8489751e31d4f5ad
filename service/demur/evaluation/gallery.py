"""Pictures of the most ambiguous and the most unfamiliar images, with what was made of them."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from demur.datasets.example import Example
from demur.evaluation.scoring import Scored
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.schema import Options
from demur.tasks.classification.task import Classifier

_PICTURES = 8
_CLASSES = 4
_LONGEST_SIDE = 160


@dataclass(frozen=True)
class Spread:
    """One class: its probability, plain softmax's, and the box plot of its samples."""

    name: str
    probability: float
    softmax: float
    quantiles: list[float]
    """5%, 25%, 50%, 75% and 95%."""


@dataclass(frozen=True)
class Picture:
    example: Example
    url: str
    familiarity: float
    classes: list[Spread]


def gallery(
    scored: Scored, observer: FeatureExtractor, classifier: Classifier
) -> dict[str, list[Picture]]:
    orders = {
        "most ambiguous": np.argsort(scored.pmf.max(1)),
        "most unfamiliar": np.argsort(-scored.ood_score),
    }
    rows = {scored.examples[row]: row for order in orders.values() for row in order[:_PICTURES]}
    observed = FeatureSet.joined(observer.stream(list(rows), "Pictures"))
    ensembles = classifier.softmax_samples(observed.outputs, Options())
    pictures = {}
    for example, samples in zip(observed.examples, ensembles, strict=True):
        row = rows[example]
        odds = np.exp(scored.logits[row] - scored.logits[row].max())
        classes = [
            Spread(
                classifier.manifest.labels[index],
                scored.pmf[row, index],
                odds[index] / odds.sum(),
                np.quantile(samples[index], [0.05, 0.25, 0.5, 0.75, 0.95]).tolist(),
            )
            for index in np.argsort(-scored.pmf[row])[:_CLASSES]
        ]
        url = _data_url(Image.fromarray(classifier.manifest.input.pixels(example.source).squeeze()))
        pictures[row] = Picture(example, url, scored.familiarity[row], classes)
    return {
        title: [pictures[row] for row in order[:_PICTURES] if row in pictures]
        for title, order in orders.items()
    }


def _data_url(image: Image.Image) -> str:
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
