"""Tune the default method's probabilities on unseen images."""

from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import torch

from demur.bundle.classification import Sampling
from demur.datasets.labels import UNLABELLED, Classes
from demur.runtime.devices import to_device
from demur.runtime.features import FeatureSet
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.decision import Floats
from demur.uncertainty.laplace.posterior import Posterior
from demur.uncertainty.laplace.predictive import MAX_CLASSES_SAMPLED, standard_noise
from demur.uncertainty.laplace.tempering import fit_temperature, fit_tempering, untuned_tempering

_SAMPLES = 64
_MAX_VALUES = 2**24


@dataclass(frozen=True)
class Tempered:
    """The settings that make probabilities mean what they say."""

    sampling: Sampling
    softmax_temperature: float
    """That of the baseline, which has no covariance."""


def fit_sampling(
    posterior: Posterior, tuning: FeatureSet, classes: Classes, device: torch.device
) -> Tempered:
    """Fit the settings to unseen images. Without labels they give a modest spread and no more."""
    tuning = tuning.shuffled()
    labelled = classes.indices_of(tuning.examples) != UNLABELLED
    if labelled.any():
        tuning = tuning.rows(labelled)
    posterior = to_device(posterior, device)
    tuning = tuning.rows(slice(_images_that_fit(posterior, tuning, device)))

    output = tuning.output.to(device)
    root_for_prior = partial(posterior.logit_root, posterior.project(output))
    if not labelled.any():
        untuned = untuned_tempering(root_for_prior(1.0))
        return Tempered(Sampling(**asdict(untuned)), softmax_temperature=1.0)

    logits = posterior.logits(output.features)
    labels = torch.from_numpy(classes.indices_of(tuning.examples)).to(device)
    noise = standard_noise(len(classes.names), _SAMPLES, seed=0).to(device)
    tempering = fit_tempering(logits, root_for_prior, labels, noise)
    return Tempered(Sampling(**asdict(tempering)), fit_temperature(logits, labels))


@torch.inference_mode()
def confidences(head: LaplaceHead, images: FeatureSet) -> Floats:
    """Return how sure a head is of each image."""
    parts = [np.empty(0)]
    for chunk in images.chunks():
        pmf = head.pmf(chunk.output.to(head.device))
        parts.append(pmf.amax(1).cpu().numpy())
    return np.concatenate(parts)


def _images_that_fit(posterior: Posterior, tuning: FeatureSet, device: torch.device) -> int:
    """Return how many images the fit can hold in memory with its gradients."""
    classes = len(posterior.weights[0])
    projected = posterior.project(tuning.output.rows(slice(1)).to(device))
    samples = min(classes, MAX_CLASSES_SAMPLED) * _SAMPLES
    return _MAX_VALUES // (projected.last.numel() + 4 * classes + samples)
