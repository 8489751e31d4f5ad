"""Fit the covariance, the novelty score and a new head. Only the last needs labels."""

from collections.abc import Callable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from demur.bundle.manifest import CovarianceForm, Fitting
from demur.bundle.serialisation import covariance_kinds, from_arrays, to_arrays, weight_names
from demur.bundle.store import Arrays
from demur.classifier import activations
from demur.datasets.labels import UNLABELLED, Classes
from demur.datasets.ledger import marks
from demur.errors import DataError, ModelError
from demur.export.backbone.splitting import SplitNetwork
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.session import Outputs
from demur.uncertainty.activations import Activations
from demur.uncertainty.laplace.covariance import Statistics
from demur.uncertainty.laplace.posterior import statistics
from demur.uncertainty.laplace.predictive import MOST_CLASSES_SAMPLED
from demur.uncertainty.ood.score import OODScore
from demur.uncertainty.optimisation import fit_linear_head

_NOVELTY_VALUES, _FEWEST_NOVELTY_IMAGES, _MOST_NOVELTY_IMAGES = 2**22, 2000, 5000
_ALTERED_IMAGES, _ALTERED_TUNING_IMAGES = 1000, 300
_QUICK_BLOCK_VALUES, _MAX_VALUES = 2**22, 2**26


def plan_fitting(extractor: SplitNetwork, classes: int, form: CovarianceForm | None) -> Fitting:
    """Blocks while they are quick to use, and the Kronecker form beyond."""
    width, layers = extractor.width + 1, max(1, len(extractor.weights))
    sizes = {"blocks": classes * width**2, "full": (classes * width) ** 2, "kronecker": 0}
    form = form or ("blocks" if sizes["blocks"] <= _QUICK_BLOCK_VALUES else "kronecker")
    if sizes[form] > _MAX_VALUES:
        raise ModelError(
            f"With {classes:,} classes and {width - 1:,} features, --covariance {form} would "
            f"take {sizes[form] * 8 / 1e9:.1f} GB: leave the option out."
        )
    if (layers > 1 or form == "full") and classes > MOST_CLASSES_SAMPLED:
        raise ModelError(
            f"--layers and --covariance full couple the logits, which is too slow beyond "
            f"{MOST_CLASSES_SAMPLED} classes: leave them out."
        )
    return Fitting(covariance=form, layers=layers, images=0)


class Curvature:
    """The running statistics of every covariance in a bundle, starting from those in `arrays`."""

    def __init__(self, fitting: Fitting, arrays: Arrays, device: torch.device) -> None:
        self.fitting = fitting
        self._kinds = covariance_kinds(fitting)
        self._weights = [
            from_arrays(Tensor, n, arrays, device) for n in weight_names(fitting.layers)
        ]
        self._marks = [arrays["used.fitting"]]
        self._totals: list[Statistics] = [
            from_arrays(kind, name, arrays, device, torch.float64).statistics_so_far()
            for name, kind in self._kinds.items()
            if fitting.images
        ]

    def add(self, chunk: FeatureSet) -> None:
        images = activations(chunk.outputs, self._weights[0])
        found = statistics(images, self._weights, self.fitting.forms)
        if self._totals:
            for total, more in zip(chain(*self._totals), chain(*found), strict=True):
                total.add_(more)
        else:
            self._totals = found
        self._marks.append(marks(chunk))
        self.fitting = self.fitting.model_copy(update={"images": self.fitting.images + len(chunk)})

    def arrays(self) -> Arrays:
        arrays = {"used.fitting": np.unique(np.concatenate(self._marks))}
        for (name, kind), total in zip(self._kinds.items(), self._totals, strict=True):
            arrays |= to_arrays(name, kind.from_statistics(total))
        return arrays


@torch.inference_mode()
def fit_novelty(
    sample: FeatureSet,
    tuning: FeatureSet,
    observer: FeatureExtractor,
    view: Callable[[Outputs], Activations],
    widths: list[int],
) -> OODScore:
    """`sample` gives the familiar images, and `tuning` how far unseen ones stray from them."""
    room = _NOVELTY_VALUES // sample.outputs[1].shape[1]
    sample = sample.rows(slice(min(_MOST_NOVELTY_IMAGES, max(_FEWEST_NOVELTY_IMAGES, room))))
    tuning = tuning.rows(np.argsort(tuning.digests))  # As good as shuffled.
    firsts = sample.rows(slice(_ALTERED_IMAGES)), tuning.rows(slice(_ALTERED_TUNING_IMAGES))
    copies = observer.altered(FeatureSet.joined(firsts), "Altered copies")
    places = {example: row for row, example in enumerate(sample.examples)}
    originals = [places[example] for example in copies.examples if example in places]
    unseen = FeatureSet.joined([tuning, copies.rows(slice(len(originals), None))])
    parts = sample, sample.rows(originals), copies.rows(slice(len(originals))), unseen
    seen, before, after, held_out = (view(part.outputs) for part in parts)
    return OODScore.fit(seen, (before, after), held_out, widths)


def fit_head(
    chunks: list[FeatureSet], width: int, classes: Classes, device: torch.device
) -> Tensor:
    features = np.concatenate([chunk.outputs[1][:, -width:] for chunk in chunks])
    labels = classes.numbers([example for chunk in chunks for example in chunk.examples])
    missing = set(range(len(classes.names))) - set(labels.tolist())
    if missing:
        name = classes.names[min(missing)]
        raise DataError(f"--new-head has too few images of {name!r} to learn it.")
    known, truth = (
        torch.from_numpy(x[labels != UNLABELLED]).to(device) for x in (features, labels)
    )
    return fit_linear_head(known, truth, len(classes.names))
