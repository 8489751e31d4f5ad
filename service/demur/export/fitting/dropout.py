"""Fit the dropout rate to held-out likelihood, and ADF's correction to sampled noise."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
import onnx
import torch
from torch import Tensor

from demur.bundle.serialisation import from_arrays, to_arrays
from demur.bundle.store import Arrays, Bundle
from demur.classifier import logit_moments
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.export.backbone.dropout_graphs import DropoutConfig
from demur.export.backbone.splitting import HEAD_INPUT
from demur.graph.editing import cut
from demur.graph.inputs import with_float_pixels
from demur.images.preprocessing import Pixels, Preprocessing
from demur.images.streaming import batch_size
from demur.runtime.features import FeatureSet
from demur.runtime.mc_dropout import MCDropout
from demur.runtime.session import Session
from demur.uncertainty.variances import NOISE_LEVELS, Correction

RATES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
_TEMPERATURES = np.geomspace(0.25, 4, 41).round(3).tolist()
_DRAWS = 16
_RATE_BATCHES, _CORRECTION_BATCHES = 16, 3
_FEWEST_BATCH_IMAGES = 8
MOST_PLACES = 1024
"""Of a dense output that any fit looks at, so that its memory stays small."""

log = logging.getLogger("demur")


def some_of(tuning: FeatureSet, preprocessing: Preprocessing, batches: int) -> list[Example]:
    """As good as drawn at random. The larger the images, the fewer."""
    count = batches * max(_FEWEST_BATCH_IMAGES, batch_size(preprocessing))
    return tuning.rows(np.argsort(tuning.digests)[:count]).examples


def in_batches(examples: list[Example], preprocessing: Preprocessing) -> Iterator[Pixels]:
    size = batch_size(preprocessing)
    for start in range(0, len(examples), size):
        yield np.array([preprocessing.pixels(e.source) for e in examples[start : start + size]])


def thinned(values: Tensor) -> Tensor:
    """Always the same places, of the last axis."""
    places = np.random.RandomState(0).permutation(values.shape[-1])[:MOST_PLACES]
    return values[..., np.sort(places)]


def best_rate(loss: Callable[[float], float]) -> float:
    """Walk downhill along `RATES`, since each step runs every pass of every image."""
    at, place = cache(lambda index: loss(RATES[index])), RATES.index(0.1)
    for step in (-1, 1):
        while 0 <= place + step < len(RATES) and at(place + step) < at(place):
            place += step
    return RATES[place]


def with_settings(draft: Bundle, **settings: float) -> Bundle:
    assert draft.manifest.dropout is not None
    dropout = draft.manifest.dropout.model_copy(update=settings)
    return replace(draft, manifest=draft.manifest.model_copy(update={"dropout": dropout}))


@torch.inference_mode()
def fit_for_classes(
    draft: Bundle, tuning: FeatureSet, wanted: DropoutConfig, device: torch.device
) -> Bundle:
    """The rate is that at which the passes' disagreement alone best explains the mistakes.

    Judged by the mean softmax, it would fall to nothing wherever the network is not too sure.
    """
    manifest, weights = draft.manifest, from_arrays(Tensor, "weights", draft.arrays, device)
    labelled = tuning.rows(manifest.classes.numbers(tuning.examples) != UNLABELLED)
    examples = some_of(labelled, manifest.input, _RATE_BATCHES)
    labels = torch.from_numpy(manifest.classes.numbers(examples)).to(device)
    passes, batches = MCDropout(draft, device), list(in_batches(examples, manifest.input))

    @cache
    def logits(rate: float) -> Tensor:
        log.info("Trying a dropout rate of %g", rate)
        runs = (passes.run(batch, 0, rate=rate) for batch in batches)
        return torch.cat([logit_moments(run, weights)[0][..., 0] for run in runs])

    def votes_loss(rate: float) -> float:
        votes = (logits(rate).argmax(2) == labels[:, None]).sum(1)
        return -(votes + 1 / len(weights)).log().sum().item()  # One more vote is shared by all.

    def softmax_loss(rate: float, temperature: float) -> float:
        scores = (logits(rate) / temperature).log_softmax(2)[range(len(labels)), :, labels]
        # A weak belief in 1, or a set with no mistakes would drive the temperature to its least.
        return math.log(temperature) ** 2 / 2 - scores.logsumexp(1).sum().item()

    rate = wanted.dropout_rate
    if examples:
        rate = best_rate(votes_loss) if rate is None else rate
        draft = with_settings(
            draft, temperature=min(_TEMPERATURES, key=partial(softmax_loss, rate))
        )
    draft = draft if rate is None else with_settings(draft, rate=rate)
    if not wanted.adf:
        return draft
    return replace(
        draft, arrays=draft.arrays | fit_correction(draft, tuning, HEAD_INPUT, weights, device)
    )


@torch.inference_mode()
def fit_correction(
    draft: Bundle, tuning: FeatureSet, target: str, weights: Tensor | None, device: torch.device
) -> Arrays:
    """`weights` are a classifier's last layer, which reads `target`. No labels are needed."""
    log.info("Comparing ADF with sampled noise")
    preprocessing, passes = draft.manifest.input, MCDropout(draft, device)
    examples = some_of(tuning, preprocessing, _CORRECTION_BATCHES)
    sampler = NoiseSampler(draft.graph, target, weights, device)
    predicted, sampled = [], []
    for images in in_batches(examples, preprocessing):
        for level in NOISE_LEVELS:
            passed = passes.run(images, level)
            variances = passed.variances if weights is None else logit_moments(passed, weights)[1]
            assert variances is not None
            predicted.append(thinned(variances.mean(1)))
            sampled += [thinned(sampler.variance(images, level, _DRAWS))]
    count = len(NOISE_LEVELS)
    tables = (
        torch.stack([torch.cat(x[i::count]) for i in range(count)]) for x in (predicted, sampled)
    )
    return to_arrays("correction", Correction.fit(next(tables), next(tables), _DRAWS))


class NoiseSampler:
    """What ADF stands in for: the original network, run on noisy copies."""

    def __init__(
        self, graph: bytes, target: str, weights: Tensor | None, device: torch.device, seed: int = 0
    ) -> None:
        model = with_float_pixels(cut(onnx.load_from_string(graph), [target]))
        self._runner = Session(model.SerializeToString(), device.index)
        self._weights, self._device = weights, device
        self._random = np.random.default_rng(seed)

    def variance(self, images: Pixels, noise_std: float, draws: int) -> Tensor:
        """[B, C, P]"""
        samples = []
        for _ in range(draws):
            noise = self._random.standard_normal(images.shape, np.float32)
            (output,) = self._runner.run(images + 255 * noise_std * noise)
            values = torch.from_numpy(output).to(self._device).view(*output.shape[:2], -1)
            samples.append(values if self._weights is None else self._weights[:, :-1] @ values)
        return torch.stack(samples).var(0)
