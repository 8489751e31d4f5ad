"""Tune the default method's probabilities on images that its head never saw."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demur.bundle.classification import Sampling
from demur.datasets.classes import Classes
from demur.datasets.labels import UNLABELLED
from demur.runtime.devices import to_device
from demur.runtime.features import FeatureSet
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.decision import Floats
from demur.uncertainty.laplace.posterior import Posterior
from demur.uncertainty.laplace.predictive import MAX_CLASSES_SAMPLED, standard_noise
from demur.uncertainty.laplace.tempering import fit_temperature, fit_tempering, untuned_tempering

_SAMPLES = 64
_MAX_VALUES = 2**24


class Trial(NamedTuple):
    """A posterior, and some images that had no part in it."""

    posterior: Posterior
    images: FeatureSet


@dataclass(frozen=True)
class Tempered:
    """The settings that make probabilities mean what they say."""

    sampling: Sampling
    softmax_temperature: float
    """That of the baseline, which has no covariance."""


def fit_sampling(trials: Sequence[Trial], classes: Classes, device: torch.device) -> Tempered:
    """Fit one set of settings to all of the trials.

    Either every image has a label or none has. Without labels, the settings give a modest spread
    and no more.
    """
    posteriors = []
    projections = []
    logits = []
    examples = []
    for trial in trials:
        posterior = to_device(trial.posterior, device)
        room = _images_that_fit(posterior, trial.images, device) // len(trials)
        images = trial.images.shuffled().rows(slice(max(1, room)))
        output = images.output.to(device)
        posteriors.append(posterior)
        projections.append(posterior.project(output))
        logits.append(posterior.logits(output.features))
        examples += images.examples

    def root_for_prior(prior_precision: float | Tensor) -> Tensor:
        pairs = zip(posteriors, projections, strict=True)
        return torch.cat([one.logit_root(projected, prior_precision) for one, projected in pairs])

    labels = torch.from_numpy(classes.indices_of(examples)).to(device)
    if (labels == UNLABELLED).any():
        untuned = untuned_tempering(root_for_prior(1.0))
        return Tempered(Sampling(**asdict(untuned)), softmax_temperature=1.0)
    mean = torch.cat(logits)
    noise = standard_noise(len(classes.names), _SAMPLES, seed=0).to(device)
    tempering = fit_tempering(mean, root_for_prior, labels, noise)
    return Tempered(Sampling(**asdict(tempering)), fit_temperature(mean, labels))


@torch.inference_mode()
def confidences(head: LaplaceHead, images: FeatureSet) -> Floats:
    """Return how sure a head is of each image."""
    parts = [np.empty(0)]
    for chunk in images.chunks():
        pmf = head.pmf(chunk.output.to(head.device))
        parts.append(pmf.amax(1).cpu().numpy())
    return np.concatenate(parts)


def _images_that_fit(posterior: Posterior, images: FeatureSet, device: torch.device) -> int:
    """Return how many images the fit can hold in memory with its gradients."""
    classes = len(posterior.weights[0])
    projected = posterior.project(images.output.rows(slice(1)).to(device))
    samples = min(classes, MAX_CLASSES_SAMPLED) * _SAMPLES
    return _MAX_VALUES // (projected.last.numel() + 4 * classes + samples)
