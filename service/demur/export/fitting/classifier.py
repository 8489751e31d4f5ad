"""Fit a classifier, and tune its probabilities, so that only its thresholds are left to set."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from demur.bundle.classification import CovarianceFitting
from demur.bundle.contents import ClassifierBundle
from demur.datasets.classes import Classes
from demur.datasets.labels import UNLABELLED, quote_some
from demur.datasets.ledger import DataLedger, Role
from demur.datasets.splits import deal_folds, in_lone_classes
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.fitting.head import check_learnable, fit_head
from demur.export.fitting.posterior import fit_posterior
from demur.export.fitting.splits import FittingImages, HeldOutSplits
from demur.export.fitting.tuning import Tempered, Trial, confidences, fit_sampling
from demur.runtime.devices import to_device
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.decision import Floats
from demur.uncertainty.laplace.covariance import CovarianceForm
from demur.uncertainty.laplace.curvature import Curvature
from demur.uncertainty.laplace.posterior import Posterior

FOLDS = 5

log = logging.getLogger("demur")


class UnfittedClassifier(NamedTuple):
    """A network that has been taken apart."""

    backbone: FeatureGraph
    classes: Classes
    covariance: CovarianceForm
    weights: list[Tensor] | None
    """Of the uncertain layers, from the last back, or None where a new head is to be fitted."""


@dataclass(frozen=True)
class FittedClassifier:
    """A backbone, and the posterior of the layers after it."""

    backbone: FeatureGraph
    classes: Classes
    posterior: Posterior
    fitting: CovarianceFitting
    ledger: DataLedger

    @classmethod
    def of(cls, bundle: ClassifierBundle) -> Self:
        """Return that part of a bundle."""
        manifest = bundle.manifest
        state = bundle.state
        backbone = FeatureGraph.of(bundle)
        return cls(backbone, manifest.classes, state.posterior, manifest.fitting, state.ledger)


class TunedClassifier(NamedTuple):
    """A classifier whose probabilities are final, and the means to judge them."""

    fitted: FittedClassifier
    tempered: Tempered
    tuning: Trial
    """Unseen images that may choose further settings."""
    planning: Floats
    """Their confidences, which plan the tests that other images will take."""
    trials: list[Trial]
    """The out-of-sample answers that the thresholds are set and measured on."""
    cross_fitted: bool = False
    """Whether those come from folds of the fitting images, and not from held-out ones."""


def fit_with_held_out(
    network: UnfittedClassifier,
    splits: HeldOutSplits,
    extractor: FeatureExtractor,
    device: torch.device,
) -> TunedClassifier:
    """Fit on one part of the images and tune on another. The third stays truly held out."""
    chunks: Iterable[FeatureSet] = splits.fitting.chunks(extractor)
    if network.weights is not None:
        fitted = _fit(network, network.weights, chunks, device)
        return tune(fitted, splits.tuning, splits.thresholds, None, device)

    chunks = list(chunks)
    check_learnable(chunks, network.classes)
    first = _fit_new_head(network, chunks, device)
    tuned = tune(first, splits.tuning, splits.thresholds, None, device)
    # Labelled photos are dear, so a new head learns from the tuning images too, now that they
    # have shown how sure such a head may be.
    tuning = tuned.tuning.images
    weights = fit_head([*chunks, tuning], network.classes, device).cpu()
    posterior = replace(first.posterior, weights=[weights])
    ledger = tuned.fitted.ledger.record(Role.FITTING, tuning)
    final = replace(first, posterior=posterior, ledger=ledger)
    return tuned._replace(fitted=final, trials=[Trial(posterior, splits.thresholds)])


def cross_fit(
    network: UnfittedClassifier,
    images: FittingImages,
    extractor: FeatureExtractor,
    device: torch.device,
) -> TunedClassifier:
    """Fit a new head on every image, and answer for each image by a head that never saw it."""
    chunks = list(images.chunks(extractor))
    check_learnable(chunks, network.classes)
    lone = in_lone_classes(images.screened.examples)
    if lone:
        log.warning(
            "The classes %s have only one independent image each. They are learnt, but no stated "
            "figure covers them.",
            quote_some({str(example.label) for example in lone}),
        )
    trials = []
    for fold in deal_folds(images.screened.examples, FOLDS):
        others = [chunk.without(fold) for chunk in chunks]
        posterior = _fit_new_head(network, others, device).posterior
        trials.append(Trial(posterior, images.screened.select(fold).without(lone)))

    ordinary = [Trial(posterior, fold.without(images.strays)) for posterior, fold in trials]
    return TunedClassifier(
        fitted=_fit_new_head(network, chunks, device),
        tempered=fit_sampling(ordinary, network.classes, device),
        tuning=ordinary[0],
        planning=np.empty(0),
        trials=trials,
        cross_fitted=True,
    )


def tune(
    fitted: FittedClassifier,
    tuning: FeatureSet,
    held_out: FeatureSet,
    earlier: Tempered | None,
    device: torch.device,
) -> TunedClassifier:
    """Fit the probabilities to unseen images. Without labels, any earlier settings stay."""
    labelled = np.any(fitted.classes.indices_of(tuning.examples) != UNLABELLED)
    if len(tuning) > 0:
        tuning = fitted.ledger.drop_leaked(tuning, Role.FITTING)
    tempered = earlier
    if labelled or tempered is None:
        tempered = fit_sampling([Trial(fitted.posterior, tuning)], fitted.classes, device)
    fitted = replace(fitted, ledger=fitted.ledger.record(Role.TUNING, tuning))
    return as_tuned(fitted, tempered, tuning, held_out, device)


def as_tuned(
    fitted: FittedClassifier,
    tempered: Tempered,
    tuning: FeatureSet,
    held_out: FeatureSet,
    device: torch.device,
) -> TunedClassifier:
    """Take settings that have been tuned on some images as they are."""
    posterior = fitted.posterior
    planning = confidences(LaplaceHead(posterior, tempered.sampling, device), tuning)
    trials = [Trial(posterior, held_out)]
    return TunedClassifier(fitted, tempered, Trial(posterior, tuning), planning, trials)


def _fit_new_head(
    network: UnfittedClassifier, chunks: Sequence[FeatureSet], device: torch.device
) -> FittedClassifier:
    return _fit(network, [fit_head(chunks, network.classes, device)], chunks, device)


def _fit(
    network: UnfittedClassifier,
    weights: list[Tensor],
    chunks: Iterable[FeatureSet],
    device: torch.device,
) -> FittedClassifier:
    curvature = Curvature(to_device(weights, device), network.covariance)
    posterior, images, ledger = fit_posterior(curvature, chunks, DataLedger(), device)
    fitting = CovarianceFitting(covariance=network.covariance, layers=len(weights), images=images)
    return FittedClassifier(network.backbone, network.classes, posterior, fitting, ledger)
