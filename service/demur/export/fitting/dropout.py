"""Fit MC dropout's rate to held-out likelihood, and ADF's correction to sampled noise."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import numpy as np
import onnx
import torch
from torch import Tensor

from demur.bundle.contents import AnyBundle
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.export.backbone.feature_graph import HEAD_INPUT
from demur.export.fitting.tuning import Trial
from demur.graph.editing import cut
from demur.graph.inputs import with_float_pixels
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.images.streaming import batch_size
from demur.runtime.backbone import OUTPUT
from demur.runtime.devices import CPU, to_device
from demur.runtime.features import FeatureSet
from demur.runtime.mc_dropout import DropoutGraphs, DropoutSettings, MCDropout
from demur.runtime.session import Session
from demur.tasks.classification.head import pass_logits
from demur.uncertainty.variances import NOISE_LEVELS, ADFCorrection

RATES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
_FIRST_RATE = 0.1
_TEMPERATURES = np.geomspace(0.25, 4, 41).round(3).tolist()
_NOISE_DRAWS = 16
_RATE_BATCHES = 16
_CORRECTION_BATCHES = 3
_FEWEST_BATCH_IMAGES = 8
_MAX_PLACES = 1024
"""Of a dense output that any fit looks at, so that its memory stays small."""

log = logging.getLogger("demur")


@dataclass(frozen=True)
class FittedDropout:
    """All that a bundle keeps for MC dropout and ADF."""

    graphs: DropoutGraphs
    settings: DropoutSettings
    correction: ADFCorrection | None

    @classmethod
    def of(cls, bundle: AnyBundle) -> Self | None:
        """Return a bundle's, if it has dropout."""
        if bundle.dropout_graphs is None or bundle.manifest.dropout is None:
            return None
        return cls(bundle.dropout_graphs, bundle.manifest.dropout, bundle.state.correction)


def draw_examples(images: FeatureSet, preprocessing: Preprocessing, batches: int) -> list[Example]:
    """Return some batches' worth of images, as good as at random: the larger, the fewer."""
    count = batches * max(_FEWEST_BATCH_IMAGES, batch_size(preprocessing))
    return images.shuffled().examples[:count]


def in_batches(examples: list[Example], preprocessing: Preprocessing) -> Iterator[Pixels]:
    """Decode images that are known to be readable."""
    size = batch_size(preprocessing)
    for start in range(0, len(examples), size):
        batch = examples[start : start + size]
        yield np.array([preprocessing.pixels(example.source) for example in batch])


def thinned(values: Tensor) -> Tensor:
    """Keep only some places of the last axis, and always the same ones."""
    places = np.random.RandomState(0).permutation(values.shape[-1])[:_MAX_PLACES]
    return values[..., np.sort(places)]


def best_rate(loss: Callable[[float], float]) -> float:
    """Walk downhill along `RATES`, since each step runs every pass of every image."""

    @cache
    def loss_at(index: int) -> float:
        log.info("Trying a dropout rate of %g", RATES[index])
        return loss(RATES[index])

    index = RATES.index(_FIRST_RATE)
    for step in (-1, 1):
        while 0 <= index + step < len(RATES) and loss_at(index + step) < loss_at(index):
            index += step
    return RATES[index]


@torch.inference_mode()
def fit_for_classes(
    dropout: MCDropout,
    rate: float | None,
    trial: Trial,
    preprocessing: Preprocessing,
    classes: Classes,
) -> FittedDropout:
    """Fit a classifier's dropout.

    The rate is that at which the passes' disagreement alone best explains the mistakes. Judged by
    the mean softmax, it would fall to nothing wherever the network is not too sure.

    Args:
        dropout: The graphs.
        rate: A rate to use in place of a fitted one.
        trial: The last layer, and images that neither it nor the network saw.
        preprocessing: The network's input.
        classes: What the labels name.
    """
    head = trial.posterior.weights[0].to(dropout.device)
    tuning = trial.images
    labelled = tuning.rows(classes.indices_of(tuning.examples) != UNLABELLED)
    examples = draw_examples(labelled, preprocessing, _RATE_BATCHES)
    labels = torch.from_numpy(classes.indices_of(examples)).to(dropout.device)
    batches = list(in_batches(examples, preprocessing))

    @cache
    def logits(rate: float) -> Tensor:
        """Return those of every pass, [B, T, M]."""
        masks = dropout.masks(rate=rate)
        runs = [pass_logits(dropout.run(batch, 0, masks), head) for batch in batches]
        return torch.cat([run.means.squeeze(3) for run in runs])

    def votes_loss(rate: float) -> float:
        votes = (logits(rate).argmax(2) == labels[:, None]).sum(1)
        return -(votes + 1 / len(head)).log().sum().item()  # One more vote is shared by all.

    def softmax_loss(rate: float, temperature: float) -> float:
        log_probabilities = (logits(rate) / temperature).log_softmax(2)
        of_true_class = log_probabilities[range(len(labels)), :, labels]
        # A weak belief in 1, or a set with no mistakes would drive the temperature to its least.
        return math.log(temperature) ** 2 / 2 - of_true_class.logsumexp(1).sum().item()

    settings = dropout.settings
    if rate is None:
        rate = best_rate(votes_loss) if examples else settings.rate
    temperature = settings.temperature
    if examples:
        temperature = min(_TEMPERATURES, key=partial(softmax_loss, rate))
    settings = replace(settings, rate=rate, temperature=temperature)
    return with_correction(replace(dropout, settings=settings), tuning, preprocessing, head)


@torch.inference_mode()
def with_correction(
    dropout: MCDropout, tuning: FeatureSet, preprocessing: Preprocessing, head: Tensor | None
) -> FittedDropout:
    """Finish a dropout whose rate is settled, by correcting its ADF if it has one.

    Args:
        dropout: The graphs and their settings.
        tuning: Images that the network never saw. They need no labels.
        preprocessing: The network's input.
        head: A classifier's last layer, or None where the graph ends in the network's output.
    """
    if not dropout.settings.adf:
        return FittedDropout(dropout.additions, dropout.settings, None)
    log.info("Comparing ADF with sampled noise")
    sampler = NoiseSampler(dropout.graph, head, dropout.device)
    predicted: dict[float, list[Tensor]] = {level: [] for level in NOISE_LEVELS}
    sampled: dict[float, list[Tensor]] = {level: [] for level in NOISE_LEVELS}
    examples = draw_examples(tuning, preprocessing, _CORRECTION_BATCHES)
    for images in in_batches(examples, preprocessing):
        for level in NOISE_LEVELS:
            samples = dropout.run(images, level, dropout.masks())
            if head is not None:
                samples = pass_logits(samples, head)
            assert samples.variances is not None
            predicted[level].append(thinned(samples.variances.mean(1)))
            sampled[level].append(thinned(sampler.variance(images, level, _NOISE_DRAWS)))

    correction = ADFCorrection.fit(_by_level(predicted), _by_level(sampled), _NOISE_DRAWS)
    return FittedDropout(dropout.additions, dropout.settings, to_device(correction, CPU))


class NoiseSampler:
    """What ADF stands in for: the original network, run on noisy copies.

    Args:
        graph: A bundle's feature graph.
        head: A classifier's last layer, or None where the graph ends in the network's output.
        device: Where to compute.
        seed: Of the noise.
    """

    def __init__(
        self, graph: bytes, head: Tensor | None, device: torch.device, seed: int = 0
    ) -> None:
        self._output = OUTPUT if head is None else HEAD_INPUT
        model = with_float_pixels(cut(onnx.load_from_string(graph), [self._output]))
        self._session = Session(model.SerializeToString(), device.index)
        self._head = head
        self._device = device
        self._random = np.random.default_rng(seed)

    def variance(self, images: Pixels, noise_std: float, draws: int) -> Tensor:
        """Return the variance of the outputs, [B, C, P]."""
        samples = []
        for _ in range(draws):
            noise = self._random.standard_normal(images.shape, np.float32)
            output = self._session.run(images + 255 * noise_std * noise)[self._output]
            values = torch.from_numpy(output).to(self._device).view(*output.shape[:2], -1)
            if self._head is not None:
                values = self._head[:, :-1] @ values
            samples.append(values)
        return torch.stack(samples).var(0)


def _by_level(batches: dict[float, list[Tensor]]) -> Tensor:
    return torch.stack([torch.cat(batches[level]) for level in NOISE_LEVELS])
