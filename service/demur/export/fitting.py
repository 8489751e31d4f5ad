"""Fit the covariance and the novelty score. Only a new head needs labels."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from demur.bundle import Arrays
from demur.classifier import COVARIANCES, activations, to_arrays
from demur.errors import ModelError
from demur.images.example import Example
from demur.independence import marks
from demur.manifest import CovarianceForm
from demur.observation import Digests, Observed, Observer
from demur.uncertainty.covariance import with_bias
from demur.uncertainty.novelty import Novelty

_NOVELTY_IMAGES = 5000
_ALTERED_IMAGES, _ALTERED_TUNING_IMAGES = 1000, 300
_MAX_COVARIANCE_VALUES = 2**26


@dataclass(frozen=True)
class Fitted:
    """What one pass over the fitting images leaves."""

    images: int
    marks: Digests
    covariances: Arrays
    sample: Observed
    """Some of the images, in random order."""


def check_size(classes: int, width: int, form: CovarianceForm) -> None:
    values = (classes * width) ** 2 if form == "full" else classes * width**2
    if values > _MAX_COVARIANCE_VALUES:
        remedy = "Leave out --covariance full" if form == "full" else "Fit fewer with --new-head"
        raise ModelError(
            f"With {classes:,} classes and {width - 1:,} features, the covariance would take "
            f"{values * 8 / 1e9:.1f} GB. {remedy}."
        )


def fit_covariance(
    chunks: Iterable[Observed], examples: list[Example], weights: Tensor, form: CovarianceForm
) -> Fitted:
    """`chunks` are the `examples`, observed. Memory does not grow with their number."""
    drawn = random.Random(0).sample(examples, min(len(examples), _NOVELTY_IMAGES))
    places = {example: place for place, example in enumerate(drawn)}
    # `method=votes` needs the blocks of eq. 17, whatever the default method uses.
    curvatures = dict.fromkeys(("blocks", form), weights.new_zeros(()).double())
    images, used, kept = 0, [], []
    for chunk in chunks:
        seen = activations(chunk.outputs, weights)
        phi, probabilities = with_bias(seen.features).double(), seen.logits.double().softmax(1)
        for name in curvatures:
            curvatures[name] = curvatures[name] + COVARIANCES[name].curvature(phi, probabilities)
        images += len(chunk)
        used.append(marks(chunk))
        kept.append(chunk.rows([example in places for example in chunk.examples]))
    arrays: Arrays = {}
    for name, curvature in curvatures.items():
        arrays.update(to_arrays(name, COVARIANCES[name].from_curvature(curvature)))
    sample = Observed.joined(kept)
    order = np.argsort([places[example] for example in sample.examples])
    return Fitted(images, np.unique(np.concatenate(used)), arrays, sample.rows(order))


@torch.inference_mode()
def fit_novelty(
    sample: Observed, tuning: Observed, observer: Observer, weights: Tensor, widths: list[int]
) -> Novelty:
    """`sample` gives the familiar images, and `tuning` how far unseen ones stray from them."""
    tuning = tuning.rows(np.argsort(tuning.digests))  # As good as shuffled.
    firsts = sample.rows(slice(_ALTERED_IMAGES)), tuning.rows(slice(_ALTERED_TUNING_IMAGES))
    copies = observer.altered(Observed.joined(firsts), "Altered copies")
    copied = set(copies.examples)
    in_sample = np.array([example in copied for example in sample.examples])
    sample = sample.rows(np.argsort(~in_sample, kind="stable"))
    sample_copies = copies.rows(slice(in_sample.sum()))
    unseen = Observed.joined([tuning, copies.rows(slice(in_sample.sum(), None))])
    seen, altered, held_out = (
        activations(part.outputs, weights) for part in (sample, sample_copies, unseen)
    )
    return Novelty.fit(seen, altered, held_out, widths)
