"""pytorch-ood's detectors, on the images and activations that demur is given.

Each is fitted on all of the images. Its threshold comes from all of them too, each scored by a fit
that never saw its group.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np
import pytorch_ood
import torch
from pytorch_ood import detector
from torch import Tensor

from benchmarks.flag import gram
from benchmarks.flag.cache import content_hash, kept
from benchmarks.flag.networks import Network
from demur.datasets.example import Example
from demur.datasets.splits import deal_folds
from demur.runtime.backbone import BackboneOutput
from demur.uncertainty.decision import Floats
from demur.uncertainty.laplace.posterior import linear
from demur.uncertainty.ood.detector import p_values
from demur.uncertainty.optimisation import fit_linear_head

_FOLDS = 10
"""As many as demur's flag has."""
_REVISION = 1
"""Scores are kept on disk under this number, so raise it when a peer changes."""

logging.getLogger("pytorch_ood").setLevel(logging.ERROR)


class PeerScores(NamedTuple):
    """One detector's scores. Larger is stranger."""

    cross_validated: Floats
    tested: dict[str, Floats]
    """By the name of the set."""

    def flagged(self, name: str, rate: float) -> float:
        """Return the share of a tested set that is flagged at a false-alarm rate."""
        return float(np.mean(p_values(np.sort(self.cross_validated), self.tested[name]) <= rate))


@dataclass(frozen=True, eq=False)
class Activations:
    """What the peers read of some images."""

    output: BackboneOutput
    gram: BackboneOutput | None

    @classmethod
    def of(cls, network: Network, examples: list[Example], with_gram: bool) -> Self:
        """Run a network on some images."""
        output = network.extractor.extract(examples, "Peers").output
        if not with_gram:
            return cls(output, None)
        return cls(output, gram.gram_extractor().extract(examples, "Gram").output)

    def rows(self, which: np.ndarray) -> Self:
        """Select images by a mask."""
        return type(self)(self.output.rows(which), self.gram and self.gram.rows(which))


Peer = Callable[[Activations], Tensor]


def peer_scores(
    network: Network, given: list[Example], tested: dict[str, list[Example]], with_gram: bool
) -> dict[str, PeerScores]:
    """Return each detector's scores, from disk if it has met the same images before."""
    with_gram = with_gram and network.name == gram.BACKBONE
    contents = [
        with_gram,
        network.name,
        _REVISION,
        pytorch_ood.__version__,
        [(content_hash(example), example.label, example.group) for example in given],
        {name: list(map(content_hash, examples)) for name, examples in tested.items()},
    ]
    key = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    return kept(f"peers {key}", partial(_score, network, given, tested, with_gram))


def _score(
    network: Network, given: list[Example], tested: dict[str, list[Example]], with_gram: bool
) -> dict[str, PeerScores]:
    images = Activations.of(network, given, with_gram)
    labels = np.array([example.label for example in given])
    cross_validated = defaultdict(list)
    for fold in map(set, deal_folds(given, _FOLDS)):
        held_out = np.array([example in fold for example in given])
        unseen = images.rows(held_out)
        for name, peer in _fit(images.rows(~held_out), labels[~held_out]).items():
            cross_validated[name].append(peer(unseen).numpy())

    sets = {name: Activations.of(network, examples, with_gram) for name, examples in tested.items()}
    scores = {}
    for name, peer in _fit(images, labels).items():
        by_set = {title: peer(activations).numpy() for title, activations in sets.items()}
        scores[name] = PeerScores(np.concatenate(cross_validated[name]), by_set)
    return scores


def _fit(training: Activations, labels: np.ndarray) -> dict[str, Peer]:
    names, numbers = np.unique(labels, return_inverse=True)
    truth = torch.from_numpy(numbers)
    features = training.output.features
    weights = fit_linear_head(features, truth, len(names))
    head = partial(linear, weights=weights)

    def on_features(peer: detector.KNN | detector.ViM | detector.NNGuide) -> Peer:
        peer.fit_features(features, truth)
        return lambda images: peer.predict_features(images.output.features)

    def vim(divisor: int) -> Peer:
        dimensions = min(features.shape) // divisor
        return on_features(detector.ViM(None, dimensions, weights[:, :-1], weights[:, -1]))

    def softmax(images: Activations) -> Tensor:
        return detector.MaxSoftmax(None).predict_logits(head(images.output.features).double())

    peers = {
        "KNN, k = 1": on_features(detector.KNN(None, k=1)),
        # Twice, so that it does not lose by one poor setting.
        "ViM, d = rank / 2": vim(2),
        "ViM, d = rank / 8": vim(8),
        "NNGuide": on_features(detector.NNGuide(None, head)),
        **_mahalanobis(training.output, truth),
        "softmax": softmax,
    }
    if training.gram is not None:
        peers["Gram"] = _gram(training.gram, truth, head)
    return peers


def _mahalanobis(training: BackboneOutput, truth: Tensor) -> dict[str, Peer]:
    """With fewer images than features, the covariance cannot be inverted in float32."""

    def hidden_layers(output: BackboneOutput) -> list[Tensor]:
        return list(output.taps.double().split(list(output.tap_widths), dim=1)[:-1])

    with _in_float64():
        last = detector.Mahalanobis(None).fit_features(training.features.double(), truth)
        hidden = detector.MultiMahalanobis([torch.nn.Identity()] * (len(training.tap_widths) - 1))
        hidden.fit_structured(hidden_layers(training), truth)

    @cache
    def last_layer(images: Activations) -> Tensor:
        return last.predict_features(images.output.features.double())

    # The detector adds up its layers' distances, and the last is too costly to compute twice.
    def every_layer(images: Activations) -> Tensor:
        return hidden.predict_structured(hidden_layers(images.output)) + last_layer(images)

    return {"multi-layer Mahalanobis": every_layer, "Mahalanobis": last_layer}


def _gram(training: BackboneOutput, truth: Tensor, head: Callable[[Tensor], Tensor]) -> Peer:
    torch.manual_seed(0)
    peer = gram.PrecomputedGram(training.tap_widths, len(truth.unique()))
    peer.fit([(training.taps, truth)])

    def score(images: Activations) -> Tensor:
        return peer.predict_structured(head(images.output.features), peer.layers(images.gram.taps))

    return score


@contextmanager
def _in_float64() -> Iterator[None]:
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)
