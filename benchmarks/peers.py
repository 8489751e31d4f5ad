"""pytorch-ood's detectors, fitted on the activations that demur is fitted on."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from demur.uncertainty.activations import Activations
from pytorch_ood import detector
from torch import Tensor

Detector = Callable[[Activations], Tensor]
logging.getLogger("pytorch_ood").setLevel(logging.ERROR)


def fit_peers(
    training: Activations, labels: np.ndarray, weights: Tensor, hidden_widths: list[int]
) -> dict[str, Detector]:
    """KNN and ViM come twice, so that neither loses by one poor setting."""
    truth, width = torch.from_numpy(labels), training.features.shape[1]

    def on_features(peer: detector.Mahalanobis | detector.KNN | detector.ViM) -> Detector:
        peer.fit_features(training.features, truth)
        return lambda images: peer.predict_features(images.features)

    def layers(images: Activations) -> list[Tensor]:
        return list(images.layers.split([*hidden_widths, width], dim=1))

    def vim(dimensions: int) -> Detector:
        return on_features(detector.ViM(None, dimensions, weights[:, :-1], weights[:, -1]))

    layered = detector.MultiMahalanobis([torch.nn.Identity()] * (len(hidden_widths) + 1))
    layered.fit_structured(layers(training), truth)
    return {
        "softmax": lambda images: detector.MaxSoftmax(None).predict_logits(images.logits.double()),
        "energy": lambda images: detector.EnergyBased(None).predict_logits(images.logits),
        "Mahalanobis": on_features(detector.Mahalanobis(None)),
        "relative Mahalanobis": on_features(detector.RMD(None)),
        "multi-layer Mahalanobis": lambda images: layered.predict_structured(layers(images)),
        "KNN, k = 50": on_features(detector.KNN(None)),
        "KNN, k = 1": on_features(detector.KNN(None, k=1)),
        "ViM, d = D/2": vim(width // 2),
        "ViM, d = D/8": vim(width // 8),
    }
