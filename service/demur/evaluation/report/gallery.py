"""Pictures of the most ambiguous and the most unfamiliar images, with what was made of them."""

import base64
import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from demur.bundle.classification import ClassifierManifest
from demur.datasets.example import Example
from demur.evaluation.scoring import Scored
from demur.images.sources import Pixels
from demur.runtime.features import FeatureSet
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.laplace.predictive import sample_logits

_PICTURES = 8
_CLASSES = 4
_LONGEST_SIDE = 160
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass(frozen=True)
class BoxPlot:
    """One class of one image: its probability, plain softmax's, and its samples' quantiles."""

    name: str
    probability: float
    softmax: float
    quantiles: list[float]


@dataclass(frozen=True)
class Picture:
    """An image as the network sees it, and its likeliest classes."""

    example: Example
    url: str
    familiarity: float
    classes: list[BoxPlot]


@torch.inference_mode()
def gallery(
    manifest: ClassifierManifest, head: LaplaceHead, features: FeatureSet, scored: Scored
) -> dict[str, list[Picture]]:
    """Return the pictures under their titles. `features` and `scored` have the same rows."""
    orders = {
        "most ambiguous": np.argsort(scored.confidence),
        "most unfamiliar": np.argsort(-scored.ood_score),
    }
    return {
        title: [_picture(manifest, head, features, scored, row) for row in order[:_PICTURES]]
        for title, order in orders.items()
    }


def _picture(
    manifest: ClassifierManifest, head: LaplaceHead, features: FeatureSet, scored: Scored, row: int
) -> Picture:
    output = features.output.rows(slice(row, row + 1)).to(head.device)
    logits = sample_logits(*head.sampled_gaussian(output), head.noise())
    (samples,) = logits.softmax(1).cpu().numpy()
    (pmf,) = head.pmf(output).cpu().numpy()
    (plain_softmax,) = head.posterior.logits(output.features).softmax(1).cpu().numpy()
    classes = [
        BoxPlot(
            name=manifest.labels[index],
            probability=float(pmf[index]),
            softmax=float(plain_softmax[index]),
            quantiles=np.quantile(samples[index], _QUANTILES).tolist(),
        )
        for index in np.argsort(-pmf)[:_CLASSES]
    ]
    example = scored.examples[row]
    url = _data_url(manifest.input.pixels(example.source))
    return Picture(example, url, scored.familiarity[row], classes)


def _data_url(pixels: Pixels) -> str:
    image = Image.fromarray(pixels.squeeze())
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
