"""pytorch-ood's detectors, fitted on the activations that demur is fitted on."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from pytorch_ood import detector
from torch import Tensor

from demur.runtime.backbone import BackboneOutput
from demur.uncertainty.laplace.posterior import linear

Detector = Callable[[BackboneOutput], Tensor]
logging.getLogger("pytorch_ood").setLevel(logging.ERROR)


def fit_peers(training: BackboneOutput, labels: np.ndarray, weights: Tensor) -> dict[str, Detector]:
    """KNN and ViM come twice, so that neither loses by one poor setting."""
    truth = torch.from_numpy(labels)
    width = training.features.shape[1]

    def on_features(peer: detector.Mahalanobis | detector.KNN | detector.ViM) -> Detector:
        peer.fit_features(training.features, truth)
        return lambda images: peer.predict_features(images.features)

    def layers(images: BackboneOutput) -> list[Tensor]:
        return list(images.taps.split(list(images.tap_widths), dim=1))

    def logits(images: BackboneOutput) -> Tensor:
        return linear(images.features, weights)

    def vim(dimensions: int) -> Detector:
        return on_features(detector.ViM(None, dimensions, weights[:, :-1], weights[:, -1]))

    layered = detector.MultiMahalanobis([torch.nn.Identity()] * len(training.tap_widths))
    layered.fit_structured(layers(training), truth)
    return {
        "softmax": lambda images: detector.MaxSoftmax(None).predict_logits(logits(images).double()),
        "energy": lambda images: detector.EnergyBased(None).predict_logits(logits(images)),
        "Mahalanobis": on_features(detector.Mahalanobis(None)),
        "relative Mahalanobis": on_features(detector.RMD(None)),
        "multi-layer Mahalanobis": lambda images: layered.predict_structured(layers(images)),
        "KNN, k = 50": on_features(detector.KNN(None)),
        "KNN, k = 1": on_features(detector.KNN(None, k=1)),
        "ViM, d = D/2": vim(width // 2),
        "ViM, d = D/8": vim(width // 8),
    }
