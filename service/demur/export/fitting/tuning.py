"""Tune the default method's probabilities on unseen images."""

from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import torch

from demur.bundle.manifest import Sampling
from demur.bundle.store import Bundle
from demur.classifier import Classifier, activations
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import marks
from demur.runtime.features import FeatureSet
from demur.schema import Options
from demur.uncertainty.laplace.predictive import MOST_CLASSES_SAMPLED, standard_noise
from demur.uncertainty.laplace.tempering import fit_temperature, fit_tempering, restrained
from demur.uncertainty.risk_control import Floats

_SAMPLES = 64
_MAX_VALUES = 2**24


@dataclass(frozen=True)
class Tuned:
    draft: Bundle
    softmax_temperature: float
    confidences: Floats
    """Of the tuning images. They plan the tests that other images will take."""


def tune(draft: Bundle, tuning: FeatureSet, device: torch.device) -> Tuned:
    """Without labels, earlier settings stay; a new bundle gets a modest spread and no more."""
    manifest, earlier = draft.manifest, draft.manifest.calibration
    arrays = draft.arrays | {"used.tuning": np.union1d(draft.arrays["used.tuning"], marks(tuning))}
    tuning = tuning.rows(np.argsort(tuning.digests))  # As good as shuffled.
    labels, classes = manifest.classes.numbers(tuning.examples), len(manifest.labels)
    if labelled := bool(np.any(labels != UNLABELLED)):
        tuning, labels = tuning.rows(labels != UNLABELLED), labels[labels != UNLABELLED]
    elif earlier:
        return as_tuned(replace(draft, arrays=arrays), tuning, device)

    posterior = Classifier(manifest, arrays, device).posterior
    first = posterior.project(activations(tuning.rows([0]).outputs, posterior.weights[0]))[0]
    values_an_image = first.numel() + 4 * classes + min(classes, MOST_CLASSES_SAMPLED) * _SAMPLES
    rows = slice(_MAX_VALUES // values_an_image)
    images = activations(tuning.rows(rows).outputs, posterior.weights[0])
    root = partial(posterior.logit_root, posterior.project(images))
    if labelled:
        truth = torch.from_numpy(labels[rows]).to(device)
        noise = standard_noise(classes, _SAMPLES, seed=0).to(device)
        tempering = fit_tempering(images.logits, root, truth, noise)
        temperature = fit_temperature(images.logits, truth)
    else:
        tempering, temperature = restrained(root(1.0)), 1.0
    manifest = manifest.model_copy(update={"sampling": Sampling(**asdict(tempering))})
    tuned = as_tuned(replace(draft, manifest=manifest, arrays=arrays), tuning, device)
    return replace(tuned, softmax_temperature=temperature)


def as_tuned(draft: Bundle, tuning: FeatureSet, device: torch.device) -> Tuned:
    """Leave the settings as they are."""
    classifier, earlier = (
        Classifier(draft.manifest, draft.arrays, device),
        draft.manifest.calibration,
    )
    confidences = [classifier.judge(part.outputs, Options()).pmf.max(1) for part in tuning.chunks()]
    temperature = earlier.softmax_temperature if earlier else 1.0
    return Tuned(draft, temperature, np.concatenate([np.empty(0), *confidences]))
